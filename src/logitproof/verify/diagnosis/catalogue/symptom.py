"""What is known of a wrong tap before any fault is tried."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from logitproof.formats.stored import Array
from logitproof.graph.step import Op, Step
from logitproof.graph.taps import layer_of
from logitproof.model.model import NativeModel


@dataclass(frozen=True)
class Symptom:
    model: NativeModel
    steps: Sequence[Step]
    """Where the fault can be: the untapped steps behind the wrong tap, and last its own."""
    position: int
    expected: Array
    actual: Array
    positions: Array
    """The position of each token. `position` is an index into these."""
    chunks: Sequence[int] = ()

    @property
    def step(self) -> Step:
        return self.steps[-1]

    @cached_property
    def roles(self) -> frozenset[str]:
        return frozenset(step.role for step in self.steps)

    @cached_property
    def layers(self) -> list[int]:
        return sorted({layer for step in self.steps if (layer := layer_of(step.tap)) is not None})

    def steps_of(self, *kinds: type[Op]) -> list[Step]:
        return [step for step in self.steps if isinstance(step.op, kinds)]

    def column_order(self) -> Array | None:
        """Returns the expected column that each of the engine's columns matches, if that makes a reordering."""
        expected, actual = (np.nan_to_num(each.astype(np.float64)) for each in (self.expected, self.actual))
        order: Array = (2 * actual.T @ expected - np.einsum("ti,ti->i", expected, expected)).argmax(axis=1)
        return order if len(set(order.tolist())) == len(order) and (np.diff(order) != 1).any() else None
