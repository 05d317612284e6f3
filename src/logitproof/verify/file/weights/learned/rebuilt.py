"""Weights that follow a recipe in either direction, and read only the rows that they are asked for."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from logitproof.formats.stored import ALL_ROWS, Array, Rows, StoredTensor
from logitproof.formats.thresholds import threshold
from logitproof.graph.weights import Weight
from logitproof.verify.file.weights.learned.lines import Cut
from logitproof.verify.file.weights.learned.recipe import NO_LINE, UNCHANGED, Link, SourcePool, TensorRecipe, follow


@dataclass(frozen=True)
class Use:
    """Says where the file has some or all of a source tensor."""

    tensor: StoredTensor
    recipe: TensorRecipe
    link: Link


def in_file_layout(recipe: TensorRecipe, pool: SourcePool, tensor: StoredTensor, *, is_own: bool = True) -> Weight:
    """Returns the source's values as the file should hold them. `tensor` is their own, or one of the same kind."""
    strands = [
        _Strand(pool[link.source], link.cut, recipe.cut, link.origins, link.formula.apply) for link in recipe.links
    ]
    if recipe.formula == UNCHANGED and (plain := _plain_weight(strands, tensor.shape)):
        return plain
    is_inexact = is_own and tensor.type == "F32" and not all(link.formula.is_exact for link in recipe.links)
    described = _described(strands[0].tensor, tensor.shape)
    return _RebuiltWeight(described, strands=strands, last_bits=tensor if is_inexact else None)


def in_source_layout(uses: Sequence[Use], source: StoredTensor) -> Weight:
    """Returns the file's values as the source holds them. Lines that the file leaves out are the source's own."""
    strands = [_Strand(x.tensor, x.recipe.cut, x.link.cut, x.link.targets, x.link.formula.undo) for x in uses]
    if uses[0].link.formula == UNCHANGED and (plain := _plain_weight(strands, source.shape)):
        return plain
    background = None if is_wholly_used(uses) else source
    return _RebuiltWeight(_described(uses[0].tensor, source.shape), strands=strands, background=background)


def is_wholly_used(uses: Sequence[Use]) -> bool:
    return math.isclose(min(1.0, sum(each.recipe.share_taken(each.link) for each in uses)), 1.0)


def part_of(whole: Weight, first_row: int, shape: tuple[int, ...]) -> Weight:
    """Takes consecutive rows as a weight of their own, such as one expert of a stack."""
    if shape == whole.shape:
        return whole
    if type(whole) is Weight and type(whole.stored) is StoredTensor and whole.order is None:
        part = whole.stored.part(first_row, math.prod(shape) // whole.shape[-1])
        return Weight(replace(part, shape=shape))
    return _RowRange(_described(whole.stored, shape), whole=whole, first_row=first_row)


def reshaped(tensor: StoredTensor, shape: tuple[int, ...]) -> Weight:
    """Returns a tensor's values, in the order in which they are stored, in another shape of the same size."""
    if tensor.shape[-1] == shape[-1]:
        return Weight(tensor if tensor.shape == shape else replace(tensor, shape=shape))
    cut = Cut(1, tensor.row_count, tensor.shape[-1])
    return _RebuiltWeight(_described(tensor, shape), strands=[_Strand(tensor, cut, cut, None, UNCHANGED.apply)])


@dataclass(frozen=True)
class _Strand:
    """Fills some lines of one side's tensor from a tensor of the other side."""

    tensor: StoredTensor
    cut: Cut
    own_cut: Cut
    mapping: Array | None
    convert: Callable[[Array], Array]

    def fill(self, values: Array, rows: Array) -> None:
        if not self.own_cut.by_columns:
            lines = follow(self.mapping, rows, self.cut.count)
            values[lines != NO_LINE] = self.convert(self.cut.read(self.tensor, lines[lines != NO_LINE]))
            return
        planes, along = np.divmod(rows, self.own_cut.rows)
        for plane in np.unique(planes):
            own = plane * self.own_cut.columns + np.arange(self.own_cut.columns)
            lines, chosen = follow(self.mapping, own, self.cut.count), planes == plane
            read = self.convert(self.cut.read(self.tensor, lines[lines != NO_LINE], along[chosen]))
            values[chosen if (lines != NO_LINE).all() else np.ix_(chosen, lines != NO_LINE)] = read.T


@dataclass(frozen=True, eq=False, kw_only=True)
class _RebuiltWeight(Weight):
    """Its `stored` only tells the shape and the type."""

    strands: Sequence[_Strand]
    background: StoredTensor | None = None
    last_bits: StoredTensor | None = None
    """A product's or an exponential's last bits depend on the program, so they are taken from this tensor."""

    def rows(self, rows: Rows = ALL_ROWS) -> Array:
        is_by_row = all(each.own_cut.columns == self.shape[-1] for each in self.strands)
        numbers = _numbers(rows if is_by_row else ALL_ROWS, self.stored.row_count)
        values = np.zeros((len(numbers), self.shape[-1]), np.float32)
        if self.background:
            values[:] = self.background.rows(numbers)
        for strand in self.strands:
            shown = values.reshape(-1, strand.own_cut.columns)
            strand.fill(shown, numbers if is_by_row else np.arange(len(shown)))
        values = values if is_by_row else values[rows]
        if self.last_bits is None:
            return values
        found = self.last_bits.rows(rows)
        with np.errstate(invalid="ignore"):
            is_near = np.abs(found - values) <= threshold("weights.undoing_epsilons") * np.abs(np.spacing(values))
        return np.where(is_near, found, values)


@dataclass(frozen=True, eq=False, kw_only=True)
class _RowRange(Weight):
    whole: Weight
    first_row: int

    def rows(self, rows: Rows = ALL_ROWS) -> Array:
        if self.shape[-1] == self.whole.shape[-1]:
            return self.whole.rows(self.first_row + _numbers(rows, self.stored.row_count))
        count = math.prod(self.shape) // self.whole.shape[-1]
        return self.whole.rows(slice(self.first_row, self.first_row + count)).reshape(-1, self.shape[-1])[rows]


def _numbers(rows: Rows, count: int) -> Array:
    return np.arange(*rows.indices(count)) if isinstance(rows, slice) else np.asarray(rows)


def _described(tensor: StoredTensor, shape: tuple[int, ...]) -> StoredTensor:
    nbytes = tensor.nbytes * math.prod(shape) // math.prod(tensor.shape)
    return StoredTensor(tensor.name, tensor.type, shape, tensor.path, tensor.offset, nbytes, tensor.converted_from)


def _plain_weight(strands: Sequence[_Strand], shape: tuple[int, ...]) -> Weight | None:
    """Returns an ordinary weight, which has faster ways to be read, if whole rows are at most put in another order."""
    strand, *others = strands
    if others or strand.cut.by_columns != strand.own_cut.by_columns or strand.cut.count != strand.own_cut.count:
        return None
    if strand.mapping is None:
        return reshaped(strand.tensor, shape)
    if strand.cut.by_columns or strand.tensor.shape != shape or (strand.mapping == NO_LINE).any():
        return None
    return Weight(strand.tensor, strand.mapping) if strand.cut.columns == shape[-1] else None
