"""What was found wrong, where, whose it is, and what to do."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from logitproof.graph.graph import Extent
from logitproof.graph.step import Op
from logitproof.graph.taps import EMBED_STAGE, layer_of, tap_of
from logitproof.results import causes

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


def finding(
    blame: Blame, cause: str, detail: str, place: str | None = None, position: int | None = None, remedy: str = ""
) -> Finding:
    """`place` is a tap or a weight. Without a `remedy`, the cause's usual one is given."""
    tap, remedy = place and tap_of(place), remedy or causes.remedy(blame, cause)
    return Finding(blame, cause, layer_of(tap) if tap else None, tap, position, detail, remedy)


def root_cause_first(findings: Iterable[Finding], extent: Extent) -> list[Finding]:
    """The file's before the engine's, each in the order of computation, which starts with the tokenizer."""
    return sorted(
        findings, key=lambda each: (each.blame != "file", extent.order_of(each.tap) if each.tap else (EMBED_STAGE, -1))
    )


@dataclass(frozen=True)
class FileFault:
    """A difference that the file leg found, with what it takes to give the source this fault alone."""

    finding: Finding
    ops: Mapping[str, Op] = field(default_factory=dict)
    """The steps that it changes, by tap."""
    weights: tuple[str, ...] = ()
    """To be taken from the file."""
    tensors: tuple[str, ...] = ()
    """The file's names for the tensors that differ."""
    token_ids: tuple[list[int], list[int]] | None = None
    """One text, as the source and the file tokenize it."""
    warning: bool = False
    """Whether it is a true difference that does not make the model wrong here."""

    def costing(self, kl: float | None) -> "FileFault":
        return replace(self, finding=replace(self.finding, kl=kl))


@dataclass
class Differences:
    """What one part of a leg found."""

    faults: list[FileFault] = field(default_factory=list)
    summary: list[str] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    needed: list[str] = field(default_factory=list)
    """What a pass needs, and was not checked."""

    @property
    def complete(self) -> bool:
        return not self.needed

    def fail(self, found: Finding, token_ids: tuple[list[int], list[int]] | None = None) -> None:
        self.faults.append(FileFault(found, token_ids=token_ids))

    def warn(self, found: Finding) -> None:
        self.faults.append(FileFault(found, warning=True))

    def skip(self, what: str, *, needed: bool = False) -> None:
        """Notes something that was not checked. If a pass has `needed` it, the leg is inconclusive."""
        self.not_checked.append(what)
        if needed:
            self.needed.append(what)

    def inconclusive(self, what: str) -> None:
        """Notes something that was not checked, and without which the leg cannot pass."""
        self.skip(what, needed=True)

    def add(self, other: "Differences") -> None:
        self.faults += other.faults
        self.summary += other.summary
        self.not_checked += other.not_checked
        self.needed += other.needed

    def failed(self, *causes: str) -> bool:
        """Says whether the file is blamed for one of these causes, or for anything if none is named."""
        blamed = {each.finding.cause for each in self.faults if each.finding.blame == "file" and not each.warning}
        return bool(blamed.intersection(causes) if causes else blamed)
