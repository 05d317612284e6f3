"""Opens one GGUF with 250,000 tokens and as many merges, by our reader and by gguf.GGUFReader, three times in turn.

Ours decodes and validates every string within the time. Turning gguf's fields into strings is not timed.
"""

import tempfile
from functools import partial
from pathlib import Path

import gguf
import numpy as np

from benchmarks.record import Benchmark, run
from logitproof.formats.gguf_reader import read_gguf
from logitproof.formats.gguf_writer import PendingTensor, typed, write_gguf

TOKENS = 250_000


def write_large_vocabulary(path: Path) -> None:
    random = np.random.default_rng(0)
    letters = np.array(list("abcdefghijklmnopqrstuvwxyzĠéä¸Ń"))
    tokens = ["".join(random.choice(letters, length)) for length in random.integers(2, 13, TOKENS)]
    metadata = {
        "general.architecture": "llama",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [1] * TOKENS,
        "tokenizer.ggml.merges": [f"{token[:1]} {token[1:]}" for token in tokens],
    }
    zeros = np.zeros(64, np.float32)
    tensors = [PendingTensor(f"blk.{index}.attn_norm.weight", "F32", (64,), zeros.copy) for index in range(300)]
    write_gguf(path, {key: typed(value) for key, value in metadata.items()}, tensors)


def measure(benchmark: Benchmark, path: Path) -> None:
    write_large_vocabulary(path)
    benchmark.model_files = [path]
    for _ in range(3):
        ours = benchmark.timed("ours", partial(read_gguf, path))
        theirs = benchmark.timed("gguf", partial(gguf.GGUFReader, path))
        benchmark.sample("speedup", benchmark.samples["gguf"][-1] / benchmark.samples["ours"][-1], "x")
        same = all(theirs.fields[key].contents() == value for key, value in ours.metadata.items())
        benchmark.gate("both read the same metadata", same)
        benchmark.gate("both read the same tensors", list(ours.tensors) == [each.name for each in theirs.tensors])
        # Its millions of objects would otherwise slow the next turn's garbage collection.
        del theirs


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        run(lambda benchmark: measure(benchmark, Path(folder, "vocabulary.gguf")))
