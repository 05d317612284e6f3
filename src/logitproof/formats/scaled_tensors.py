"""A checkpoint's packed weights, read as float32. In every format, a weight is (level - zero) * scale + bias."""

import math
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Literal, Self

import numpy as np

from logitproof.errors import InputError
from logitproof.formats.fields import Field, code_values
from logitproof.formats.stored import ALL_ROWS, Array, Levels, Rows, StoredTensor

_LARGEST_NVFP4 = 6 * 448


@dataclass(frozen=True, kw_only=True)
class Packing:
    """Says how a matrix, or a stack of them, is stored."""

    shape: tuple[int, ...]
    codes: Field
    scales: Field
    tile: tuple[int, int]
    """So many rows and columns share a scale, a zero and a bias."""
    zeros: Field | None = None
    biases: Field | None = None
    groups: StoredTensor | None = None
    """This gives each column's group, where a group's columns are not neighbours."""
    global_scale: StoredTensor | None = None
    """It has one number for each matrix."""
    global_role: Literal["factor", "divisor", "largest"] = "factor"
    """That number multiplies the scales, divides them, or is the weight that the largest level and scale stand for."""
    column_scales: StoredTensor | None = None

    @property
    def grid(self) -> tuple[int, ...]:
        """Returns the shape of the scales. Each matrix of a stack starts its own tiles."""
        *stack, height, width = self.shape
        return (*stack, -(-height // self.tile[0]), -(-width // self.tile[1]))

    @property
    def fields(self) -> list[Field]:
        return [each for each in (self.codes, self.scales, self.zeros, self.biases) if each]

    @property
    def tensors(self) -> list[StoredTensor]:
        others = (self.groups, self.global_scale, self.column_scales)
        return [*(each.stored for each in self.fields), *filter(None, others)]

    @cached_property
    def global_scales(self) -> Array:
        """Returns each matrix's global scale as it is stored."""
        count = math.prod(self.shape[:-2])
        return np.array(
            replace(self.global_scale, shape=(count,)).rows()[0] if self.global_scale else [1] * count, "f4"
        )

    @np.errstate(all="ignore")
    def values(self, rows: Array) -> Array:
        values, (scales, zeros, biases) = self.codes.values(rows, self.shape[-1]), self._tiles(rows)
        if self.zeros:
            values -= self._spread(zeros)
        values *= self._spread(scales)
        if self.biases:
            values += self._spread(biases)
        return values * self.column_scales.rows() if self.column_scales else values

    @np.errstate(all="ignore")
    def levels(self, rows: Array) -> Levels:
        assert self.codes.meaning
        table, (scales, zeros, biases) = code_values(self.codes.meaning), self._tiles(rows)
        finite, codes = table[np.isfinite(table)], self.codes.codes(rows, self.shape[-1])
        top = finite.max()
        if finite.min() == 0 and self.column_groups is None:
            # Once a group's range is shifted to hold zero, the weights that AWQ clipped may be one level below its top.
            top = top - (np.maximum.reduceat(codes, np.arange(0, self.shape[-1], self.tile[1]), axis=1) < top)
        ends = [(end - zeros) * scales + biases for end in (finite.min(), top)]
        scale = self._spread(scales)
        steps = _gaps(self.codes.meaning).take(codes) * scale
        sizes = np.abs((unshifted := table.take(codes) * scale) - self._spread(zeros * scales))
        if self.biases:
            sizes += self._spread(np.abs(biases))
        else:
            # Both the scale and the quotient are rounded, and then the quotient's sum with a signed zero.
            sizes = 2 * sizes + np.abs(steps) + (np.abs(unshifted) if self.zeros and finite.min() < 0 else 0)
        least_scale = self._scaled(code_values(self.scales.meaning)[1], rows).max() if self.scales.meaning else 0
        lowest, highest = self._spread(np.minimum(*ends)), self._spread(np.maximum(*ends))
        levels = Levels(steps, sizes, lowest, highest, float(least_scale * finite.max() / 2))
        factors = self.column_scales.rows() if self.column_scales else None
        return levels if factors is None else levels.mapped(lambda each: each * factors)

    def _tiles(self, rows: Array) -> tuple[Array, Array, Array]:
        """Returns the scale, the zero and the bias of each tile in these rows."""
        matrix, row = np.divmod(rows, self.shape[-2])
        bands, width = matrix * self.grid[-2] + row // self.tile[0], self.grid[-1]
        scales = self._scaled(self.scales.values(bands, width), rows)
        zeros, biases = (x.values(bands, width) if x else np.zeros_like(scales) for x in (self.zeros, self.biases))
        return scales, zeros, biases

    def _scaled(self, scales: Array, rows: Array) -> Array:
        whole = self.global_scales[rows // self.shape[-2], None]
        if self.global_role == "largest" and self.global_scale:
            whole = whole / np.float32(_LARGEST_NVFP4)
        return np.asarray(scales / whole if self.global_role == "divisor" else scales * whole)

    def _spread(self, tiles: Array) -> Array:
        """Gives each column the value of its tile."""
        if self.column_groups is None:
            return np.repeat(tiles, min(self.tile[1], self.shape[-1]), axis=1)[:, : self.shape[-1]]
        return tiles.take(self.column_groups, axis=1)

    @cached_property
    def column_groups(self) -> Array | None:
        """Each column's group, or None if the groups follow each other along a row."""
        # compressed-tensors fills the table with -1 until it has reordered the columns.
        if self.groups is None or ((groups := self.groups.rows()[0].astype(np.intp)) == -1).all():
            return None
        if groups.min() < 0 or groups.max() >= self.grid[-1]:
            raise InputError(f"{self.groups.path}: {self.groups.name!r} names a group that has no scale")
        return None if np.array_equal(groups, np.arange(len(groups)) // self.tile[1]) else groups


@dataclass(frozen=True, kw_only=True)
class ScaledTensor(StoredTensor):
    """Unpacks rows as they are read. Its type is F32, and `nbytes` counts the decoded values."""

    packing: Packing
    first_row: int = 0

    def raw(self, rows: Rows = ALL_ROWS) -> Array:
        return self.packing.values(self.first_row + self.row_numbers(rows)).view(np.uint8)

    def levels(self, rows: Rows = ALL_ROWS) -> Levels:
        return self.packing.levels(self.first_row + self.row_numbers(rows))

    def part(self, first: int, count: int) -> Self:
        return replace(super().part(first, count), first_row=self.first_row + first)


@cache
def _gaps(meaning: str) -> Array:
    """Returns the distance from each code's level to the further of its neighbours."""
    table = code_values(meaning)
    ordered = np.unique(table[np.isfinite(table)])
    gaps = np.pad(np.diff(ordered), 1)
    return np.asarray(np.maximum(gaps[:-1], gaps[1:]).take(np.searchsorted(ordered, table), mode="clip"))
