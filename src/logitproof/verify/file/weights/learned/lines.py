"""Reads a tensor as lines, which are its rows or its columns. A converter moves whole lines and seldom looks inside."""

import math
from dataclasses import dataclass

import numpy as np

from logitproof.formats.decoding import decode
from logitproof.formats.stored import ALL_ROWS, Array, Rows, StoredTensor, slices
from logitproof.formats.tensor_types import TYPE_BY_NAME, is_quantized

_SLAB_ELEMENTS = 2**22
_LEAST_TELLING_LENGTH = 16


def squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1) or (1,)


def spread(count: int, most: int) -> Array:
    """Returns at most so many numbers below `count`, among them the first and the last."""
    if count <= most:
        return np.arange(count)
    # Even steps could meet the same row of every head.
    return np.unique(np.r_[0, np.random.default_rng(0).choice(count, most - 2, replace=False), count - 1])


@dataclass(frozen=True)
class Cut:
    """Cuts a tensor into planes, such as experts or heads, and each plane into lines. Lines are numbered throughout."""

    planes: int
    rows: int
    columns: int
    by_columns: bool = False

    @classmethod
    def plain(cls, shape: tuple[int, ...]) -> "Cut":
        """Cuts a matrix or a stack into rows, and a vector into its elements."""
        *outer, columns = squeezed(shape)
        return cls(math.prod(outer[:-1]), outer[-1], columns) if outer else cls.elements(shape)

    @classmethod
    def elements(cls, shape: tuple[int, ...]) -> "Cut":
        return cls(1, 1, math.prod(shape), by_columns=True)

    @property
    def turned(self) -> "Cut":
        return Cut(self.planes, self.rows, self.columns, not self.by_columns)

    @property
    def in_plane(self) -> int:
        return self.columns if self.by_columns else self.rows

    @property
    def count(self) -> int:
        return self.planes * self.in_plane

    @property
    def length(self) -> int:
        return self.rows if self.by_columns else self.columns

    @property
    def is_wide(self) -> bool:
        """Says whether a line is long enough to be known by its direction alone."""
        return self.length >= _LEAST_TELLING_LENGTH

    def read(self, tensor: StoredTensor, lines: Array, along: Rows = ALL_ROWS) -> Array:
        """Returns the elements `along` of these lines, as `[lines, elements]`."""
        places = np.arange(self.length)[along]
        values = np.empty((len(lines), len(places)), np.float32)
        step = max(1, _SLAB_ELEMENTS // self.columns)
        if not self.by_columns:
            for part in slices(len(lines), step):
                values[part] = self._read_part(tensor, lines[part], along)
            return values
        planes, columns = np.divmod(lines, self.columns)
        for plane in np.unique(planes):
            chosen = planes == plane
            for part in slices(len(places), step):
                values[chosen, part] = self._read_part(tensor, plane * self.rows + places[part], columns[chosen]).T
        return values

    def _read_part(self, tensor: StoredTensor, numbers: Array, columns: Rows) -> Array:
        rows: Rows = slice(numbers[0], numbers[-1] + 1) if (np.diff(numbers) == 1).all() else numbers
        if tensor.shape[-1] != self.columns:
            return tensor.rows().reshape(-1, self.columns)[rows][:, columns]
        if is_quantized(tensor.type) or isinstance(columns, slice):
            return tensor.rows(rows)[:, columns]
        elements = tensor.raw(rows).view(f"u{TYPE_BY_NAME[tensor.type].block_bytes}")
        return decode(elements.take(columns, axis=1).view(np.uint8), tensor.type)
