"""Compares `quantize --like PRESET` with that preset, by llama.cpp's own programs, which must be on the PATH.

Usage: python -m benchmarks.recipes MODEL PRESET

`quantize` fits on its built-in text within 4 GB. `llama-quantize` makes the preset with the same importance matrix.
`llama-perplexity` measures both on 8 chunks of Python's manual.
The pinned llama.cpp, which is compiled for this processor, then generates 32 tokens with each, three times in turn.
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from itertools import starmap
from pathlib import Path
from pydoc_data.topics import topics

from llama_cpp import Llama

from benchmarks.record import Benchmark, run
from logitproof.engines.cores import usable_cores
from logitproof.evidence.resolve import resolve_name
from logitproof.publish.convert import write_exact

CHUNKS = 8


def program(*words: object) -> str:
    return subprocess.run(list(map(str, words)), check=True, capture_output=True, text=True, errors="replace").stdout


def by_llama_perplexity(
    source: Path, files: list[Path], text: Path, chunks: int, *files_options: object
) -> list[dict[str, float]]:
    shared: tuple[object, ...] = (
        "-f",
        text,
        "-t",
        usable_cores(),
        "-ngl",
        0,
        "--kl-divergence-base",
        text.with_suffix(".kld"),
    )
    shared += ("-c", 512, "--chunks", chunks)
    program("llama-perplexity", "-m", source, *shared)
    shared += files_options
    patterns = {"kl": r"Mean +KLD: +(\S+)", "perplexity": r"Mean PPL\(Q\) +: +(\S+)"}
    # The program sometimes exits before its logging thread has printed the last lines.
    tries = [starmap(program, [("llama-perplexity", "-m", file, "--kl-divergence", *shared)] * 3) for file in files]
    printed = [next(each for each in own if re.search(patterns["kl"], each)) for own in tries]
    return [{key: float(re.findall(pattern, each)[0]) for key, pattern in patterns.items()} for each in printed]


def write_manual(path: Path) -> None:
    path.write_text("\n".join(re.sub(r"[ *=]{3,}", " ", each)[:1500] for each in topics.values()), encoding="utf-8")


def tokens_per_second(path: Path, count: int = 32) -> float:
    model = Llama(str(path), n_ctx=2 * count, n_threads=usable_cores(), n_threads_batch=usable_cores(), verbose=False)
    with closing(model):
        model.eval([0])
        start = time.perf_counter()
        for token in range(count):
            model.eval([token])
        return count / (time.perf_counter() - start)


def measure(benchmark: Benchmark) -> None:
    source, preset = resolve_name(sys.argv[1]).model, sys.argv[2]
    with tempfile.TemporaryDirectory() as folder:
        exact, importance, text = (Path(folder, name) for name in ("exact.gguf", "imatrix.gguf", "manual.txt"))
        files = {name: Path(folder, f"{name}.gguf") for name in ("recipe", "preset")}
        options = ("--like", preset, "--save-imatrix", importance, "--memory", "4G", "--no-replay", "--json")
        done = benchmark.with_peak_memory("quantize", "quantize", source.path, "--out", files["recipe"], *options)
        report = json.loads(done.stdout)
        benchmark.gate("the file passes", report["verdict"] == "pass")
        for key in ("predicted_kl", "recipe_kl", "preset_kl"):
            benchmark.sample(f"built-in text.{key}", report[key] or float("nan"), "nats")

        write_exact(source, exact)
        program("llama-quantize", "--imatrix", importance, exact, files["preset"], preset, usable_cores())
        benchmark.gate("the recipe is no larger", files["recipe"].stat().st_size <= files["preset"].stat().st_size)
        write_manual(text)
        theirs = by_llama_perplexity(exact, list(files.values()), text, CHUNKS)
        benchmark.sample("KL saved", 100 * (1 - theirs[0]["kl"] / theirs[1]["kl"]), "percent")
        for (name, path), figures in zip(files.items(), theirs, strict=True):
            benchmark.sample(f"{name}.kl", figures["kl"], "nats")
            benchmark.sample(f"{name}.size", path.stat().st_size / 1e6, "MB")
        for name, path in [*files.items()] * 3:
            benchmark.sample(f"{name}.generation", tokens_per_second(path), "tokens/s")


if __name__ == "__main__":
    run(measure, model=sys.argv[1])
