"""What was found wrong, where, whose it is, and what to do."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from logitproof.compare.causes import remedy
from logitproof.model.taps import EMBED_STAGE, layer_of, order_of, tap_of

Blame = Literal["file", "engine"]


@dataclass(frozen=True)
class Finding:
    blame: Blame
    cause: str
    layer: int | None
    tap: str | None
    position: int | None
    detail: str
    remedy: str
    kl: float | None = None
    """What it costs on the prompts, in nats."""


def finding(blame: Blame, cause: str, detail: str, place: str | None = None, position: int | None = None) -> Finding:
    """`place` is a tap or a weight."""
    tap = place and tap_of(place)
    return Finding(blame, cause, layer_of(tap) if tap else None, tap, position, detail, remedy(blame, cause))


def root_cause_first(findings: Iterable[Finding]) -> list[Finding]:
    """The file's before the engine's, each in the order of computation, which starts with the tokenizer."""
    return sorted(
        findings, key=lambda each: (each.blame != "file", order_of(each.tap) if each.tap else (EMBED_STAGE, -1))
    )


@dataclass(frozen=True)
class FileFault:
    """A finding, with what it takes to give the source this fault alone."""

    finding: Finding
    spec: Mapping[str, Any] = field(default_factory=dict)
    weights: tuple[str, ...] = ()
    """To be taken from the file."""
    token_ids: tuple[list[int], list[int]] | None = None
    """One text, as the source and the file tokenize it."""
