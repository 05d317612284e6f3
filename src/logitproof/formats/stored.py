"""A tensor that stays on disk until its rows are asked for."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cache
from pathlib import Path
from typing import Any, Self

import numpy as np
import numpy.typing as npt

from logitproof.errors import InputError
from logitproof.formats.decoding import FAST_TYPES, decode
from logitproof.formats.remote import remote_file
from logitproof.formats.tensor_types import RETIRED_TYPES, TYPE_BY_NAME

Array = npt.NDArray[Any]
Rows = slice | Array
ALL_ROWS = slice(None)
FLOAT_TYPES = ("F32", "F16", "BF16", "F64")

_BYTES_THAT_PAY_FOR_PYTORCH, _HALVES_THAT_PAY_FOR_PYTORCH = 2**18, 2**21


@dataclass(frozen=True)
class Levels:
    """Describes, for each weight in some rows of a packed matrix, the levels that it could have been rounded to."""

    steps: Array
    """This is the distance to the next level, which has the sign of the scale."""
    sizes: Array
    """The rounding of the packer's own arithmetic grows with these."""
    lowest: Array
    highest: Array
    underflow: float
    """A group whose weights are all smaller than this gets a scale of zero."""

    @property
    def planes(self) -> tuple[Array, Array, Array, Array]:
        return self.steps, self.sizes, self.lowest, self.highest

    def mapped(self, change: Callable[[Array], Array]) -> "Levels":
        steps, sizes, lowest, highest = map(change, self.planes)
        return Levels(steps, sizes, lowest, highest, self.underflow)


@dataclass(frozen=True)
class StoredTensor:
    name: str
    type: str
    """This is ggml's name for the type of the bytes that `raw` gives. safetensors names its floats alike."""
    shape: tuple[int, ...]
    """The outermost axis comes first, as in NumPy."""
    path: Path
    offset: int
    nbytes: int
    converted_from: str | None = None
    """This is the type on disk, if `raw` gives another."""
    by_row: bool = field(default=False, kw_only=True)
    """If this is set, it holds gpt-oss's experts with a row for each output, though transformers has a column."""

    @property
    def type_on_disk(self) -> str:
        return self.converted_from or self.type

    @property
    def rounded_as(self) -> str:
        """Names the type whose rounding its values have."""
        return self.type if self.converted_from in RETIRED_TYPES else self.type_on_disk

    @property
    def is_packed(self) -> bool:
        """Says whether it is a checkpoint's weight that is stored with scales. Only such a tensor has `levels`."""
        return self.rounded_as != self.type and self.rounded_as not in FLOAT_TYPES

    @property
    def row_count(self) -> int:
        return math.prod(self.shape[:-1])

    def row_numbers(self, rows: Rows) -> Array:
        return np.arange(*rows.indices(self.row_count)) if isinstance(rows, slice) else rows

    def raw(self, rows: Rows = ALL_ROWS) -> Array:
        """Returns the bytes of each row. The mapping lasts only as long as the array."""
        shape = (self.row_count, self.nbytes // self.row_count)
        if remote := remote_file(self.path):
            data = remote.tensor_bytes(self.name, self.offset, self.nbytes)
            return np.frombuffer(data, np.uint8).reshape(shape)[rows]
        return np.asarray(np.memmap(self.path, np.uint8, "r", self.offset, shape))[rows]

    def rows(self, rows: Rows = ALL_ROWS) -> Array:
        """Returns float32 values as `[rows, columns]`. A vector is one row."""
        raw = self.raw(rows)
        is_faster = self.type in FAST_TYPES or (self.type == "F16" and self.nbytes >= _HALVES_THAT_PAY_FOR_PYTORCH)
        if raw.size < _BYTES_THAT_PAY_FOR_PYTORCH or not is_faster:
            return decode(raw, self.type)
        from logitproof.formats.blocks import unpack_array

        return unpack_array(raw, self.type)

    def levels(self, rows: Rows = ALL_ROWS) -> Levels:
        raise NotImplementedError

    def part(self, first: int, count: int) -> Self:
        """Takes consecutive rows as a matrix of their own, such as one expert of a stack, or a vector's elements."""
        is_vector = len(self.shape) == 1
        step = self.nbytes // (self.shape[0] if is_vector else self.row_count)
        shape = (count,) if is_vector else (count, self.shape[-1])
        return replace(self, shape=shape, offset=self.offset + first * step, nbytes=count * step)


@dataclass(frozen=True, eq=False, kw_only=True)
class TensorView(StoredTensor):
    """Shows some rows of another tensor or of its transpose, or some elements of a vector."""

    whole: StoredTensor
    chosen: Array
    transposed: bool = False

    @classmethod
    def of(cls, whole: StoredTensor, chosen: Array, transposed: bool = False) -> Self:
        """Only a type without blocks can be transposed."""
        is_vector, columns = len(whole.shape) == 1, whole.row_count if transposed else whole.shape[-1]
        shape = (len(chosen),) if is_vector else (len(chosen), columns)
        nbytes = whole.nbytes * math.prod(shape) // math.prod(whole.shape)
        stored = (whole.name, whole.type, shape, whole.path, whole.offset, nbytes, whole.converted_from)
        return cls(*stored, whole=whole, chosen=chosen, transposed=transposed)

    def raw(self, rows: Rows = ALL_ROWS) -> Array:
        if len(self.shape) > 1 and not self.transposed:
            return self.whole.raw(self.chosen[rows])
        elements = self.whole.raw().view(f"u{TYPE_BY_NAME[self.type].block_bytes}")
        if not self.transposed:
            return elements[rows].take(self.chosen, axis=1).view(np.uint8)
        picked = np.empty((len(chosen := self.chosen[rows]), len(elements)), elements.dtype)
        # A few rows at a time stay in the processor's cache, which makes this twice as fast.
        for part in slices(len(elements), 32):
            picked[:, part] = elements[part].take(chosen, axis=1).T
        return picked.view(np.uint8)

    def levels(self, rows: Rows = ALL_ROWS) -> Levels:
        if self.transposed:
            return self.whole.levels().mapped(lambda each: each.T[self.chosen[rows]])
        return self.whole.levels(self.chosen[rows])

    def part(self, first: int, count: int) -> Self:
        return self.of(self.whole, self.chosen[first : first + count], self.transposed)


@dataclass(frozen=True, eq=False, kw_only=True)
class ColumnView(StoredTensor):
    """Shows another matrix with its columns in another order. Only a type without blocks allows that."""

    whole: StoredTensor
    order: Array

    @classmethod
    def of(cls, whole: StoredTensor, order: Array) -> Self:
        return cls(**{each.name: getattr(whole, each.name) for each in fields(StoredTensor)}, whole=whole, order=order)

    def raw(self, rows: Rows = ALL_ROWS) -> Array:
        elements = self.whole.raw(rows).view(f"u{TYPE_BY_NAME[self.type].block_bytes}")
        return elements.take(self.order, axis=1).view(np.uint8)

    def levels(self, rows: Rows = ALL_ROWS) -> Levels:
        return self.whole.levels(rows).mapped(lambda each: each.take(self.order, axis=1))

    def part(self, first: int, count: int) -> Self:
        return self.of(self.whole.part(first, count), self.order)


@dataclass(frozen=True, eq=False, kw_only=True)
class JoinedTensor(StoredTensor):
    """A matrix whose rows are stored in several tensors, one after another."""

    shards: tuple[StoredTensor, ...]

    @classmethod
    def of(cls, name: str, shards: Sequence[StoredTensor]) -> Self:
        first, kinds = shards[0], [(each.type, each.is_packed, each.shape[1:]) for each in shards]
        if odd := next((x for x, kind in zip(shards, kinds, strict=True) if kind != kinds[0] or not kind[2]), None):
            raise InputError(f"{odd.path}: tensor {odd.name!r} does not fit the other parts of {name!r}")
        shape, nbytes = (sum(each.row_count for each in shards), first.shape[-1]), sum(each.nbytes for each in shards)
        return cls(name, first.type, shape, first.path, first.offset, nbytes, first.converted_from, shards=(*shards,))

    def raw(self, rows: Rows = ALL_ROWS) -> Array:
        numbers = self.row_numbers(rows)
        joined = np.empty((len(numbers), self.nbytes // self.row_count), np.uint8)
        for shard, places, own_rows in self._by_shard(numbers):
            joined[places] = shard.raw(own_rows)
        return joined

    def levels(self, rows: Rows = ALL_ROWS) -> Levels:
        numbers, underflow = self.row_numbers(rows), 0.0
        planes = np.empty((4, len(numbers), self.shape[-1]), np.float32)
        for shard, places, own_rows in self._by_shard(numbers):
            levels = shard.levels(own_rows)
            planes[:, places], underflow = levels.planes, max(underflow, levels.underflow)
        return Levels(planes[0], planes[1], planes[2], planes[3], underflow)

    def _by_shard(self, numbers: Array) -> Iterator[tuple[StoredTensor, Array, Array]]:
        """Yields each shard that holds some of these rows, which of them it holds, and its own numbers for those."""
        starts = np.cumsum([0, *(shard.row_count for shard in self.shards)])
        owners = np.searchsorted(starts, numbers, side="right") - 1
        for owner in np.unique(owners):
            yield self.shards[owner], owners == owner, numbers[owners == owner] - starts[owner]

    def part(self, first: int, count: int) -> StoredTensor:  # type: ignore[override]
        return self if count == self.row_count else TensorView.of(self, np.arange(first, first + count))


class InterleavedTensor(StoredTensor):
    """Reads a retired type whose rows are interleaved as the ordinary type that it was made from."""

    def raw(self, rows: Rows = ALL_ROWS) -> Array:
        weave = RETIRED_TYPES[self.type_on_disk]
        group, member = np.divmod(np.arange(self.row_count)[rows], weave.rows)
        # The blocks of a group of rows are stored together: first their scales, then their runs in turn.
        woven = super().raw().reshape(self.row_count // weave.rows, -1, 18 * weave.rows)
        scales = woven[..., : 2 * weave.rows].reshape(*woven.shape[:2], weave.rows, 2)[group, :, member]
        runs = woven[..., 2 * weave.rows :].reshape(*woven.shape[:2], -1, weave.rows, weave.run_bytes)
        levels = runs[group, :, :, member].reshape(*scales.shape[:2], 16)
        # Woven Q4_0 stores signed levels, and plain Q4_0 stores them plus 8.
        levels ^= 0x88 if weave.plain_type == "Q4_0" else 0
        return np.concatenate([scales, levels], axis=2).reshape(len(group), -1)


def slices(size: int, step: int) -> list[slice]:
    return [slice(first, min(first + step, size)) for first in range(0, size, step)]


@cache
def is_decodable(type_name: str) -> bool:
    try:
        decode(np.zeros((1, TYPE_BY_NAME[type_name].block_bytes), np.uint8), type_name)
    except (KeyError, NotImplementedError):
        return False
    return True
