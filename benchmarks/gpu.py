"""Runs the CUDA tests, then sweeps generated models beside transformers hooks in float32.

python -m benchmarks.gpu FOLDER [DEVICE]

It needs pytest, and no MLflow, Hydra, DVC, llama.cpp or download. It sweeps all heads of a model with SmolLM2-360M's
shapes on 4 by 64 tokens, also with each product split over the tensor cores. It then sweeps the blocks of one with
Llama-3.1-8B's shapes on 3 by 8 tokens within 2 GB; the hooks need 33 GB for that one. Every KL is held to the hooks'.
FOLDER gets a result folder for each sweep and one for these figures, for `logitproof import`.

With the DEVICE `cpu` it takes two small models instead, which only shows that the script works.
"""

import subprocess
import sys
import tempfile
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.generated import LLAMA_8B, SMOLLM2_360M, llama_config, write_random
from benchmarks.peers import Run, kls_of, shares_of_bound, with_hooks
from benchmarks.record import Benchmark
from benchmarks.split_products import split_products
from logitproof import api
from logitproof.ablation.components import select_components
from logitproof.ablation.sweep.engine import sweep
from logitproof.ablation.task import Task
from logitproof.engines.probes import spread_ids
from logitproof.engines.streamed.device import Device
from logitproof.engines.streamed.weights import DeviceWeights
from logitproof.evidence.jobs import Job
from logitproof.evidence.runs import record
from logitproof.formats.files import to_json
from logitproof.model.model import NativeModel, open_model
from logitproof.report.terminal import render
from logitproof.results.result import CheckResult

SMALL = llama_config(512, 256, 512, 3, 4, 2)
MEMORY = 2_000_000_000


def run_tests(benchmark: Benchmark, device: Device) -> None:
    """Only those files are collected that have a test for each device, since others import what may be missing."""
    files = [path for path in Path("tests").rglob("test_*.py") if "device_name" in path.read_text(encoding="utf-8")]
    command = [sys.executable, "-m", "pytest", "--quiet", "-k", device.place.type, *sorted(files)]
    benchmark.gate("the tests pass", benchmark.timed("tests", partial(subprocess.run, command)).returncode == 0)


def in_transformers(model: NativeModel, config: dict[str, Any], device: Device) -> Any:
    with device.place:
        loaded = transformers.LlamaForCausalLM(transformers.LlamaConfig(**config)).requires_grad_(False)
    names = model.settings.tensor_map(in_gguf=False)
    for name, shape in model.graph.weight_shapes.items():
        weights = DeviceWeights(model.weights, device)
        values = weights.packed(name).values() if len(shape) == 2 else weights[name]
        loaded.get_parameter(names.name(name)).copy_(values)
    return loaded


def without_a_block(loaded: Any, ids: torch.Tensor) -> Run:
    def run(block: int | None) -> torch.Tensor:
        with loaded.model.layers[block or 0].register_forward_hook(lambda _, x, y: y if block is None else x[0]):
            return loaded(ids, use_cache=False).logits

    return run


def compare(benchmark: Benchmark, kind: str, config: dict[str, Any], device: Device, scratch: Path, out: Path) -> None:
    type_name, shape, budget = ("Q8_0", (4, 64), None) if kind == "head" else ("Q4_K", (3, 8), MEMORY)
    model = open_model(write_random(config, type_name, scratch / f"{kind}.gguf"))
    prompts = np.reshape(spread_ids(config["vocab_size"], shape[0] * shape[1]), shape).tolist()
    (file := scratch / "prompts.json").write_text(to_json([{"token_ids": ids} for ids in prompts]))
    # This first run also warms the device up.
    api.ablate(model.path, components=kind, prompts=file, device=str(device.place), memory=budget, folder=out / kind)

    within_budget = Device(str(device.place), memory=budget)
    swept = partial(sweep, model, Task(prompts), select_components(model.graph, [kind]), within_budget)
    ours = {kind: benchmark.timed(kind, swept)}
    benchmark.sample(f"{kind}.peak", ours[kind].peak_bytes / 1e6, "MB")
    if kind == "head":
        with split_products():
            ours["head.split"] = benchmark.timed("head.split", swept)

    loaded, ids = in_transformers(model, config, device), torch.tensor(prompts, device=device.place)
    blocks, heads = range(config["num_hidden_layers"]), range(config["num_attention_heads"])
    run = with_hooks(loaded, ids, loaded.config.head_dim) if kind == "head" else without_a_block(loaded, ids)
    run(None)
    theirs = benchmark.timed(
        f"{kind}.hooks", partial(kls_of, run, product(blocks, heads) if kind == "head" else blocks)
    )
    for name, outcome in ours.items():
        gap = shares_of_bound(outcome.effects.kl.mean(axis=1).tolist(), theirs).max()
        benchmark.sample(f"{name}.worst_kl_gap", gap, "of 1e-5 + 0.1%")
        benchmark.sample(f"{name}.speedup", benchmark.samples[f"{kind}.hooks"][0] / benchmark.samples[name][0], "times")
    benchmark.gate(f"each {kind}'s KL is the hooks'", benchmark.samples[f"{kind}.worst_kl_gap"][0] <= 1)


def main(folder: str, device_name: str = "cuda") -> int:
    device, out = Device(device_name), Path(folder)

    def measured() -> CheckResult:
        run_tests(benchmark := Benchmark(), device)
        with tempfile.TemporaryDirectory() as scratch:
            # The sweep within a budget comes first, while the card's memory is free.
            for kind, config in (("layer", LLAMA_8B), ("head", SMOLLM2_360M)):
                compare(benchmark, kind, config if device.is_cuda else SMALL, device, Path(scratch), out)
                torch.cuda.empty_cache()
        return benchmark.result(f"gpu ({device.name})", __doc__)

    job = Job("benchmark gpu", "python -m benchmarks.gpu", {"check.name": "benchmark", "benchmark": "gpu"})
    print(render(result := record(job, measured, out / "figures")))
    return result.exit_code


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
