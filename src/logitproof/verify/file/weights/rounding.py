"""Holds a stored weight to the rounding that its type can honestly cause."""

import math
from dataclasses import dataclass

import numpy as np

from logitproof.formats.stored import Array
from logitproof.formats.tensor_types import block_size
from logitproof.formats.thresholds import threshold
from logitproof.graph.weights import ExponentiatedWeight, Weight
from logitproof.results.comparison import Comparison, share
from logitproof.results.difference import Meter, ratio
from logitproof.verify.file.weights.order import count_reversals
from logitproof.verify.tolerances import weight_profile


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


@dataclass(frozen=True)
class WeightPair:
    name: str
    source: Weight
    stored: Weight
    importance: bool = False
    """Whether the quantizer had an importance matrix."""


def compare_weight(pair: WeightPair, gain: float = 1, offset: float = 0) -> WeightMatch:
    """Compares a stored weight with its source. `gain` and `offset` change the source first, to try an explanation."""
    source, stored = pair.source, pair.stored
    type_name = stored.stored.type
    profile_name, profile = weight_profile(type_name, pair.importance)
    meter = Meter(stored.shape)
    worst_by_row, mean_by_row, variances, blocks_over, leeways, reversals = [], [], [], [], [], 0
    for wanted, found in zip(source.chunks(), stored.chunks(), strict=True):
        if (gain, offset) != (1, 0):
            wanted = wanted * np.float32(gain) + np.float32(offset)
        if isinstance(source, ExponentiatedWeight):
            # A converter takes the exponential in float32, and the last bit depends on its library.
            wanted = np.where(np.abs(found - wanted) <= np.abs(np.spacing(wanted)), found, wanted)
        meter.add(wanted, found)
        same = np.array_equal(wanted, found)
        leeway = np.zeros(len(wanted), np.float32) if same else _float32_leeway(source, wanted)
        allowed = profile.underflow + leeway[:, None]
        blocks = np.zeros((len(found), 1)) if same else block_errors(wanted, found, type_name, allowed)
        reversals += 0 if same else count_reversals(wanted, found, type_name, math.prod(stored.shape), leeway)
        leeways.append(leeway)
        worst_by_row.append(blocks.max(axis=1))
        blocks_over.append((blocks > profile.block_limit).mean(axis=1))
        mean_by_row.append(blocks.mean(axis=1))
        variances.append(0.0 if same else gain_variance(wanted, found, meter.gain))
    slack = (profile.underflow + np.concatenate(leeways).astype(np.float64)) * math.sqrt(stored.shape[-1])
    row_errors = ratio(np.maximum(meter.row_errors - slack, 0), meter.row_norms)
    worst = np.concatenate(worst_by_row)
    over = np.flatnonzero((worst > profile.block_limit) | (row_errors > profile.row_limit))
    measures = {
        "block": (float(worst.max()), profile.block_limit),
        "row": (float(row_errors.max()), profile.row_limit),
        "typical": (float(np.median(np.concatenate(mean_by_row))), profile.typical_limit),
        "gain": (gain_error(meter, sum(variances), slack), profile.gain_limit),
    }
    nearest = max(measures, key=lambda key: share(*measures[key]))
    error, limit = measures[nearest]
    comparison = Comparison(
        kind="weight",
        tap=pair.name,
        prompt=None,
        profile=f"weights.{profile_name}.{nearest}",
        error=error,
        limit=limit,
        within_limit=error <= limit,
        position=int(over[0]) if over.size else None,
        relative_error=meter.relative_error,
        difference=meter.difference(source.stored.type, type_name),
    )
    worst_row, share_over = float(row_errors.max()), float(np.concatenate(blocks_over).mean())
    conclusive = profile.smallest_fault is not None or worst_row < threshold("weights.nearly_exact")
    return WeightMatch(comparison, over, share_over, meter.gain, worst_row, conclusive, reversals)


def _float32_leeway(source: Weight, rows: Array) -> Array:
    """Returns how far each row of a float32 matrix may lie from another program's result of the same merge."""
    if source.stored.type_on_disk != "F32" or len(source.shape) == 1:
        return np.zeros(len(rows), np.float32)
    share_of_largest = threshold("weights.merge_epsilons") * np.finfo(np.float32).eps
    return np.asarray(share_of_largest * np.nan_to_num(np.abs(rows).max(axis=1), posinf=0))


def block_errors(expected: Array, actual: Array, type_name: str, underflow: Array | float) -> Array:
    """Returns each block's RMS error over its largest weight, as `[rows, blocks]`.

    One damaged block would drown in the honest error of a long row, and a block's step follows its largest weight.
    """
    shape = (len(expected), -1, block_size(type_name))
    with np.errstate(all="ignore"):
        error = np.subtract(actual, expected, dtype=np.float64).reshape(shape)
        rms = np.sqrt(np.einsum("rbi,rbi->rb", error, error) / shape[2])
    return ratio(np.maximum(rms - underflow, 0), np.abs(expected).reshape(shape).max(axis=2))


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
