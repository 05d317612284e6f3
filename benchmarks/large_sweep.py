"""Sweeps the 32 blocks of a random Q4_K file with Llama-3.1-8B's shapes, on 3 by 8 tokens, with `--memory 2G`.

Then sweeps the blocks, attention and FFNs of SmolLM2-135M on 4 by 64 and on 40 by 64 tokens, with `--memory 1G`.
Each is the whole command, and memory is its peak resident size, by GNU time. The files are in the page cache.
"""

import json
import math
import os
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import gguf
import numpy as np

from benchmarks.head_sweep import story_prompts
from benchmarks.record import LOGITPROOF, Benchmark, run
from logitproof.engines.probes import spread_ids
from logitproof.evidence.resolve import resolve_name
from logitproof.formats.gguf_writer import PendingTensor, typed, write_gguf
from logitproof.formats.sizes import parse_size
from logitproof.formats.stored import Array
from logitproof.graph.rope import Rope
from logitproof.model.model import NativeModel
from tests.tiny import write_jsonl

LLAMA_8B = {"vocab_size": 128256, "width": 4096, "ffn_width": 14336, "layers": 32, "heads": 32, "kv_heads": 8}


def random_blocks(type_name: str, rows: int, columns: int, seed: int) -> Array:
    """With scales that give weights near 0.02, around zero."""
    size, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]]
    blocks = np.random.default_rng(seed).integers(256, size=(rows * columns // size, block_bytes), dtype=np.uint8)
    halves = blocks.view(np.float16)
    halves[:, -1 if type_name == "Q6_K" else 0] = 6e-5
    if type_name in ("Q4_K", "Q5_K"):
        halves[:, 1] = 7.5 * 6e-5
    return blocks.reshape(rows, -1)


def write_large(small: NativeModel, path: Path) -> None:
    heads = {"head_size": 128, "rope": Rope(base=5e5, factors=(1.0,) * 64), "attention_scale": 128**-0.5}
    large, tensors = small.with_settings(**LLAMA_8B, **heads, tied_head=False), []
    for seed, (weight, shape) in enumerate(large.graph.weight_shapes.items()):
        made = partial(random_blocks, "Q4_K", *shape, seed) if len(shape) == 2 else partial(np.ones, shape, np.float32)
        tensors.append(PendingTensor(large.gguf_map.name(weight), "Q4_K" if len(shape) == 2 else "F32", shape, made))
    keys = {f"llama.{key}": value for key, value in large.family.gguf_values(large.settings)[0].items()}
    keys |= {"general.architecture": "llama", "tokenizer.ggml.model": "none"}
    write_gguf(path, {key: typed(value) for key, value in keys.items()}, tensors)


def measure(benchmark: Benchmark) -> None:
    small = resolve_name("smollm2-135m").model
    with tempfile.TemporaryDirectory() as folder:

        def swept(name: str, model: Path, prompts: list[list[int]], components: str, memory: str) -> None:
            file = write_jsonl(Path(folder, "p.jsonl"), *({"token_ids": ids} for ids in prompts))
            options = ("--prompts", file, "--components", components, "--memory", memory, "--no-replay", "--json")
            command = ["/usr/bin/time", "--format", "%M", LOGITPROOF, "ablate", model, *options]
            done = benchmark.timed(name, partial(subprocess.run, command, capture_output=True, text=True, check=True))
            report, peak = json.loads(done.stdout), 1024 * int(done.stderr.split()[-1])
            benchmark.sample(f"{name}.peak", peak / 1e6, "MB")
            benchmark.sample(f"{name}.waves", report["metrics"]["waves"], "")
            benchmark.gate(f"{name} keeps its budget", peak < parse_size(memory))
            benchmark.gate(f"{name} has effects", all(0 < row["kl"] < math.inf for row in report["components"]))

        write_large(small, large := Path(folder, "large.gguf"))
        os.sync()
        ids = spread_ids(LLAMA_8B["vocab_size"], 24)
        swept("8b", large, [ids[:8], ids[8:16], ids[16:]], "layer", "2G")
        for count in (4, 40):
            swept(f"135m.{count}x64", small.path, story_prompts(small, count, 64), "layer,attn,ffn", "1G")


if __name__ == "__main__":
    run(measure)
