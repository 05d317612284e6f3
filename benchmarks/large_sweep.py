"""Sweeps the 32 blocks of a random Q4_K file with Llama-3.1-8B's shapes, on 3 by 8 tokens, with `--memory 2G`.

Then does so with 8 blocks of Llama-3.1-70B's widths.
Then sweeps the blocks, attention and FFNs of SmolLM2-135M on 4 by 64 and on 40 by 64 tokens, with `--memory 1G`.
Each is the whole command, and memory is its peak resident size, by GNU time. The files are in the page cache,
and the time includes hashing the large ones.

    python -m benchmarks.large_sweep [FILE]

With FILE it sweeps only the 8B file, which it keeps there and writes if it is absent.
"""

import json
import math
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.generated import LLAMA_8B, LLAMA_70B_IN_8_BLOCKS, write_random
from benchmarks.head_sweep import story_prompts
from benchmarks.record import LOGITPROOF, Benchmark, run
from logitproof.engines.probes import spread_ids
from logitproof.evidence.database import open_store
from logitproof.evidence.resolve import resolve_name
from logitproof.formats.files import sha256_file
from logitproof.formats.sizes import parse_size
from logitproof.locations import workspace
from tests.tiny import write_jsonl


def measure(benchmark: Benchmark) -> None:
    open_store(workspace())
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

        def blocks_swept(name: str, config: dict[str, Any], large: Path) -> None:
            if not large.exists():
                write_random(config, "Q4_K", large)
            # This brings the file into the page cache, and its new time makes the command hash it again.
            sha256_file(large)
            large.touch()
            os.sync()
            ids = spread_ids(config["vocab_size"], 24)
            swept(name, large, [ids[:8], ids[8:16], ids[16:]], "layer", "2G")

        if sys.argv[1:]:
            blocks_swept("8b", LLAMA_8B, Path(sys.argv[1]))
            return
        for name, config in (("8b", LLAMA_8B), ("70b", LLAMA_70B_IN_8_BLOCKS)):
            blocks_swept(name, config, large := Path(folder, "large.gguf"))
            large.unlink()
        small = resolve_name("smollm2-135m").model
        for count in (4, 40):
            swept(f"135m.{count}x64", small.path, story_prompts(small, count, 64), "layer,attn,ffn", "1G")


if __name__ == "__main__":
    run(measure)
