"""A fault is a changed spec, weight or edit, so the reference has no branch for any."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from logitproof.formats.stored import Array
from logitproof.graph.weights import Weight
from logitproof.model.model import Model

Edit = Callable[[Array, Mapping[str, Array]], Array]
"""Takes a tap, and the stage's earlier taps by role. It assumes a pass that starts at position 0."""


@dataclass(frozen=True)
class Change:
    spec: Mapping[str, Any] = field(default_factory=dict)
    weights: Mapping[str, Weight | Array | None] = field(default_factory=dict)
    edits: Mapping[str, Edit] = field(default_factory=dict)
    """By role."""


@dataclass(frozen=True)
class Fault:
    cause: str
    claim: str
    """What the engine does, as a sentence in which `{}` is the value."""
    change: Callable[[Model, int, float], Change | None]
    """What it does to one stage of a model, given its value. None where it does nothing."""
    value: float = 0.0
    guesses: tuple[float, ...] = ()
    """Where to start fitting the value. A fault without any has nothing to fit."""
    stages: frozenset[int] | None = None
    """None for all."""
    part: str = ""
    """Tells it from a fault with the same claim at other steps of a block."""
    reads_ahead: bool = False
    """Whether a token's result then depends on later ones."""

    @property
    def statement(self) -> str:
        return self.claim.format(f"{self.value:.7g}")

    def within(self, *stages: int) -> "Fault":
        return replace(self, stages=frozenset(stages))

    def at(self, model: Model, stage: int) -> Change | None:
        return self.change(model, stage, self.value) if self.stages is None or stage in self.stages else None


def planted(model: Model, faults: Sequence[Fault], stage: int) -> tuple[Model, dict[str, list[Edit]]]:
    edits = defaultdict(list)
    for fault in faults:
        if change := fault.at(model, stage):
            if change.spec:
                model = model.respecified(**change.spec)
            if change.weights:
                model = replace(model, weights=model.weights.changed(change.weights))
            for role, edit in change.edits.items():
                edits[role].append(edit)
    return model, edits


def respecifying(cause: str, claim: str, **fields: Any) -> Fault:
    return Fault(cause, claim, lambda *_: Change(fields))


def setting(cause: str, claim: str, name: str, guesses: tuple[float, ...]) -> Fault:
    """A field of the Spec, with a value to be fitted."""
    return Fault(cause, claim, lambda _, __, value: Change({name: value}), guesses=guesses)
