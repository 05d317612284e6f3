"""Calibrates both shipped contrasts on SmolLM2-135M-Instruct, and measures the replies to the eight built-in questions.

The questions are no part of a contrast, and play no part in choosing the block or the strength. French is the share of
French words among the common function words of both languages; capitals is the share of letters in upper case.
"""

import re
import tempfile
from pathlib import Path

from benchmarks.record import Benchmark, run
from logitproof import api

FRENCH = "le la les un une des du de et est sont dans pour avec que qui je vous nous il elle en sur pas au ce".split()  # noqa: SIM905
ENGLISH = "the an of and is are in for with that which i you we it he she to not this".split()  # noqa: SIM905


def french_share(text: str) -> float:
    words = [word for word in re.findall(r"\w+", text.lower()) if word in FRENCH + ENGLISH]
    return sum(word in FRENCH for word in words) / max(len(words), 1)


def capitals_share(text: str) -> float:
    return sum(map(str.isupper, text)) / max(sum(map(str.isalpha, text)), 1)


def measure(benchmark: Benchmark) -> None:
    for name, share in (("french", french_share), ("capitals", capitals_share)):
        with tempfile.TemporaryDirectory() as folder:
            result = api.calibrate("smollm2-135m-instruct", Path(folder, "v.gguf"), positive=name, negative="english")
        means = {}
        for side in ("before", "after", "random"):
            shares = [share(row[side]) for row in result.details["openings"]]
            means[side] = sum(shares) / len(shares)
            benchmark.sample(f"{name}.{side}", means[side], "mean share")
        for key in ("layer", "strength", "effect", "random_effect", "kl", "random_kl", "separation.accuracy"):
            benchmark.sample(f"{name}.{key}", result.metrics[key], "")
        benchmark.sample(f"{name}.llamacpp_gap", result.details["canaries"][-1]["value"], "nats")
        benchmark.gate(f"{name}: every canary passes", all(each["passed"] for each in result.details["canaries"]))
        benchmark.gate(f"{name}: it beats the random direction", means["after"] > max(means["before"], means["random"]))


if __name__ == "__main__":
    run(measure, model="smollm2-135m-instruct")
