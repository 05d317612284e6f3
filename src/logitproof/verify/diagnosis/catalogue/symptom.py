"""What is known of a wrong tap before any fault is tried."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from logitproof.formats.stored import Array
from logitproof.graph.taps import layer_of, role_of
from logitproof.model.model import Model


@dataclass(frozen=True)
class Symptom:
    model: Model
    tap: str
    steps: frozenset[str]
    """Where the fault can be: the tap, and the untapped steps behind it."""
    position: int
    expected: Array
    actual: Array

    @cached_property
    def roles(self) -> frozenset[str]:
        return frozenset(map(role_of, self.steps))

    @cached_property
    def layers(self) -> list[int]:
        return sorted({layer for step in self.steps if (layer := layer_of(step)) is not None})

    def column_order(self) -> Array | None:
        """Which expected column each of the engine's is, if that makes a reordering."""
        expected, actual = (np.nan_to_num(each.astype(np.float64)) for each in (self.expected, self.actual))
        order: Array = (2 * actual.T @ expected - np.einsum("ti,ti->i", expected, expected)).argmax(axis=1)
        return order if len(set(order.tolist())) == len(order) and (np.diff(order) != 1).any() else None
