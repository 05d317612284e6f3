"""A model's weights, decoded when asked for and always as the source computes with them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from logitproof.formats.stored import ALL_ROWS, Array, Rows, StoredTensor

KEPT_BYTES = 2**30
_CHUNK_ELEMENTS = 2**20
_SLAB_ELEMENTS = 2**23


@dataclass(frozen=True, eq=False)
class Weight:
    stored: StoredTensor
    order: Array | None = None
    """Where each of the source's rows is stored; for a vector, each of its elements."""
    offset: float = 0.0
    """Gemma's checkpoints store a norm's gain less 1."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape

    def rows(self, rows: Rows = ALL_ROWS) -> Array:
        if self.order is None:
            values = self.stored.rows(rows)
        elif len(self.shape) == 1:
            values = self.stored.rows(rows)[:, self.order]
        else:
            values = self.stored.rows(self.order[rows])
        return values + np.float32(self.offset) if self.offset else values

    def values(self) -> Array:
        return self.rows().reshape(self.shape)

    def chunks(self, elements: int = _CHUNK_ELEMENTS) -> Iterator[Array]:
        """All rows, a few megabytes at a time."""
        step = max(1, elements // self.shape[-1])
        for first in range(0, self.stored.row_count, step):
            yield self.rows(slice(first, first + step))


@dataclass(frozen=True, eq=False, kw_only=True)
class HeldWeight(Weight):
    """Stands in for a weight after a change that is not row by row."""

    held: Array

    def rows(self, rows: Rows = ALL_ROWS) -> Array:
        return self.held[rows]


class ExponentiatedWeight(Weight):
    """A recurrent layer's rate of decay, which a checkpoint stores as the logarithm of its size."""

    def rows(self, rows: Rows = ALL_ROWS) -> Array:
        with np.errstate(over="ignore"):
            return np.asarray(-np.exp(super().rows(rows), dtype=np.float64), np.float32)


@dataclass
class _Kept:
    values: dict[Weight, Array] = field(default_factory=dict)
    room: int = field(default_factory=lambda: KEPT_BYTES)


class Weights:
    """Keeps the first `KEPT_BYTES` that it decodes.

    A forward pass reads in a cycle, so evicting the oldest entry would never give a hit on a large model.
    """

    def __init__(self, lazy: Mapping[str, Weight]) -> None:
        self.lazy = dict(lazy)
        self._kept = _Kept()
        self._given: dict[str, Array] = {}

    def changed(self, changes: Mapping[str, Weight | Array | None]) -> "Weights":
        """A copy with some weights exchanged, or removed by None. Embedding rows are read from a Weight only."""
        copy = Weights(self.lazy)
        copy._kept, copy._given = self._kept, dict(self._given)
        for name, change in changes.items():
            copy._given.pop(name, None)
            if change is None:
                copy.lazy.pop(name, None)
            elif isinstance(change, Weight):
                copy.lazy[name] = change
            else:
                copy._given[name] = change
        return copy

    def with_more_room(self) -> "Weights":
        """A copy for running one block many times. What it decodes goes when it goes."""
        copy = self.changed({})
        copy._kept = _Kept(dict(self._kept.values))
        return copy

    def __contains__(self, name: str) -> bool:
        return name in self.lazy

    def __getitem__(self, name: str) -> Array:
        if name in self._given:
            return self._given[name]
        weight, kept = self.lazy[name], self._kept
        values = kept.values.get(weight)
        if values is None:
            values = weight.values()
            values.flags.writeable = False
            if values.nbytes <= kept.room:
                kept.room -= values.nbytes
                kept.values[weight] = values
        return values

    def bias_of(self, name: str) -> Array | float:
        return self[f"{name}.bias"] if f"{name}.bias" in self.lazy else 0.0

    def slabs(self, name: str) -> Iterator[Array]:
        """A matrix's rows: all at once if they can be kept, or else in parts, so that no size is too large."""
        weight = self.lazy[name]
        fits = 4 * weight.shape[0] * weight.shape[1] <= self._kept.room
        if fits or name in self._given or weight in self._kept.values:
            yield self[name]
        else:
            yield from weight.chunks(_SLAB_ELEMENTS)
