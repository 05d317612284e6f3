"""Verifies SmolLM2-1.7B-Instruct as Q4_K_M with both legs on 4 by 200 tokens, beside one float32 transformers pass.

python -m benchmarks.large_verify [FILE]

FILE is that GGUF, if it has been made before. Ours is the whole command. The pass takes the four prompts in one batch,
before and after it, with the model already loaded.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks.head_sweep import story_prompts
from benchmarks.record import Benchmark, run
from logitproof import api
from logitproof.evidence.resolve import resolve_name
from tests.tiny import write_jsonl

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def measure(benchmark: Benchmark) -> None:
    source = resolve_name(MODEL).model
    prompts = story_prompts(source, 4, 200)
    plain = transformers.AutoModelForCausalLM.from_pretrained(source.path, dtype=torch.float32).requires_grad_(False)
    with tempfile.TemporaryDirectory() as folder:
        if not (path := Path(sys.argv[1] if sys.argv[1:] else f"{folder}/model.gguf")).exists():
            api.convert(source.path, path, type="q4_k_m")
        file = write_jsonl(Path(folder, "p.jsonl"), *({"token_ids": ids} for ids in prompts))
        benchmark.timed("pass", lambda: plain(torch.tensor(prompts), use_cache=False))
        options = ("--source", source.path, "--prompts", file, "--no-replay", "--json")
        done = benchmark.with_peak_memory("verify", "verify", path, *options)
        benchmark.timed("pass", lambda: plain(torch.tensor(prompts), use_cache=False))
    benchmark.gate("both legs pass", json.loads(done.stdout)["legs"] == {"engine": "pass", "file": "pass"})
    benchmark.sample("passes", benchmark.samples["verify"][0] / np.mean(benchmark.samples["pass"]), "times")


if __name__ == "__main__":
    run(measure, model=MODEL)
