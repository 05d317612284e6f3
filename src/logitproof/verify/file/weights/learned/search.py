"""Finds the source's line for each line of a file's tensor, wherever the converter took it from."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from logitproof.formats.stored import Array, StoredTensor, slices
from logitproof.formats.tensor_types import is_quantized
from logitproof.formats.thresholds import threshold
from logitproof.verify.file.weights.learned.lines import Cut, spread
from logitproof.verify.file.weights.learned.recipe import (
    MINUS_EXP,
    NO_LINE,
    PLUS_ONE,
    UNCHANGED,
    Formula,
    Link,
    SourcePool,
    TensorRecipe,
)
from logitproof.verify.file.weights.learned.sample import line_tolerance

_SKETCH_ELEMENTS, _PROBES, _DISTANCES_AT_ONCE = 256, 48, 2**22
_MOST_LINES = 2**19
"""No tensor with more lines is searched."""
_MOST_DISTANCES, _MOST_ELEMENTS_BY_VALUE = 2**31, 2**12


def searched_recipes(tensor: StoredTensor, pool: SourcePool, attempt: int) -> Iterator[TensorRecipe]:
    """Yields recipes whose lines match. A stack is searched in one plane, which each attempt chooses anew."""
    plain = Cut.plain(tensor.shape)
    cuts, is_small = [plain, plain.turned], plain.count * plain.length <= _MOST_ELEMENTS_BY_VALUE
    if plain.planes > 1 and not is_experts(tensor.name):
        cuts.append(Cut(1, plain.count, plain.columns))
    for cut in (each for each in cuts if each.in_plane <= _MOST_LINES):
        links = [Link(name, each.shape, other) for name, each in pool.items() for other in _cuts(each.shape, cut)]
        formulas: list[Formula | None] = [None] if cut.is_wide else []
        if not cut.is_wide or (is_small and not is_quantized(tensor.type)):
            formulas += [UNCHANGED, PLUS_ONE, MINUS_EXP]
        for formula in formulas:
            if links and (recipe := _search(tensor, cut, links, pool, formula, attempt % cut.planes)):
                yield recipe


def is_experts(name: str) -> bool:
    return "exps." in name


def _cuts(shape: tuple[int, ...], wanted: Cut) -> Iterator[Cut]:
    """Yields the ways to cut a source tensor into as many planes as the file's, and into lines of the same length."""
    cut = Cut.plain(shape)
    if cut.planes == 1 and cut.rows % wanted.planes == 0:
        cut = replace(cut, planes=wanted.planes, rows=cut.rows // wanted.planes)
    whole = Cut(1, cut.planes * cut.rows, cut.columns)
    for each in (cut, cut.turned) if cut.planes == wanted.planes else (whole,):
        if (each.planes, each.length) == (wanted.planes, wanted.length) and each.in_plane <= _MOST_LINES:
            yield each


def _search(
    tensor: StoredTensor, cut: Cut, links: Sequence[Link], pool: SourcePool, formula: Formula | None, plane: int
) -> TensorRecipe | None:
    """Compares the lines' values after a formula, or with None only their directions, which no scale changes."""
    found = _sketch(tensor, cut, plane, formula and UNCHANGED)
    sketches = [_sketch(pool[link.source], link.cut, plane, formula) for link in links]
    tolerance = line_tolerance(tensor.type)
    if formula is None:
        tolerance = max(tolerance, threshold("learning.loose_error"))
    # A few lines tell which of the source's tensors take part.
    probes = spread(len(found), _PROBES)
    owners = np.repeat(np.arange(len(links)), [len(each) for each in sketches])
    probed = _options(found[probes], np.concatenate(sketches), tolerance)
    if not (taking_part := _owners(probed, owners)):
        return None
    if len(found) * len(owners) <= _DISTANCES_AT_ONCE:
        taking_part = _owners(_options(found, np.concatenate(sketches), tolerance), owners) or taking_part
    wanted = np.concatenate([sketches[number] for number in taking_part])
    origins = _evenly_spaced(found, wanted, probes, tolerance)
    if origins is None:
        if len(found) * len(wanted) > _MOST_DISTANCES:
            return None
        origins = _most_regular(_options(found, wanted, tolerance), len(wanted))
    taken, first = [], 0
    for link in (links[number] for number in taking_part):
        is_own = (first <= origins) & (origins < first + link.cut.in_plane)
        in_all_planes = origins - first + link.cut.in_plane * np.arange(cut.planes)[:, None]
        own = np.where(is_own, in_all_planes, NO_LINE).ravel()
        is_copy = len(own) == link.cut.count and (own == np.arange(len(own))).all()
        if is_own.any():
            taken.append(replace(link, origins=None if is_copy else own))
        first += link.cut.in_plane
    return TensorRecipe(cut, tuple(taken)) if taken else None


@np.errstate(all="ignore")
def _sketch(tensor: StoredTensor, cut: Cut, plane: int, formula: Formula | None) -> Array:
    """Reads some elements of each line in a plane."""
    lines = plane * cut.in_plane + np.arange(cut.in_plane)
    values = cut.read(tensor, lines, spread(cut.length, _SKETCH_ELEMENTS))
    values = formula.apply(values).astype(np.float64) if formula else values / np.linalg.norm(values, axis=1)[:, None]
    return np.nan_to_num(values, posinf=0, neginf=0)


def _options(found: Array, wanted: Array, tolerance: float) -> list[Array]:
    """Returns for each of the file's lines the source's that it may be: the nearest, and all that are about as near."""
    options, energies = [], np.einsum("ij,ij->i", wanted, wanted)
    rounding = 64 * np.finfo(found.dtype).eps
    for part in slices(len(found), max(1, _DISTANCES_AT_ONCE // len(wanted))):
        own = np.einsum("ij,ij->i", found[part], found[part])
        distances = energies - 2 * found[part] @ wanted.T
        nearest = np.maximum(distances.min(axis=1) + own, 0)
        limits = np.minimum(2 * nearest + rounding * own, tolerance**2 * own) - own
        options += [np.flatnonzero(each) for each in distances <= limits[:, None]]
    return options


def _owners(options: Sequence[Array], owners: Array) -> list[int]:
    """Returns the fewest tensors that hold the lines found, or none unless most lines were found."""
    left = [set(np.unique(owners[each]).tolist()) for each in options if len(each)]
    if 2 * len(left) <= len(options):
        return []
    chosen: list[int] = []
    while left:
        chosen.append(Counter(owner for each in left for owner in sorted(each)).most_common(1)[0][0])
        left = [each for each in left if chosen[-1] not in each]
    return chosen


def _evenly_spaced(found: Array, wanted: Array, probes: Array, tolerance: float) -> Array | None:
    """Tries a run of the source's lines, or every second one, which spares comparing all lines with all."""
    options = _options(found[probes], wanted, tolerance)
    for step in (1, 2):
        starts = Counter(start for line, each in zip(probes, options, strict=True) for start in each[:64] - step * line)
        start, votes = starts.most_common(1)[0] if starts else (0, 0)
        origins = start + step * np.arange(len(found))
        if (
            votes == len(probes)
            and (np.linalg.norm(found - wanted[origins], axis=1) <= tolerance * np.linalg.norm(found, axis=1)).all()
        ):
            return np.asarray(origins)
    return None


def _most_regular(options: Sequence[Array], source_lines: int) -> Array:
    """Chooses one of each line's options. A line with several, or with none, continues the pattern of the others.

    An order that comes from reshaping and swapping axes has equal steps between lines that are equally far apart.
    """
    count = len(options)
    origins = np.array([each[0] if len(each) == 1 else NO_LINE for each in options])
    claims = np.bincount(origins[origins != NO_LINE], minlength=source_lines)
    origins[claims[origins] > 1] = NO_LINE
    is_free = claims != 1
    periods = np.array([period for period in range(1, count // 2 + 1) if period <= 4 or count % period == 0], int)
    padded = np.pad(origins, count, constant_values=NO_LINE)
    for line in sorted(np.flatnonzero(origins == NO_LINE).tolist(), key=lambda line: not len(options[line])):
        far_before, before, after, far_after = (padded[count + line + each * periods] for each in (-2, -1, 1, 2))
        guesses = np.concatenate(
            [
                (2 * before - far_before)[(before != NO_LINE) & (far_before != NO_LINE)],
                (2 * after - far_after)[(after != NO_LINE) & (far_after != NO_LINE)],
                ((before + after) // 2)[(before != NO_LINE) & (after != NO_LINE) & ((before + after) % 2 == 0)],
            ]
        )
        allowed = options[line][is_free[options[line]]]
        allowed = allowed if len(allowed) else np.flatnonzero(is_free)
        votes = np.bincount(guesses[(guesses >= 0) & (guesses < source_lines)], minlength=source_lines)[allowed]
        if len(allowed):
            padded[count + line] = chosen = allowed[votes.argmax()]
            is_free[chosen] = False
    return padded[count : 2 * count]
