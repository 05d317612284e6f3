"""Finds the ten largest of SmolLM2-1.7B-Instruct's 768 heads on 4 by 64 tokens, beside transformers hooks.

Hooks take every 97th head, and their time is scaled to all. Our time is that of `api.ablate(top=10)`, which includes
opening the model and writing the report. The same heads are then swept exactly, and held to the hooks' KLs.
"""

import sys
import tempfile
from pathlib import Path

from benchmarks.head_sweep import by_peer, screened, story_prompts
from benchmarks.peers import shares_of_bound
from benchmarks.record import Benchmark, run
from logitproof.ablation.components import select_components
from logitproof.ablation.sweep.engine import sweep
from logitproof.ablation.task import Task
from logitproof.engines.streamed.device import Device
from logitproof.evidence.identity import identify_files
from logitproof.evidence.resolve import resolve_name
from tests.tiny import write_jsonl

MODEL, EVERY = "HuggingFaceTB/SmolLM2-1.7B-Instruct", 97


def measure(benchmark: Benchmark) -> None:
    model = resolve_name(MODEL).model
    prompts, heads = story_prompts(model, 4, 64), select_components(model.graph, ["head"])
    identify_files(model.files)
    with tempfile.TemporaryDirectory() as folder:
        file = write_jsonl(Path(folder, "p.jsonl"), *({"token_ids": ids} for ids in prompts))
        screened(benchmark, "top", model, file)
        theirs = by_peer(benchmark, sys.executable, "hooks", model.path, file, EVERY)
    ours = sweep(model, Task(prompts), heads[::EVERY], Device("cpu")).effects.kl.mean(axis=1).tolist()
    benchmark.gate("the sampled KLs are the hooks'", shares_of_bound(ours, theirs).max() <= 1)
    # Either way, the hooks also run the intact model once.
    whole = benchmark.samples["hooks"][0] * (len(heads) + 1) / (len(theirs) + 1)
    benchmark.sample("speedup", whole / benchmark.samples["top"][0], "times")


if __name__ == "__main__":
    run(measure, model=MODEL)
