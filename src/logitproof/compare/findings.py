"""What was found wrong, where, and whose it is."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from logitproof.model.taps import layer_of, tap_names

Blame = Literal["file", "engine"]


@dataclass(frozen=True)
class Finding:
    blame: Blame
    cause: str
    layer: int | None
    tap: str | None
    position: int | None
    detail: str


def finding(blame: Blame, cause: str, detail: str, tap: str | None = None, position: int | None = None) -> Finding:
    tap = tap and tap.removesuffix(".bias")
    return Finding(blame, cause, layer_of(tap) if tap else None, tap, position, detail)


def root_cause_first(findings: Iterable[Finding], layers: int) -> list[Finding]:
    """The file's before the engine's, each in the order of computation, which starts with the tokenizer."""
    order = {tap: index for index, tap in enumerate((None, *tap_names(layers)))}
    return sorted(findings, key=lambda found: (found.blame != "file", order[found.tap]))
