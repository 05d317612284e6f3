"""Holds a stored weight to the rounding that its type can honestly cause."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from logitproof.formats.merged_tensors import is_merged
from logitproof.formats.stored import Array, slices
from logitproof.formats.tensor_types import block_size
from logitproof.formats.thresholds import threshold
from logitproof.graph.weights import ExponentiatedWeight, Weight
from logitproof.results.comparison import Comparison, share
from logitproof.results.difference import Meter, largest_of_blocks, ratio
from logitproof.verify.file.weights.folds import SAMPLED_ROWS, fold_leeway
from logitproof.verify.file.weights.levels import LevelMeter, Strays
from logitproof.verify.file.weights.merge_rounding import merge_leeway
from logitproof.verify.file.weights.order import count_packed_reversals, count_reversals
from logitproof.verify.tolerances import weight_profile

LEAST_BRIEF_WEIGHTS = 2**20
# The passes over so many weights stay in the processor's cache.
_CHUNK_ELEMENTS = 2**17
_READ_ELEMENTS = 2**20


@dataclass(frozen=True)
class WeightMatch:
    comparison: Comparison
    rows_over: Array
    """The numbers of the rows that differ by more than their type's rounding."""
    share_of_blocks_over: float
    gain: float
    worst_row: float
    """The largest error of a row, over that row's length."""
    conclusive: bool
    """False where the type's honest error is so large that a damaged row could hide in it."""
    reversals: int
    """How many pairs of neighbours a quantized weight has in the reverse of the source's order. Rounding makes none."""
    strays: Strays | None = None
    """In a checkpoint's packed matrix, these weights are not on the level nearest to the source's."""


@dataclass(frozen=True)
class WeightPair:
    name: str
    source: Weight
    stored: Weight
    importance: bool = False
    """Whether the quantizer had an importance matrix, or for a packed checkpoint, whether it optimized its rounding."""


def compare_weight(pair: WeightPair, gain: float = 1, offset: float = 0) -> WeightMatch:
    """Compares a stored weight with its source. `gain` and `offset` change the source first, to try an explanation.

    A large weight is measured briefly, and in full only if it then differs.
    """

    def wanted(rows: slice) -> Array:
        values = pair.source.rows(rows)
        changed = values if (gain, offset) == (1, 0) else values * np.float32(gain) + np.float32(offset)
        if not is_merged(pair.source.stored):
            return changed
        # Of all the values that an honest merge could have, the one nearest to the file's is wanted.
        leeway = np.float32(abs(gain)) * merge_leeway(pair.source, rows, values)
        return np.asarray(np.clip(np.nan_to_num(pair.stored.rows(rows)), changed - leeway, changed + leeway))

    def compared(*, brief: bool) -> WeightMatch:
        if pair.stored.stored.is_packed:
            return _compare_packed(pair, wanted, brief=brief)
        meter = WeightMeter(pair, brief=brief)
        for rows in pair.stored.slabs(_READ_ELEMENTS):
            meter.add(wanted(rows), pair.stored.rows(rows))
        return meter.match()

    if pair.stored.size >= LEAST_BRIEF_WEIGHTS and (match := compared(brief=True)).comparison.within_limit:
        return match
    return compared(brief=False)


def sampled_levels(pair: WeightPair, gain: float = 1) -> LevelMeter:
    """Measures only the first rows of a packed matrix."""
    meter, rows = LevelMeter(pair.stored.shape[-1], fold_leeway(pair.source), optimized=pair.importance), SAMPLED_ROWS
    meter.add(pair.source.rows(rows) * np.float32(gain), pair.stored.rows(rows), pair.stored.levels(rows))
    return meter


def _compare_packed(pair: WeightPair, source_rows: Callable[[slice], Array], *, brief: bool) -> WeightMatch:
    stored, leeway, reversals = pair.stored, fold_leeway(pair.source), 0
    meter, by_level = Meter(stored.shape, brief=brief), LevelMeter(stored.shape[-1], leeway, optimized=pair.importance)
    for rows in stored.slabs(_CHUNK_ELEMENTS):
        wanted, found, levels = source_rows(rows), stored.rows(rows), stored.levels(rows)
        meter.add(wanted, found)
        by_level.add(wanted, found, levels)
        if not pair.importance:
            slack = _float32_leeway(pair.source, wanted) + (leeway and 2 * leeway * np.abs(wanted).max(axis=1))
            reversals += count_packed_reversals(wanted, found, levels, stored.size, slack)
    (measures, over), strays = by_level.measures(), by_level.strays
    comparison = _comparison(pair, meter, "packed", measures, over)
    worst_row = float(ratio(meter.row_errors, meter.row_norms).max())
    # Optimized rounding has strays throughout, so they do not tell how far a damage reaches.
    share_over = 0.0 if pair.importance else float(np.mean(strays.by_column > 0))
    return WeightMatch(
        comparison, over, share_over, meter.gain, worst_row, conclusive=True, reversals=reversals, strays=strays
    )


def _comparison(
    pair: WeightPair, meter: Meter, profile: str, measures: Mapping[str, tuple[float, float]], rows_over: Array
) -> Comparison:
    """Records the measure that is nearest to its limit, or furthest over it."""
    nearest = max(measures, key=lambda key: share(*measures[key]))
    error, limit = measures[nearest]
    return Comparison(
        kind="weight",
        tap=pair.name,
        prompt=None,
        profile=f"{profile}.{nearest}",
        error=error,
        limit=limit,
        within_limit=error <= limit,
        position=int(rows_over[0]) if rows_over.size else None,
        relative_error=meter.relative_error,
        difference=meter.difference(pair.source.stored.type, pair.stored.stored.rounded_as),
    )


class WeightMeter:
    """Takes the rows of a weight and of its source in order, and holds them to the limits of the weight's type.

    A `brief` meter makes no allowance for a gain by chance, which is tiny in a large weight. Only its pass is final.
    """

    def __init__(self, pair: WeightPair, *, brief: bool) -> None:
        self._pair, self._type, self._brief = pair, pair.stored.stored.rounded_as, brief
        self._profile_name, self._profile = weight_profile(self._type, pair.importance)
        self._meter = Meter(pair.stored.shape, brief=brief)
        self._by_row: list[Array] = []
        """Each row's worst block, its share of blocks over the limit, its mean block and its leeway."""
        self._variance, self._reversals = 0.0, 0

    def add(self, wanted: Array, found: Array) -> None:
        if isinstance(self._pair.source, ExponentiatedWeight):
            # A converter takes the exponential in float32, and the last bit depends on its library.
            wanted = np.where(np.abs(found - wanted) <= np.abs(np.spacing(wanted)), found, wanted)
        if share_folded := fold_leeway(self._pair.source):
            # A gain that is stored less 1 is rounded as that difference.
            sizes = np.abs(wanted) + np.abs(wanted - self._pair.stored.offset) * bool(self._pair.stored.offset)
            wanted = np.where(np.abs(found - wanted) <= share_folded * sizes, found, wanted)
        if np.array_equal(wanted[:1], found[:1]) and np.array_equal(wanted, found):
            self._meter.add(wanted, found)
            self._by_row.append(np.zeros((4, len(wanted))))
            return
        leeway = _float32_leeway(self._pair.source, wanted)
        self._reversals += count_reversals(wanted, found, self._type, self._pair.stored.size, leeway)
        for rows in slices(len(wanted), max(1, _CHUNK_ELEMENTS // wanted.shape[1])):
            self._meter.add(wanted[rows], found[rows])
            allowed = self._profile.underflow + leeway[rows, None]
            blocks = block_errors(wanted[rows], found[rows], self._type, allowed, brief=self._brief)
            worst, means, limit = (
                blocks.max(axis=1),
                np.einsum("ij->i", blocks) / blocks.shape[1],
                self._profile.block_limit,
            )
            over = (blocks > limit).mean(axis=1) if worst.max() > limit else np.zeros(len(blocks))
            self._by_row.append(np.array([worst, over, means, leeway[rows]]))
        if not self._brief:
            self._variance += gain_variance(wanted, found, self._meter.gain)

    def extend(self, later: "WeightMeter") -> None:
        """Takes over what another brief meter has measured of the rows that come next."""
        self._meter.extend(later._meter)
        self._by_row += later._by_row
        self._reversals += later._reversals

    def match(self) -> WeightMatch:
        pair, meter, profile = self._pair, self._meter, self._profile
        worst, blocks_over, means, leeways = np.concatenate(self._by_row, axis=1)
        slack = (profile.underflow + leeways) * math.sqrt(pair.stored.shape[-1])
        row_errors = ratio(np.maximum(meter.row_errors - slack, 0), meter.row_norms)
        over = np.flatnonzero((worst > profile.block_limit) | (row_errors > profile.row_limit))
        measures = {
            "block": (float(worst.max()), profile.block_limit),
            "row": (float(row_errors.max()), profile.row_limit),
            "typical": (float(np.median(means)), profile.typical_limit),
            "gain": (gain_error(meter, self._variance, slack), profile.gain_limit),
        }
        comparison = _comparison(pair, meter, f"weights.{self._profile_name}", measures, over)
        worst_row = float(row_errors.max())
        conclusive = profile.smallest_fault is not None or worst_row < threshold("weights.nearly_exact")
        share_over = float(blocks_over.mean())
        return WeightMatch(comparison, over, share_over, meter.gain, worst_row, conclusive, self._reversals)


def _float32_leeway(source: Weight, rows: Array) -> Array:
    """Returns how far each row of a float32 matrix may lie from another program's result of the same merge."""
    if source.stored.type_on_disk != "F32" or len(source.shape) == 1:
        return np.zeros(len(rows), np.float32)
    share_of_largest = threshold("weights.merge_epsilons") * np.finfo(np.float32).eps
    return np.asarray(share_of_largest * np.nan_to_num(np.abs(rows).max(axis=1), posinf=0))


@np.errstate(all="ignore")
def block_errors(
    expected: Array, actual: Array, type_name: str, underflow: Array | float, *, brief: bool = False
) -> Array:
    """Returns each block's RMS error over its largest weight, as `[rows, blocks]`. A `brief` result is in float32.

    One damaged block would drown in the honest error of a long row, and a block's step follows its largest weight.
    """
    size, largest = block_size(type_name), np.abs(expected, dtype=np.float32)
    error = np.subtract(actual, expected, dtype=np.float32 if brief else np.float64)
    if size == 1:
        rms = np.abs(error, out=error)
    else:
        blocks = error.reshape(len(error), -1, size)
        rms = np.sqrt(np.vecdot(blocks, blocks) / size)
        largest = largest_of_blocks(largest, size)
    excess = np.maximum(np.subtract(rms, underflow, out=rms), 0, out=rms)
    quotient = excess / largest
    return np.asarray(quotient if np.isfinite(quotient.max()) else ratio(excess, largest))


def gain_variance(expected: Array, actual: Array, gain: float) -> float:
    """Returns this chunk's part of the variance of the sum behind a fitted gain."""
    with np.errstate(all="ignore"):
        terms = np.multiply(actual - np.float32(gain) * expected, expected, dtype=np.float64)
        return float(np.einsum("ij,ij->", terms, terms))


def gain_error(meter: Meter, variance: float, slack: Array | float) -> float:
    """Returns how far the whole tensor is scaled beyond chance. Rounding averages out, so a small factor shows."""
    norms = meter.row_norms
    energy = float(np.sum(norms**2))
    if not energy or not math.isfinite(variance):
        return 0.0
    chance = (threshold("weights.gain_sigmas") * math.sqrt(variance) + float(np.sum(slack * norms))) / energy
    return max(abs(meter.gain - 1) - chance, 0.0)
