"""Proposes recipes that need no search: copies, transposes, the order of a related tensor, and scales for parts."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from logitproof.formats.stored import Array, StoredTensor
from logitproof.formats.thresholds import threshold
from logitproof.verify.file.weights.learned.factors import Factors
from logitproof.verify.file.weights.learned.lines import Cut
from logitproof.verify.file.weights.learned.recipe import (
    NO_LINE,
    PLUS_ONE,
    UNCHANGED,
    Formula,
    Link,
    SourcePool,
    TensorRecipe,
    follow,
)
from logitproof.verify.file.weights.learned.sample import LineSample

_MOST_ELEMENTS_TO_RESHAPE = 2**24
_MOST_PARTS, _MOST_LINES_IN_PARTS = 8, 2**16


def whole_recipes(tensor: StoredTensor, pool: SourcePool) -> Iterator[TensorRecipe]:
    """Yields each way to make the tensor from all of one source tensor, with its lines in their order."""
    cut, size = Cut.plain(tensor.shape), math.prod(tensor.shape)
    for name, source in pool.items():
        if math.prod(source.shape) != size:
            continue
        own = Cut.plain(source.shape)
        if own.by_columns or cut.by_columns:
            yield TensorRecipe(Cut.elements(tensor.shape), (Link(name, source.shape, Cut.elements(source.shape)),))
            continue
        turned = own.columns == cut.rows
        if own.columns == cut.columns or (size <= _MOST_ELEMENTS_TO_RESHAPE and not turned):
            yield TensorRecipe(cut, (Link(name, source.shape, cut),))
        if turned:
            yield TensorRecipe(
                cut, (Link(name, source.shape, Cut(cut.planes, cut.columns, cut.rows, by_columns=True)),)
            )


def table_recipes(tensor: StoredTensor, pool: SourcePool) -> Iterator[TensorRecipe]:
    """Yields the ways to make a table with a row for each token. It may be cut or padded, but never reordered."""
    cut = Cut.plain(tensor.shape)
    for name, source in pool.items():
        own = Cut.plain(source.shape)
        for each in (own, own.turned) if own.rows != own.columns else (own,):
            if each.length == cut.length and cut.count < 2 * each.count < 4 * cut.count:
                yield TensorRecipe(cut, (Link(name, source.shape, each),))


def borrowed_recipes(tensor: StoredTensor, pool: SourcePool, learned: Iterable[TensorRecipe]) -> Iterator[TensorRecipe]:
    """Yields the orders of other tensors in the block. A bias repeats its values too often to reveal its own."""
    for recipe in learned:
        cut = _cut_into(tensor.shape, recipe.cut.count)
        if cut is None or recipe.is_whole:
            continue
        choices = [_bias_names(recipe)]
        if len({link.source for link in recipe.links}) == 1:
            choices += [[name] * len(recipe.links) for name in pool if name != choices[0][0]]
        yield from filter(None, (_in_same_order(recipe, cut, names, pool) for names in choices))


def bias_recipe(matrix: TensorRecipe, pool: SourcePool) -> TensorRecipe | None:
    """Returns the recipe that treats the source's biases as `matrix` treats the rows of their weights."""
    if matrix.cut.by_columns and matrix.cut.length > 1:
        return None
    recipe = _in_same_order(matrix, Cut.elements((matrix.cut.count,)), _bias_names(matrix), pool)
    is_plain = all(link.formula in (UNCHANGED, PLUS_ONE) for link in matrix.links)
    return recipe if is_plain else None


def scaled_in_parts(
    recipe: TensorRecipe, pool: SourcePool, tensor: StoredTensor, factors: Factors
) -> TensorRecipe | None:
    """Gives each run of lines the config's factor that it shows, as where a fused tensor has one for each part."""
    if recipe.cut.count > _MOST_LINES_IN_PARTS:
        return None
    lines = np.arange(recipe.cut.count)
    whole = LineSample.of(recipe, pool, tensor, lines, importance=True)
    with np.errstate(all="ignore"):
        bounds = [0, *_jumps(np.nan_to_num(np.log(whole.gains), nan=0, posinf=0, neginf=0), 0), len(lines)]
    if not 2 < len(bounds) <= _MOST_PARTS + 1:
        return None
    links = []
    for first, end in pairwise(bounds):
        part = replace(whole, wanted=whole.wanted[first:end], found=whole.found[first:end])
        scale = factors.declared(part.gain, part.gain_tolerance) if part.is_scaled and part.gain else 1.0
        if scale is None:
            return None
        for link in recipe.links:
            origins = np.where((first <= lines) & (lines < end), follow(link.origins, lines, link.cut.count), NO_LINE)
            if (origins != NO_LINE).any():
                links.append(replace(link, origins=origins, formula=Formula(scale=scale)))
    return TensorRecipe(recipe.cut, tuple(links))


def _bias_names(recipe: TensorRecipe) -> list[str]:
    return [link.source.removesuffix("weight") + "bias" for link in recipe.links]


def _in_same_order(recipe: TensorRecipe, cut: Cut, names: Sequence[str], pool: SourcePool) -> TensorRecipe | None:
    links = []
    for name, link in zip(names, recipe.links, strict=True):
        own = _cut_into(pool[name].shape, link.cut.count) if name in pool else None
        if own is None or own.length != cut.length:
            return None
        links.append(Link(name, pool[name].shape, own, link.origins))
    return TensorRecipe(cut, tuple(links))


def _cut_into(shape: tuple[int, ...], count: int) -> Cut | None:
    return next((cut for cut in (Cut.plain(shape), Cut.elements(shape)) if cut.count == count), None)


def _jumps(levels: Array, depth: int) -> list[int]:
    """Returns the places at which a noisy series moves to another level."""
    if len(levels) < 2 or depth > _MOST_PARTS:
        return []
    before = np.arange(1, len(levels))
    sums, after = np.cumsum(levels)[:-1], len(levels) - before
    gaps = np.abs(sums / before - (levels.sum() - sums) / after)
    strengths = gaps * np.sqrt(before * after / len(levels))
    best, noise = int(strengths.argmax()), float(np.median(np.abs(np.diff(levels))))
    if strengths[best] <= threshold("weights.gain_sigmas") * noise or np.ptp(levels) <= threshold(
        "learning.least_scale"
    ):
        return []
    left, right = _jumps(levels[: best + 1], depth + 1), _jumps(levels[best + 1 :], depth + 1)
    bounds = [*left, best + 1, *(best + 1 + each for each in right)]
    # A first split may fall inside a level, and the later ones then show that nothing jumps there.
    means = [float(np.median(part)) for part in np.split(levels, bounds)]
    return [
        at for at, jump in zip(bounds, np.diff(means), strict=True) if abs(jump) > threshold("learning.least_scale")
    ]
