"""A fault changes a step, a weight or a step's value, so the reference has no branch for any."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from logitproof.formats.stored import Array
from logitproof.graph.numpy_ops import NumpyCall
from logitproof.graph.step import Op, Step
from logitproof.graph.weights import Weight, Weights
from logitproof.model.model import NativeModel

Operator = TypeVar("Operator", bound=Op)
Rework = Callable[[NumpyCall, Array], Array]
"""Takes all that a step was run with, and its value."""


@dataclass(frozen=True)
class Change:
    step: Step | None = None
    weights: Mapping[str, Weight | Array | None] = field(default_factory=dict)
    rework: Rework | None = None


@dataclass(frozen=True)
class Fault:
    cause: str
    claim: str
    """What the engine does, as a sentence in which `{}` is the value."""
    change: Callable[[Step, Weights, float], Change | None]
    """Returns what the fault does to one step, given its value, or None if it does nothing there."""
    value: float = 0.0
    guesses: tuple[float, ...] = ()
    """Where to start fitting the value. A fault without any has nothing to fit."""
    stages: frozenset[int] | None = None
    """The stages that it is planted in. None means all."""
    roles: frozenset[str] | None = None
    """The roles of the steps that it may change. None means all."""
    reads_ahead: bool = False
    """With this fault, a token's result depends on later ones."""
    shifts_positions: bool = False
    """The fault adds its value to RoPE's positions."""
    remedy: str = ""
    """What to do, where the cause's usual remedy does not fit."""

    @property
    def statement(self) -> str:
        return self.claim.format(f"{self.value:.7g}")

    def within(self, *stages: int) -> "Fault":
        return replace(self, stages=frozenset(stages))

    def at(self, step: Step, weights: Weights, stage: int) -> Change | None:
        reaches = (self.stages is None or stage in self.stages) and (self.roles is None or step.role in self.roles)
        return self.change(step, weights, self.value) if reaches else None

    def reaches(self, model: NativeModel, step: Step) -> bool:
        return self.at(step, model.weights, model.graph.stage_of(step.tap)) is not None


def planted(
    model: NativeModel, faults: Sequence[Fault], stage: int
) -> tuple[list[Step], Weights, dict[str, list[Rework]]]:
    """Returns the stage's steps and weights with these faults in them, and what is then done to each tap."""
    steps, weights = list(model.graph.by_stage[stage]), model.weights
    reworks: dict[str, list[Rework]] = defaultdict(list)
    for fault in faults:
        exchanged: dict[str, Weight | Array | None] = {}
        for number, step in enumerate(steps):
            if change := fault.at(step, weights, stage):
                steps[number] = change.step or step
                exchanged |= change.weights
                reworks[step.tap] += filter(None, [change.rework])
        weights = weights.changed(exchanged) if exchanged else weights
    return steps, weights, reworks


def with_settings(step: Step, **settings: object) -> Change | None:
    op = replace(step.op, **settings)
    return None if op == step.op else Change(replace(step, op=op))


def recomputed(kind: type[Operator], compute: Callable[[Operator, NumpyCall], Array]) -> Callable[..., Change | None]:
    """Returns a fault's `change`, with which `compute` does the work of every operator of that kind."""

    def rework(call: NumpyCall, _: Array) -> Array:
        assert isinstance(call.step.op, kind)
        return compute(call.step.op, call)

    return lambda step, *_: Change(rework=rework) if isinstance(step.op, kind) else None
