"""Runs the head sweep and the 8B sweep here and in another checkout, such as an earlier release's, in turns.

    python -m benchmarks.beside_checkout CHECKOUT

Each is the whole command. Memory is its peak resident size, by GNU time. Both sides must give the same KLs.
"""

import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.generated import LLAMA_8B, write_random
from benchmarks.head_sweep import story_prompts
from benchmarks.record import Benchmark, run
from logitproof.engines.probes import spread_ids
from logitproof.evidence.resolve import resolve_name
from logitproof.locations import PACKAGE
from tests.tiny import LOGITPROOF, write_jsonl


def measure(benchmark: Benchmark) -> None:
    small, sides = resolve_name("smollm2-135m").model, {"here": PACKAGE.parent, "there": Path(sys.argv[1], "src")}
    with tempfile.TemporaryDirectory() as folder:
        large = write_random(LLAMA_8B, "Q4_K", Path(folder, "large.gguf"))
        os.sync()
        ids = spread_ids(LLAMA_8B["vocab_size"], 24)
        for name, model, prompts, components in (
            ("heads", small.path, story_prompts(small, 4, 64), "head"),
            ("8b", large, [ids[:8], ids[8:16], ids[16:]], "layer"),
        ):
            file = write_jsonl(Path(folder, "p.jsonl"), *({"token_ids": each} for each in prompts))
            options = ("--prompts", file, "--components", components, "--memory", "2G", "--no-replay", "--json")
            command, kls = ["/usr/bin/time", "--format", "%M", LOGITPROOF, "ablate", model, *options], {}
            # In this order, a machine that steadily speeds up or slows down favours neither side.
            for side in ("here", "there", "there", "here"):
                environment = os.environ | {"PYTHONPATH": str(sides[side]), "LOGITPROOF_HOME": f"{folder}/{side}"}
                swept = partial(subprocess.run, command, capture_output=True, text=True, check=True, env=environment)
                done = benchmark.timed(f"{name}.{side}", swept)
                benchmark.sample(f"{name}.{side}.peak", 1024e-6 * int(done.stderr.split()[-1]), "MB")
                kls[side] = [row["kl"] for row in json.loads(done.stdout)["components"]]
            benchmark.gate(f"{name} has the same KLs", np.allclose(kls["here"], kls["there"], rtol=1e-4, atol=1e-6))
            for measured in ("", ".peak"):
                here, there = (np.mean(benchmark.samples[f"{name}.{side}{measured}"]) for side in sides)
                benchmark.sample(f"{name}{measured}.ratio", here / there, "")


if __name__ == "__main__":
    run(measure, model="smollm2-135m")
