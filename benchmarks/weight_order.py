"""Measures what the order test sees: a small fine-tune of SmolLM2-135M, and honest files of every type.

The honest files are of two blocks of that model, cut to rows of 512 so that no type falls back to another.
Their importance matrix comes from the whole model's activations.
"""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from benchmarks.record import Benchmark, run
from logitproof.engines.llamacpp.quantizer import Quantizer
from logitproof.engines.llamacpp.requests import Quantization
from logitproof.engines.numpy_backend import NumpyBackend
from logitproof.engines.probes import load_probes
from logitproof.errors import EngineError
from logitproof.evidence.resolve import resolve_name
from logitproof.formats.files import read_json_object, write_json
from logitproof.formats.stored import Array
from logitproof.formats.tensor_types import FILE_TYPES
from logitproof.graph.operators import Linear
from logitproof.graph.taps import role_of
from logitproof.model.model import NativeModel, open_model
from logitproof.publish.convert import convert
from logitproof.verify.file.weights.order import has_reversals
from logitproof.verify.file.weights.pairing import compare_weights
from logitproof.verify.file.weights.rounding import WeightPair, compare_weight

MODEL, RANK, UPDATE = "smollm2-135m", 16, 0.01
WIDTH, BLOCKS = 512, 2
CUT = {
    **dict.fromkeys(("hidden_size", "intermediate_size", "vocab_size"), WIDTH),
    **{"num_hidden_layers": BLOCKS, "num_attention_heads": 8, "num_key_value_heads": 2},
}


def updated(weight: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Returns the weight in float32, with a merged LoRA."""
    left, right = (torch.randn(size, RANK, generator=generator) for size in weight.shape)
    product = left @ right.T
    return weight.float() + product * (UPDATE * weight.float().norm() / product.norm())


def write_fine_tune(base: Path, folder: Path) -> Path:
    """It changes only Q and V, as PEFT does by default, and is saved in bfloat16."""
    weights, generator = safetensors.torch.load_file(base / "model.safetensors"), torch.Generator().manual_seed(0)
    for name in sorted(weights):
        if "q_proj" in name or "v_proj" in name:
            weights[name] = updated(weights[name], generator).bfloat16()
    shutil.copytree(base, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    return folder


def write_cut_down(base: Path, folder: Path) -> Path:
    """An update fills all bits of float32, so that a conversion to 16 bits rounds."""
    weights, generator = {}, torch.Generator().manual_seed(0)
    for name, weight in sorted(safetensors.torch.load_file(base / "model.safetensors").items()):
        if "layers" not in name or int(name.split(".")[2]) < BLOCKS:
            part = weight[: WIDTH // 4 if "k_proj" in name or "v_proj" in name else WIDTH]
            weights[name] = updated(part[:, :WIDTH], generator) if weight.ndim == 2 else part.float()
    write_json(folder / "config.json", read_json_object(base / "config.json") | CUT)
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    return folder


def importance_of(model: NativeModel) -> dict[str, Array]:
    token_ids = list(load_probes(None, model, None, 256).token_ids.values())[-1]
    inputs = {tap: model.graph[tap].inputs[0] for tap in model.graph.ops(Linear) if tap.startswith("blk.")}
    trace = NumpyBackend(model).trace(token_ids, set(inputs.values()))
    return {model.gguf_map.name(tap): np.square(trace[x]).mean(axis=0)[:WIDTH].copy() for tap, x in inputs.items()}


def measure_fine_tune(benchmark: Benchmark, base: NativeModel, folder: Path) -> None:
    tuned, path = open_model(write_fine_tune(base.path, folder / "tuned")), folder / "base.gguf"
    for type_name in ("Q8_0", "Q4_0", "Q4_K_M"):
        convert(base, path, type_name)
        honest = compare_weights(base, open_model(path))
        benchmark.gate(f"{type_name} passes against its own source", honest.complete and not honest.faults)
        report, file = compare_weights(tuned, open_model(path)), open_model(path).weights.lazy
        pairs = (WeightPair(name, tuned.weights.lazy[name], file[name]) for name in file if role_of(name) in ("q", "v"))
        counts = [compare_weight(pair).reversals for pair in pairs]
        print(f"{type_name}: {[each.finding.detail for each in report.faults]} {report.needed}", flush=True)
        benchmark.sample(f"{type_name}.reversals", sum(counts), "pairs")
        benchmark.sample(f"{type_name}.fewest_in_a_matrix", min(counts), "pairs")
        benchmark.gate(f"{type_name} does not pass against the fine-tune", report.failed() or has_reversals(report))


def measure_honest_types(benchmark: Benchmark, base: NativeModel, folder: Path) -> None:
    source, path, made = open_model(write_cut_down(base.path, folder / "cut")), folder / "honest.gguf", 0
    for through, importance in (("BF16", {}), ("F16", importance_of(base))):
        convert(source, folder / "wide.gguf", through)
        for type_name in sorted(FILE_TYPES.keys() - {"F32", "F16", "BF16"}):
            case = f"{type_name} from {through}, {'with' if importance else 'without'} an importance matrix"
            try:
                with Quantizer() as quantizer:
                    quantizer.write(Quantization(folder / "wide.gguf", path, FILE_TYPES[type_name], importance))
            except EngineError as error:
                print(f"{case}: not made: {error}", flush=True)
                continue
            report, made = compare_weights(source, open_model(path)), made + 1
            print(f"{case}: {[each.finding.detail for each in report.faults]} {report.needed}", flush=True)
            benchmark.gate(f"{case} is not flagged", not has_reversals(report))
    benchmark.sample("honest_files", made, "files")


def measure(benchmark: Benchmark) -> None:
    base = resolve_name(MODEL).model
    with tempfile.TemporaryDirectory() as folder:
        measure_fine_tune(benchmark, base, Path(folder))
        measure_honest_types(benchmark, base, Path(folder))


if __name__ == "__main__":
    run(measure, model=MODEL)
