"""Times `ablate --top 10` against the exact sweep of SmolLM2-135M's 270 heads, on 4 by 64 tokens of a story.

Each is the whole command, with start-up, plots and logging to an existing MLflow store. The model's hash is known.
`--top` runs before and after the exact sweep.
"""

import json
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.head_sweep import TOP, largest, story_prompts
from benchmarks.record import Benchmark, run
from logitproof.evidence.database import open_store
from logitproof.evidence.identity import identify_files
from logitproof.evidence.resolve import resolve_name
from logitproof.locations import workspace
from tests.tiny import write_jsonl


def measure(benchmark: Benchmark) -> None:
    model = resolve_name("smollm2-135m").model
    identify_files(model.files)
    open_store(workspace())
    with tempfile.TemporaryDirectory() as folder:
        file = write_jsonl(Path(folder, "p.jsonl"), *({"token_ids": ids} for ids in story_prompts(model, 4, 64)))

        def measured_kls(name: str, *more: str) -> list[float]:
            options = ("--components", "head", "--prompts", file, "--no-replay", "--json", *more)
            done = benchmark.command(name, "ablate", model.path, *options, check=True)
            return [row["kl"] * row["exact"] for row in json.loads(done.stdout)["components"]]

        before = measured_kls("top", "--top", str(TOP))
        exact = measured_kls("exact")
        after = measured_kls("top", "--top", str(TOP))
    benchmark.sample("found", hits := len(largest(before) & largest(exact)), f"of {TOP}")
    benchmark.gate("the screening misses at most one", hits >= TOP - 1 and largest(after) == largest(before))
    benchmark.sample("speedup", benchmark.samples["exact"][0] / np.mean(benchmark.samples["top"]), "times")


if __name__ == "__main__":
    run(measure, model="smollm2-135m")
