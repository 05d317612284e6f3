"""Holds `quality` to within 5% of `llama-perplexity`, on SmolLM2-135M-Instruct as Q4_K_M and Python's manual.

The program on the PATH must be a build with BLAS, as conda-forge's is. By default it multiplies in float32, like
`--weights-only`. In batches of 16 tokens it uses llama.cpp's own kernels, slowly, so fewer chunks are run.
"""

import tempfile
from pathlib import Path

from benchmarks.recipes import by_llama_perplexity, write_manual
from benchmarks.record import Benchmark, run
from logitproof import api

MODEL = "smollm2-135m-instruct"


def measure(benchmark: Benchmark) -> None:
    with tempfile.TemporaryDirectory() as folder:
        exact, file, text = (Path(folder, name) for name in ("exact.gguf", "q4_k_m.gguf", "manual.txt"))
        api.convert(MODEL, exact)
        api.convert(MODEL, file, type="q4_k_m")
        write_manual(text)
        for name, chunks, options in (("weights only", 8, ()), ("default", 2, ("-ub", 16))):
            (theirs,) = by_llama_perplexity(exact, [file], text, chunks, *options)
            result = api.quality(file, source=exact, text=text, chunks=chunks, weights_only=not options)
            for key, value in theirs.items():
                ours = result.as_dict()["files"][0][key]
                benchmark.sample(f"{name}.{key}", ours, "")
                benchmark.sample(f"{name}.{key} off by", 100 * (ours / value - 1), "percent")
                benchmark.gate("quality agrees with llama-perplexity", abs(ours / value - 1) < 0.05)


if __name__ == "__main__":
    run(measure, model=MODEL)
