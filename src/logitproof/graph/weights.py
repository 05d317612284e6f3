"""A model's weights, decoded when asked for and always as the source computes with them."""

import math
from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np

from logitproof.formats.stored import ALL_ROWS, Array, Levels, Rows, StoredTensor, slices
from logitproof.graph.sketch import Sketch
from logitproof.graph.weight_cache import WeightCache

KEPT_BYTES = 2**30
"""The budget that the caches of all models share."""
_SKETCH_BYTES = 2**29
_CHUNK_ELEMENTS = 2**20
_SLAB_ELEMENTS = 2**23
# With fewer rows, a product spends its time on reading the other operand.
_LEAST_SLAB_ROWS = 128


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

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def decoded_bytes(self) -> int:
        return 4 * self.size

    def rows(self, rows: Rows = ALL_ROWS) -> Array:
        if self.order is None:
            values = self.stored.rows(rows)
        elif len(self.shape) == 1:
            values = self.stored.rows(rows)[:, self.order]
        else:
            values = self.stored.rows(self.order[rows])
        return values + np.float32(self.offset) if self.offset else values

    def levels(self, rows: Rows) -> Levels:
        """Only a packed matrix has them."""
        return self.stored.levels(rows if self.order is None else self.order[rows])

    def values(self) -> Array:
        return self.rows().reshape(self.shape)

    def slabs(self, elements: int) -> list[slice]:
        """Cuts the rows into runs of about so many elements."""
        return slices(self.stored.row_count, max(1, elements // self.shape[-1]))

    def read_slabs(self) -> list[slice]:
        """Cuts the rows into the runs in which a matrix is read once, with all the work on each done at once."""
        return self.slabs(max(_CHUNK_ELEMENTS, _LEAST_SLAB_ROWS * self.shape[-1]))

    def chunks(self, elements: int = _CHUNK_ELEMENTS) -> Iterator[Array]:
        """Yields all rows, a few megabytes at a time."""
        return map(self.rows, self.slabs(elements))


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


class Weights:
    """Caches a small model's weights for good, and a large model's while the executor runs their block."""

    def __init__(self, lazy: Mapping[str, Weight]) -> None:
        self.lazy = dict(lazy)
        decoded_bytes = sum(each.decoded_bytes for each in self.lazy.values())
        self.is_large = decoded_bytes > KEPT_BYTES // 4
        """`verify` reads a large model's matrices once, and judges the products with them by their sketches."""
        self.cache = WeightCache(KEPT_BYTES, permanent=decoded_bytes <= KEPT_BYTES, shared=True)
        self.products: Mapping[str, Array] = {}
        """The results of the next products with these matrices, where they were computed beforehand."""
        self._given: dict[str, Array] = {}
        self._sketches = WeightCache(_SKETCH_BYTES, permanent=True)

    def changed(self, changes: Mapping[str, Weight | Array | None]) -> "Weights":
        """Returns a copy with some weights exchanged, or removed by None. An embedding must be given as a Weight."""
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
        """Returns a copy with a cache of its own, for running one block many times."""
        other = self.changed({})
        other.cache = self.cache.extended()
        return other

    def without_cache(self) -> "Weights":
        """Returns a copy that decodes a matrix a slab at a time, for a few rows that are multiplied only once."""
        other = copy(self)
        other.cache = WeightCache(0)
        return other

    def with_products(self, products: Mapping[str, Array]) -> "Weights":
        other = copy(self)
        other.products = products
        return other

    def sketch(self, name: str) -> Sketch:
        assert name not in self._given
        weight = self.lazy[name]
        parts = (Sketch.of_slab(weight.rows(rows), rows, weight.shape[0]) for rows in weight.read_slabs())
        return self._sketches.get(weight, Sketch.nbytes(weight.shape[1]), lambda: reduce(add, parts))

    def has_room_for_sketch(self, name: str) -> bool:
        return self._sketches.can_keep(self.lazy[name], Sketch.nbytes(self.lazy[name].shape[1]))

    def keep_sketch(self, name: str, sketch: Sketch) -> None:
        self._sketches.get(self.lazy[name], Sketch.nbytes(self.lazy[name].shape[1]), lambda: sketch)

    def sketched_as_sound(self) -> set[Weight]:
        """Returns the matrices whose kept sketches show that they are finite, and not all zeros."""
        kept = (name for name, weight in self.lazy.items() if weight in self._sketches and name not in self._given)
        return {self.lazy[name] for name in kept if 0 < self.sketch(name).column_energy.max() < np.inf}

    def is_as_stored(self, name: str) -> bool:
        """Tells whether decoding the weight's stored bytes is all that it takes to get its values."""
        return name not in self._given and type(self.lazy[name]) is Weight and not self.lazy[name].offset

    def __contains__(self, name: str) -> bool:
        return name in self.lazy

    def __getitem__(self, name: str) -> Array:
        if name in self._given:
            return self._given[name]
        weight = self.lazy[name]
        values = self.cache.get(weight, weight.decoded_bytes, weight.values)
        values.flags.writeable = False
        return values

    def bias_of(self, name: str) -> Array | float:
        return self[f"{name}.bias"] if f"{name}.bias" in self.lazy else 0.0

    def slabs(self, name: str) -> Iterator[Array]:
        """Yields a matrix whole if it can be cached, and otherwise in slabs of rows, so that no size is too large."""
        weight = self.lazy[name]
        if name in self._given or self.cache.can_keep(weight, weight.decoded_bytes):
            yield self[name]
        else:
            yield from weight.chunks(_SLAB_ELEMENTS)
