"""What was found wrong, where, whose it is, and what to do."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from logitproof.graph.graph import Extent
from logitproof.graph.step import Op
from logitproof.graph.taps import EMBED_STAGE, layer_of, tap_of
from logitproof.graph.weights import Weight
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
    """The fault costs this mean KL on the prompts, in nats."""


def finding(
    blame: Blame, cause: str, detail: str, place: str | None = None, position: int | None = None, remedy: str = ""
) -> Finding:
    """Makes a finding at a tap or a weight. Without a `remedy`, it gets the cause's usual one."""
    tap, remedy = place and tap_of(place), remedy or causes.remedy(blame, cause)
    return Finding(blame, cause, layer_of(tap) if tap else None, tap, position, detail, remedy)


def root_cause_first(findings: Iterable[Finding], extent: Extent) -> list[Finding]:
    """Sorts the file's findings before the engine's, each in the order of computation from the tokenizer on."""
    return sorted(
        findings, key=lambda each: (each.blame != "file", extent.order_of(each.tap) if each.tap else (EMBED_STAGE, -1))
    )


@dataclass(frozen=True)
class FileFault:
    """Holds a difference that the file leg found, and what it takes to give the source this fault alone."""

    finding: Finding
    ops: Mapping[str, Op] = field(default_factory=dict)
    """The fault changes these steps, by tap."""
    weights: tuple[str, ...] = ()
    """These weights are taken from the file."""
    tensors: tuple[str, ...] = ()
    """The file has these names for the tensors that differ."""
    token_ids: tuple[list[int], list[int]] | None = None
    """These are one text's ids from the source and from the file."""
    warning: bool = False
    """The difference is true, but does not make the model wrong here."""
    keys: Mapping[str, object] = field(default_factory=dict)
    """Giving the file's keys these values was tested to mend the fault. None removes a key."""
    mended: Mapping[str, Weight] = field(default_factory=dict)
    """These are the right values for some of the file's tensors, where only the prompts showed them to be wrong."""

    def costing(self, kl: float | None) -> "FileFault":
        return replace(self, finding=replace(self.finding, kl=kl))


def merged_by_cause(faults: Iterable[FileFault]) -> list[FileFault]:
    """Keeps the first fault of each side and cause, with all that it takes to mend the others too."""
    merged: dict[tuple[str, str, bool], FileFault] = {}
    for each in faults:
        first = merged.setdefault(key := (each.finding.blame, each.finding.cause, each.warning), each)
        tensors = tuple(dict.fromkeys(first.tensors + each.tensors))
        merged[key] = replace(
            first, tensors=tensors, keys={**each.keys, **first.keys}, mended={**first.mended, **each.mended}
        )
    return list(merged.values())


@dataclass
class Differences:
    """Collects what one part of a leg found."""

    faults: list[FileFault] = field(default_factory=list)
    summary: list[str] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    needed: list[str] = field(default_factory=list)
    """A pass needs these, and they were not checked."""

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
