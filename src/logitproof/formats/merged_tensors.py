"""A weight with an adapter's low-rank updates, which are added as its rows are read."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from logitproof.formats.adapter_config import ADAPTER_WEIGHTS
from logitproof.formats.stored import ALL_ROWS, Array, Rows, StoredTensor, TensorView, slices

_ELEMENTS_AT_ONCE = 2**18
_IS_UNMERGED = ContextVar("is_unmerged", default=False)


@dataclass(frozen=True)
class Factor:
    """Names a matrix within a stored one."""

    stored: StoredTensor
    rows: range | None = None
    columns: range | None = None
    transposed: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self._lines
        return (len(columns), len(rows)) if self.transposed else (len(rows), len(columns))

    @property
    def _lines(self) -> tuple[range, range]:
        return self.rows or range(self.stored.row_count), self.columns or range(self.stored.shape[-1])

    def values(self, wanted: Rows = ALL_ROWS) -> Array:
        """Returns some of its rows in float64."""
        rows, columns = (np.arange(each.start, each.stop, each.step) for each in self._lines)
        rows, columns = (rows, columns[wanted]) if self.transposed else (rows[wanted], columns)
        values = self.stored.rows(rows).take(columns, axis=1).astype(np.float64)
        return values.T if self.transposed else values


@dataclass(frozen=True)
class Update:
    """Adds `scale * left @ right` to the rows from `first_row` on. A bias has no left factor."""

    left: Factor | None
    right: Factor
    scale: float
    first_row: int = 0

    @property
    def shape(self) -> tuple[int, int]:
        return self.left.shape[0] if self.left else 1, self.right.shape[1]

    def transposed(self) -> "Update":
        assert self.left
        left, right = (replace(each, transposed=not each.transposed) for each in (self.right, self.left))
        return replace(self, left=left, right=right)

    @np.errstate(all="ignore")
    def add_to(self, values: Array, rows: Array) -> None:
        """Adds in float64, so that a row does not depend on which others are read with it."""
        places = np.flatnonzero((rows >= self.first_row) & (rows < self.first_row + self.shape[0]))
        if not places.size:
            return
        left = self.left.values(rows[places] - self.first_row) if self.left else np.ones((len(places), 1))
        right = self.scale * self.right.values()
        for part in slices(len(places), max(1, _ELEMENTS_AT_ONCE // self.shape[1])):
            values[part if len(places) == len(rows) else places[part]] += left[part] @ right


@dataclass(frozen=True, kw_only=True)
class MergedTensor(StoredTensor):
    """Its type is F32 and its path is the adapter's. `converted_from` names the base's type, if that has 16 bits."""

    start: StoredTensor | None
    """The updates are added to this: the base's tensor, or one that the adapter saved whole. None stands for zeros."""
    updates: tuple[Update, ...]
    unmerged: StoredTensor | None = None
    first_row: int = 0

    @classmethod
    def of(cls, name: str, base: StoredTensor, start: StoredTensor, updates: tuple[Update, ...], path: Path) -> Self:
        sixteen_bits = base.type if base.type in ("F16", "BF16") else None
        described = (name, "F32", start.shape, path, 0, 4 * math.prod(start.shape), sixteen_bits)
        unmerged = base if base.shape == start.shape else start
        return cls(*described, by_row=start.by_row, start=start, updates=updates, unmerged=unmerged)

    def raw(self, rows: Rows = ALL_ROWS) -> Array:
        numbers = self.first_row + self.row_numbers(rows)
        if self.unmerged and _IS_UNMERGED.get():
            return self.unmerged.rows(numbers).view(np.uint8)
        values = self.start.rows(numbers) if self.start else np.zeros((len(numbers), self.shape[-1]), np.float32)
        values = np.require(values, None, ["W", "C"])
        for update in self.updates:
            update.add_to(values, numbers)
        return values.view(np.uint8)

    def part(self, first: int, count: int) -> StoredTensor:  # type: ignore[override]
        if len(self.shape) == 1:
            return TensorView.of(self, np.arange(first, first + count))
        return replace(super().part(first, count), first_row=self.first_row + first)


def is_merged(tensor: StoredTensor) -> bool:
    """Says whether an adapter changes this tensor, or the one that it shows a part of."""
    return tensor.path.name == ADAPTER_WEIGHTS


@contextmanager
def unmerged() -> Iterator[None]:
    """Makes this thread read the base's values, through whatever transposes, splits or reorders a merged tensor."""
    earlier = _IS_UNMERGED.set(True)
    try:
        yield
    finally:
        _IS_UNMERGED.reset(earlier)
