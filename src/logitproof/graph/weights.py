"""A model's weights, decoded when asked for and always as the source computes with them."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field
from threading import Lock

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
    room: int
    values: dict[Weight, Array] = field(default_factory=dict)
    lock: Lock = field(default_factory=Lock)


class Weights:
    """Keeps what it decodes if the whole model fits in `KEPT_BYTES`, and otherwise only while it is `holding`."""

    def __init__(self, lazy: Mapping[str, Weight]) -> None:
        self.lazy = dict(lazy)
        self.is_large = 4 * sum(math.prod(each.shape) for each in self.lazy.values()) > KEPT_BYTES
        self._kept = _Kept(0 if self.is_large else KEPT_BYTES)
        self._given: dict[str, Array] = {}

    @contextmanager
    def holding(self) -> Iterator[None]:
        """For the time that several prompts go through one block."""
        kept = self._kept
        if self.is_large:
            kept.room = KEPT_BYTES
        try:
            yield
        finally:
            if self.is_large:
                kept.room, kept.values = 0, {}

    def changed(self, changes: Mapping[str, Weight | Array | None]) -> "Weights":
        """A copy with some weights exchanged, or removed by None. Embedding rows are read from a Weight only."""
        other = copy(self)
        other.lazy, other._given = dict(self.lazy), dict(self._given)
        for name, change in changes.items():
            other._given.pop(name, None)
            if change is None:
                other.lazy.pop(name, None)
            elif isinstance(change, Weight):
                other.lazy[name] = change
            else:
                other._given[name] = change
        return other

    def with_more_room(self) -> "Weights":
        """A copy for running one block many times. What it decodes goes when it goes."""
        other = self.changed({})
        other._kept = _Kept(KEPT_BYTES, dict(self._kept.values))
        return other

    def is_as_stored(self, name: str) -> bool:
        """Whether its values are just those of its stored bytes."""
        return name not in self._given and type(self.lazy[name]) is Weight and not self.lazy[name].offset

    def __contains__(self, name: str) -> bool:
        return name in self.lazy

    def __getitem__(self, name: str) -> Array:
        if name in self._given:
            return self._given[name]
        weight, kept = self.lazy[name], self._kept
        if (values := kept.values.get(weight)) is not None:
            return values
        # Two threads often want the same weight at once.
        with kept.lock:
            if (values := kept.values.get(weight)) is None:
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
