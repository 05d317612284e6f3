"""Sweeps all 270 heads of SmolLM2-135M on 4 by 64 tokens in float32, here and with each peer, one after another.

python -m benchmarks.head_sweep PEERS_PYTHON

PEERS_PYTHON has torch, transformers, nnsight and transformer-lens. Every peer runs all heads. Ours runs before and
after them. The whole command includes start-up, hashing, plots and logging to an existing MLflow store, and is held
against a peer's sweep alone, without its start-up.
"""

import json
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.peers import PEERS
from benchmarks.record import Benchmark, run
from logitproof.ablation.components import select_components
from logitproof.ablation.sweep.engine import sweep
from logitproof.engines.probes import load_probes
from logitproof.engines.streamed.device import Device
from logitproof.engines.streamed.matrices import Matrix
from logitproof.evidence.resolve import resolve_name
from logitproof.model.model import NativeModel
from tests.tiny import write_jsonl


def story_prompts(model: NativeModel, count: int, length: int) -> list[list[int]]:
    """Overlapping stretches of the longest built-in probe."""
    story = max(load_probes(None, model, None, 2048).token_ids.values(), key=len)
    return [story[first : first + length] for first in np.linspace(0, len(story) - length, count, dtype=int)]


def product_rates() -> dict[str, float]:
    """The best of 30 products of the FFN's shape, in GFLOP/s."""
    x, weight, rates = torch.randn(1024, 576), torch.randn(1536, 576), {}
    for name, product in (("default", partial(torch.nn.functional.linear, weight=weight)), ("ours", Matrix(weight))):
        for _ in range(30):
            start = time.perf_counter()
            product(x)
            rates[name] = max(rates.get(name, 0), 2e-9 * len(x) * weight.numel() / (time.perf_counter() - start))
    return rates


def needed_gigaflop(model: NativeModel, tokens: int) -> float:
    """The products from each head's own FFN on, and those of one intact pass."""
    spec = model.settings
    ffn, head = 3 * spec.ffn_width, spec.vocab_size
    block = ffn + 2 * (spec.heads + spec.kv_heads) * spec.head_size
    branches = sum(spec.heads * (ffn + later * block + head) for later in range(spec.layers))
    return 2e-9 * tokens * spec.width * (branches + spec.layers * block + head)


def measure(benchmark: Benchmark) -> None:
    model = resolve_name("smollm2-135m").model
    prompts, heads = story_prompts(model, 4, 64), select_components(model.graph, ["head"])
    with tempfile.TemporaryDirectory() as folder:
        file = write_jsonl(Path(folder, "p.jsonl"), *({"token_ids": ids} for ids in prompts))

        def ours() -> list[float]:
            benchmark.timed("sweep", lambda: sweep(model, prompts, heads, Device("cpu")))
            options = ("--components", "head", "--prompts", file, "--no-replay", "--json")
            done = benchmark.command("command", "ablate", model.path, *options)
            return [row["kl"] for row in json.loads(done.stdout)["components"]]

        kls = ours()
        for name in PEERS:
            command = [sys.argv[1], "-P", Path(__file__).with_name("peers.py"), name, model.path, file]
            answer = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])
            benchmark.sample(name, answer["seconds"], "s")
            shares = np.abs(np.subtract(kls, answer["kl"])) / (1e-5 + 1e-3 * np.array(answer["kl"]))
            benchmark.sample(f"{name}.worst_kl_gap", shares.max(), "of 1e-5 + 0.1%")
            benchmark.gate(f"every KL is {name}'s", shares.max() <= 1)
        ours()
    fastest, rates = min(benchmark.samples[name][0] for name in PEERS), product_rates()
    for name in ("sweep", "command"):
        benchmark.sample(f"{name}.speedup", fastest / np.median(benchmark.samples[name]), "times")
    for name, rate in rates.items():
        benchmark.sample(f"product.{name}", rate, "GFLOP/s")
    reached = needed_gigaflop(model, 4 * 64) / np.median(benchmark.samples["sweep"])
    benchmark.sample("share_of_best_product_rate", reached / max(rates.values()), "")


if __name__ == "__main__":
    run(measure, model="smollm2-135m")
