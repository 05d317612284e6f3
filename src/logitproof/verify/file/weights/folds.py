"""Finds the channel scales that AWQ and SmoothQuant move between neighbouring weights, and moves them in the source.

Dividing a channel where it is made, and multiplying it wherever it is used, changes nothing that the model computes.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from logitproof.formats.stored import ALL_ROWS, Array, Rows
from logitproof.graph.graph import Graph
from logitproof.graph.operators import Activate, Cache, ExpertProduct, ExpertSum, Gate, Linear, Norm, WeightedSum
from logitproof.graph.step import Step
from logitproof.graph.weights import Weight
from logitproof.verify.file.weights.levels import allowed_slack
from logitproof.verify.tolerances import packed_profile

SAMPLED_ROWS = slice(0, 64)
_Sides = tuple[Weight, Weight]
"""These are the source's weight and the file's."""


@dataclass(frozen=True, eq=False, kw_only=True)
class FoldedWeight(Weight):
    plain: Weight
    divisors: Array | None = None
    """It has one for each row, or for each element of a vector."""
    factors: Array | None = None
    """It has one for each column."""

    def rows(self, rows: Rows = ALL_ROWS) -> Array:
        values = self.plain.rows(rows)
        if self.divisors is not None:
            values = values / (self.divisors if len(self.shape) == 1 else self.divisors[rows, None])
        return values if self.factors is None else values * self.factors


def fold_leeway(source: Weight) -> float:
    """Returns the share by which a packer's result may differ from ours, since it rounds each fold and its norm."""
    if not isinstance(source, FoldedWeight):
        return 0.0
    return 2 * packed_profile().arithmetic + fold_leeway(source.plain)


@dataclass(frozen=True)
class Fold:
    """Names the weights between which a channel's scale can move."""

    maker: str
    """This is a norm's gain, or a matrix with a row for each channel."""
    bias: str
    users: tuple[str, ...]
    channels: Array | None = None
    """This gives the channel that each of a user's columns reads, where heads share them."""


def folds_of(graph: Graph) -> Iterator[Fold]:
    """Yields each norm that only matrices read, and each matrix whose result passes linearly into another."""
    readers = defaultdict(list)
    for step in graph.steps:
        for tap in step.inputs:
            readers[tap].append(step)
    for step in graph.steps:
        following = readers[step.tap]
        if isinstance(step.op, Norm) and step.weights and step.tap not in graph.outputs:
            if following and all(isinstance(x.op, Linear | ExpertProduct) for x in following):
                yield Fold(step.tap, f"{step.tap}.bias", tuple(name for x in following for name in x.unbiased_weights))
        elif isinstance(step.op, Linear | ExpertProduct) and (path := _linear_path(step, readers, graph)):
            last, channels = path
            for maker, user in zip(step.unbiased_weights, last.unbiased_weights, strict=True):
                yield Fold(maker, f"{maker}.bias", (user,), channels)


def _linear_path(step: Step, readers: Mapping[str, list[Step]], graph: Graph) -> tuple[Step, Array] | None:
    """Returns the product that alone receives the step's result, and the channel that each of its columns reads."""
    tap, channels = step.tap, np.arange(graph.weight_shapes[step.weights[0]][0])
    while len(readers[tap]) == 1:
        reader = readers[tap][0]
        if isinstance(reader.op, ExpertSum if isinstance(step.op, ExpertProduct) else Linear):
            return (reader, channels) if reader.inputs[0] == tap else None
        if isinstance(reader.op, WeightedSum) and reader.inputs[1:] == (tap,):
            channels = channels.reshape(-1, reader.op.head_size)[list(reader.op.head_map)].ravel()
        elif type(reader.op) is not Cache and not (type(reader.op) in (Activate, Gate) and reader.inputs[1:] == (tap,)):
            return None
        tap = reader.tap
    return None


@np.errstate(all="ignore")
def folded(folds: Iterable[Fold], source: Mapping[str, Weight], file: Mapping[str, Weight]) -> dict[str, Weight]:
    """Returns the source's weights that change if it is given those folds that the file shows."""
    weights = dict(source)
    # The matrices' own folds are measured after those of the norms before them are in place.
    for fold in sorted(folds, key=lambda each: len(source[each.maker].shape)):
        if not all(name in file and file[name].shape == source[name].shape for name in (fold.maker, *fold.users)):
            continue
        maker, users = (weights[fold.maker], file[fold.maker]), [(weights[x], file[x]) for x in fold.users]
        channels = np.arange(maker[0].shape[0]) if fold.channels is None else fold.channels
        if any(wanted.shape[-1] != len(channels) for wanted, _ in users):
            continue
        # A vector is not quantized, so it tells the scales most exactly.
        if len(maker[0].shape) == 1:
            scales = vector_scales(maker, users)
        elif fold.bias in source and fold.bias in file and source[fold.bias].rows().all():
            scales = vector_scales((source[fold.bias], file[fold.bias]), users, channels)
        else:
            scales = _matrix_scales(maker, users[0], channels)
        if scales is not None:
            for name in weights.keys() & {fold.maker, fold.bias}:
                weights[name] = replace(_foldable(weights[name]), divisors=scales)
            for name in fold.users:
                weights[name] = replace(_foldable(weights[name]), factors=scales[channels])
    return {name: weight for name, weight in weights.items() if weight is not source[name]}


def _foldable(weight: Weight) -> FoldedWeight:
    return FoldedWeight(weight.stored, plain=weight)


@np.errstate(all="ignore")
def vector_scales(vector: _Sides, users: Sequence[_Sides], channels: Rows = ALL_ROWS) -> Array | None:
    """Returns by how much the file's vector is smaller, if some matrix has its columns larger by as much."""
    scales = _usable(vector[0].rows()[0] / vector[1].rows()[0])
    if np.abs(scales - 1).max() <= packed_profile().arithmetic:
        return None
    for source, stored in users:
        sides = [each.rows(SAMPLED_ROWS) for each in (source, stored)]
        # The columns' lengths show a fold even in a matrix whose rows were packed in the wrong order.
        for wanted, found in (sides, [np.linalg.norm(each, axis=0) for each in sides]):
            if np.linalg.norm(found - wanted * scales[channels]) < np.linalg.norm(found - wanted):
                return scales
    return None


def _matrix_scales(maker: _Sides, user: _Sides, channels: Array) -> Array | None:
    """Fits each channel's scale, to the middle of the range in which plain rounding explains both matrices."""
    if all(_allows_one(*pair) for pair in (maker, user)):
        return None
    by_row = np.concatenate([_fit(*maker, rows, axis=1) for rows in maker[0].read_slabs()], axis=1)
    slabs = np.array([_fit(*user, rows, axis=0) for rows in user[0].read_slabs()])
    low, high = np.zeros(count := by_row.shape[1]), np.full(count, np.inf)
    np.maximum.at(low, channels, slabs[:, 0].max(axis=0))
    np.minimum.at(high, channels, slabs[:, 1].min(axis=0))
    ranges = [
        (1 / by_row[1], 1 / by_row[0]),
        (low, high),
        (np.maximum(low, 1 / by_row[1]), np.minimum(high, 1 / by_row[0])),
    ]
    along, energy = (np.bincount(channels, slabs[:, each].sum(axis=0), count) for each in (2, 3))
    shrunk, grown = np.log(_usable(by_row[3] / by_row[2])), np.log(_usable(along / energy))
    correlation = shrunk @ grown / np.linalg.norm(shrunk) / np.linalg.norm(grown)
    # Slight scales drown in the noise of the two fits. A fold has no common factor, which a wrong scale would be.
    is_slight = np.less_equal(*ranges[-1]).all() and abs(np.mean(shrunk - grown)) < np.std(shrunk - grown)
    if not (is_slight or correlation > packed_profile().fold_correlation):
        return None
    scales = np.exp((shrunk + grown) / 2)
    # The last range that is not empty decides, so that damage to one matrix leaves the other alone.
    for low, high in ranges:
        middle = np.where((low > 0) & np.isfinite(high), np.sqrt(low * high), np.clip(scales, low, high))
        scales = np.where(low <= high, middle, scales)
    return _usable(scales)


def _allows_one(source: Weight, stored: Weight) -> bool:
    low, high, *_ = _fit(source, stored, SAMPLED_ROWS, axis=0)
    return bool(low.max() <= 1 <= high.min())


def _fit(source: Weight, stored: Weight, rows: slice, axis: int) -> Array:
    """Returns the least and the largest factor with which each line rounds to the file's, and two sums for a fit."""
    wanted, found, leeway = source.rows(rows), stored.rows(rows), fold_leeway(_foldable(source))
    margin, least, most = leeway * np.abs(found) + packed_profile().underflow, found, found
    if stored.stored.is_packed:
        levels = stored.levels(rows)
        margin = (half_step := np.abs(levels.steps) / 2) + allowed_slack(levels, found, leeway)
        # An outermost level also stands for the weights that were clipped to it.
        least = np.where(found - levels.lowest < half_step / 8, -np.inf, found)
        most = np.where(levels.highest - found < half_step / 8, np.inf, found)
    ends = (least - margin) / wanted, (most + margin) / wanted
    low = np.max(np.minimum(*ends), axis, where=wanted != 0, initial=0)
    high = np.min(np.maximum(*ends), axis, where=wanted != 0, initial=np.inf)
    return np.array([low, high, (wanted * found).sum(axis), np.square(wanted).sum(axis)], np.float64)


def _usable(scales: Array) -> Array:
    """Leaves a channel as it is where no scale can be told, as in a row of zeros."""
    return np.where(np.isfinite(scales) & (scales > 0), scales, 1).astype(np.float32)
