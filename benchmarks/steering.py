"""Calibrates both shipped contrasts on SmolLM2-135M-Instruct, and measures 32 tokens of its replies to 16 questions.

The questions are used nowhere else: not in a contrast, not among the built-in openings, and not in setting the rule
that chooses block and strength. French is the share of French words among the common function words of both languages;
capitals is the share of letters in upper case; distinct is the share of word pairs that do not repeat.
"""

import re
import tempfile
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from statistics import fmean

from benchmarks.record import Benchmark, run
from logitproof import api
from logitproof.evidence.resolve import resolve_name
from logitproof.formats.vectors import read_vector
from logitproof.steering.effect import replies
from logitproof.steering.models import Conversation, open_steerable

MODEL = "smollm2-135m-instruct"
QUESTIONS = (
    *(
        "How does a bicycle stay upright?",
        "What should I read next?",
        "Describe a market.",
        "Why is ice slippery?",
    ),
    *("How can I sleep better?", "Tell me about whales.", "What is a library for?", "Suggest a weekend trip."),
    *("How is bread made?", "Why do leaves turn yellow?", "What do bees do in winter?", "Describe your ideal kitchen."),
    *("How do I learn to swim?", "What is a volcano?", "Give me advice for a new job.", "Tell me a short story."),
)
FRENCH = "le la les un une des du de et est sont dans pour avec que qui je vous nous il elle en sur pas au ce".split()  # noqa: SIM905
ENGLISH = "the an of and is are in for with that which i you we it he she to not this".split()  # noqa: SIM905


def french_share(text: str) -> float:
    words = [word for word in re.findall(r"\w+", text.lower()) if word in FRENCH + ENGLISH]
    return sum(word in FRENCH for word in words) / max(len(words), 1)


def capitals_share(text: str) -> float:
    return sum(map(str.isupper, text)) / max(sum(map(str.isalpha, text)), 1)


def distinct_share(text: str) -> float:
    pairs = list(pairwise(text.lower().split()))
    return len(set(pairs)) / max(len(pairs), 1)


def measure(benchmark: Benchmark) -> None:
    subject = resolve_name(MODEL)
    with ExitStack() as stack:
        talk = Conversation(subject, stack)
        prompts = {question: talk.ask(question) for question in QUESTIONS}
    for name, share in (("french", french_share), ("capitals", capitals_share)):
        with tempfile.TemporaryDirectory() as folder:
            result = api.calibrate(MODEL, out := Path(folder, "v.gguf"), positive=name, negative="english")
            rows = replies(open_steerable(subject), talk, read_vector(out), prompts, 32)
        print(*(f"{row['prompt']} {row['after']!r}" for row in rows), sep="\n")
        means = {}
        for side in ("before", "after", "random"):
            means[side], distinct = (fmean(each(row[side]) for row in rows) for each in (share, distinct_share))
            benchmark.sample(f"{name}.{side}.distinct", distinct, "mean share")
            benchmark.sample(f"{name}.{side}", means[side], "mean share")
        for key in ("layer", "strength", "effect", "random_effect", "kl", "random_kl", "separation.accuracy"):
            benchmark.sample(f"{name}.{key}", result.metrics[key], "")
        benchmark.sample(f"{name}.llamacpp_gap", result.details["canaries"][-1]["value"], "nats")
        benchmark.gate(f"{name}: every canary passes", all(each["passed"] for each in result.details["canaries"]))
        benchmark.gate(f"{name}: it beats the random direction", means["after"] > max(means["before"], means["random"]))


if __name__ == "__main__":
    run(measure, model=MODEL)
