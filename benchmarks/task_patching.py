"""Patches each of GPT-2's 144 heads on the indirect-object task, here and with two peers, one after another.

python -m benchmarks.task_patching PEERS_PYTHON

PEERS_PYTHON has torch, transformers and transformer-lens. The peers take one batch of prompts of one length, so all
get the prompts of examples/indirect_objects.jsonl that have the commonest length. Our time is that of the whole
`api.ablate` call, which also opens the model and draws the report. A peer's time leaves out its start-up.
"""

import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.head_sweep import TOP, by_peer, largest
from benchmarks.peers import PATCHING
from benchmarks.record import Benchmark, run
from logitproof import api
from logitproof.ablation.task import read_task
from logitproof.engines.probes import load_probes
from logitproof.evidence.resolve import resolve_name
from logitproof.locations import CHECKOUT
from logitproof.model.source_tokenizer import source_tokenizer
from tests.tiny import write_jsonl

GPT2, PROMPTS = "openai-community/gpt2", CHECKOUT / "examples" / "indirect_objects.jsonl"


def records_of_one_length() -> list[dict[str, object]]:
    subject = resolve_name(GPT2)
    probes = load_probes(str(PROMPTS), subject.model, None, 64)
    task = read_task(subject, probes, partial(source_tokenizer, subject.model), "patch", None)
    length = statistics.mode(map(len, task.prompts))
    return [
        {"token_ids": ids, "counterfactual": other, "answer": answer, "wrong_answer": wrong_answer}
        for ids, other, (answer, wrong_answer) in zip(task.prompts, task.counterfactuals, task.answers, strict=True)
        if len(ids) == length
    ]


def measure(benchmark: Benchmark) -> None:
    folder, records = resolve_name(GPT2).model.path, records_of_one_length()
    benchmark.sample("prompts", len(records), f"of {len(records[0]['token_ids'])} tokens")
    with tempfile.TemporaryDirectory() as scratch:
        file = write_jsonl(Path(scratch, "p.jsonl"), *records)
        ablate = partial(api.ablate, folder, components="head", ablation="patch", prompts=file)
        changes = np.array([row["logit_diff_change"] for row in benchmark.timed("sweep", ablate).details["components"]])
        for name in PATCHING:
            gap = np.abs(changes - by_peer(benchmark, sys.argv[1], name, folder, file)).max()
            benchmark.sample(f"{name}.worst_gap", gap, "logits")
            benchmark.gate(f"every change is within 2e-3 of {name}'s", gap <= 2e-3)
        for _ in range(3):
            rows = benchmark.timed("top", partial(ablate, top=TOP)).details["components"]
    measured = [abs(row["logit_diff_change"]) if row["exact"] else 0 for row in rows]
    benchmark.sample("top.measured", np.count_nonzero(measured), "heads")
    benchmark.sample("top.found", hits := len(largest(measured) & largest(np.abs(changes))), f"of {TOP}")
    benchmark.gate("the screening misses at most one", hits >= TOP - 1)
    for name in ("sweep", "top"):
        ratio = benchmark.samples["patching_lens"][0] / np.median(benchmark.samples[name])
        benchmark.sample(f"{name}.speedup", ratio, "times")


if __name__ == "__main__":
    run(measure, model=GPT2)
