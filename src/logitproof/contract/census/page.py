"""Writes the census as a page of the manual."""

import re
from collections import Counter
from collections.abc import Sequence
from importlib.metadata import version

from logitproof.contract.census.differences import DIFFERENCES, SLIGHT_DIFFERENCES
from logitproof.contract.census.entries import TYPES, CensusEntry, FileVerdict
from logitproof.contract.pairs.converter import VERSION

_INTRODUCTION = """\
# Census

This page shows what `verify --reference transformers` says of each architecture that transformers {transformers} shares
with the converter of llama-cpp-python {converter}. [The `census` check](development/contract.md#the-census) writes it.

Each model is transformers' default config, shrunk, with random weights. A difference is real for that config, but a
published model's may avoid it. An empty cell was not run.
The place and the cause are those of the first finding or warning.
"""


def totals(entries: Sequence[CensusEntry]) -> str:
    counts = Counter(entry.standing for entry in entries)
    in_llamacpp = {entry.gguf_architecture for entry in entries} - {None}
    return (
        f"{len(entries) - counts['no pair']} of {len(entries)} architectures have a pair, "
        f"which covers {len(in_llamacpp)} of llama.cpp's own: {counts['agrees']} agree, {counts['differs']} differ, "
        f"and {counts['inconclusive'] + counts['crashed']} are inconclusive"
    )


def page(entries: Sequence[CensusEntry]) -> str:
    head = ["Architecture", "In llama.cpp", *TYPES, "Place", "Cause", "Why"]
    lines = ["| " + " | ".join(row) + " |" for row in (head, *map(_row, entries))]
    lines.insert(1, "|---" * len(head) + "|")
    introduction = _INTRODUCTION.format(transformers=version("transformers"), converter=VERSION)
    return "\n".join([introduction, f"{totals(entries)}.\n", *lines, ""])


def _row(entry: CensusEntry) -> list[str]:
    verdicts = [_verdict(entry.outcomes.get(type_name)) for type_name in TYPES]
    outcomes, place, cause = entry.outcomes.values(), "", ""
    reason = entry.not_made or next((each.reason for each in outcomes if each.reason), "")
    if found := next((x for each in outcomes for x in (*each.findings, *each.warnings)), None):
        place, cause, reason = _code(found.tap), f"{found.blame}: `{found.cause}`", found.detail
    why = (SLIGHT_DIFFERENCES | DIFFERENCES).get(entry.architecture) or _as_text(reason)
    return [_code(entry.architecture), _code(entry.gguf_architecture), *verdicts, place, cause, why]


def _verdict(outcome: FileVerdict | None) -> str:
    if outcome is None:
        return ""
    if outcome.verdict == "pass" and outcome.warnings:
        return "warning"
    return "**fail**" if outcome.verdict == "fail" else outcome.verdict


def _code(name: str | None) -> str:
    return f"`{name}`" if name else ""


def _as_text(message: str) -> str:
    return re.sub(r"([|<*\[\\])", r"\\\1", " ".join(message.split()))
