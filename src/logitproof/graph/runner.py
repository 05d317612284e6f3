"""The one loop that runs steps, whichever table of arithmetic it is given."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from logitproof.formats.stored import Array
from logitproof.graph.step import Op, Step

WeightSource = TypeVar("WeightSource")

Table = Mapping[type[Op], Callable[..., Any]]
"""For each operator, a function of its settings, a Call and its inputs."""


@dataclass
class Call(Generic[WeightSource]):
    """Holds all that one step is run with."""

    step: Step
    inputs: tuple[Any, ...]
    weights: WeightSource
    positions: Array
    state: Any = None
    """What the step returned as its state for the tokens before these."""


def run_steps(
    steps: Iterable[Step],
    table: Table,
    weights: WeightSource,
    values: dict[str, Any],
    positions: Array,
    states: dict[str, Any] | None = None,
    visit: Callable[[Call[WeightSource], Any], Any] = lambda _, value: value,
) -> None:
    """Adds each step's value to `values`, or whatever `visit` returns for it. `states` is None for a single call."""
    for step in steps:
        inputs = tuple(values[tap] for tap in step.inputs)
        call = Call(step, inputs, weights, positions, states.get(step.tap) if states else None)
        value = table[type(step.op)](step.op, call, *inputs)
        if step.op.stateful:
            value, state = value
            if states is not None:
                states[step.tap] = state
        values[step.tap] = visit(call, value)
