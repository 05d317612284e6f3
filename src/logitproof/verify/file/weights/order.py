"""Tells whether a quantized weight was made from its source, however small the difference between two sources is.

Rounding never reverses the order of two weights that share a scale, even if it is done twice, as through float16.
A small update of the source, such as a merged LoRA, reverses some.
"""

import math
from collections.abc import Mapping

import numpy as np

from logitproof.formats.stored import Array, Levels
from logitproof.formats.tensor_types import is_quantized
from logitproof.formats.thresholds import threshold
from logitproof.results.findings import Differences

# In every quantized type, at least this many neighbours in a row share a scale.
_GROUP = 16
_GROUPS_IN_CACHE = 2**13
# These types choose several weights at once from a codebook. The first two still store the sign of each.
_ONLY_SIGNS = ("IQ3_S", "IQ2_S")
_UNORDERED = ("IQ3_XXS", "IQ2_XS", "IQ2_XXS", "IQ1_S", "IQ1_M")


class ReversedOrder(str):
    """The note that reports reversed pairs. `--allow optimized_rounding` knows it by this type."""


def keeps_order(type_name: str) -> bool:
    return is_quantized(type_name) and type_name not in _UNORDERED


def count_reversals(expected: Array, actual: Array, type_name: str, matrix_size: int, slack: Array) -> int:
    """Counts the pairs, in some rows of a matrix, whose order is the reverse of the source's.

    Two weights that are within their row's `slack` have no order. A large matrix is sampled at even distances.
    """
    if not keeps_order(type_name):
        return 0
    margins = np.repeat(slack, expected.shape[1] // _GROUP)
    return _sampled_reversals(expected, np.sign(actual) if type_name in _ONLY_SIGNS else actual, matrix_size, margins)


def count_packed_reversals(expected: Array, actual: Array, levels: Levels, matrix_size: int, slack: Array) -> int:
    """Counts them in a checkpoint's packed matrix, in which only some runs of neighbours may share their levels."""
    if expected.shape[1] % _GROUP:
        return 0
    ends = [each.reshape(-1, _GROUP) for each in (levels.lowest, levels.highest)]
    is_shared = np.all([(each == each[:, :1]).all(axis=1) for each in ends], axis=0)
    margins = np.where(is_shared, np.repeat(slack, expected.shape[1] // _GROUP), np.inf)
    return _sampled_reversals(expected, actual, matrix_size, margins)


def _sampled_reversals(expected: Array, actual: Array, matrix_size: int, margins: Array) -> int:
    # An odd step does not keep returning to the same columns of a matrix whose width is a power of two.
    step = math.ceil(matrix_size / threshold("weights.order_test_weights")) | 1
    source, stored, margins = expected.reshape(-1, _GROUP)[::step], actual.reshape(-1, _GROUP)[::step], margins[::step]
    parts = (slice(first, first + _GROUPS_IN_CACHE) for first in range(0, len(source), _GROUPS_IN_CACHE))
    return sum(_reversed_pairs(source[part].T.copy(), stored[part].T.copy(), margins[part]) for part in parts)


def _reversed_pairs(source: Array, stored: Array, margins: Array) -> int:
    """Counts the reversed pairs, given a column for each group of weights."""
    reversed_pairs = _falling_pairs(source, stored, margins)
    if not (odd := np.flatnonzero(reversed_pairs)).size:
        return 0
    # With a very uneven importance matrix, Q4_1 and Q5_1 can get a negative scale, which mirrors a whole group.
    if_mirrored = _falling_pairs(source[:, odd], -stored[:, odd], margins[odd])
    return int(np.minimum(reversed_pairs[odd], if_mirrored).sum())


def _falling_pairs(source: Array, stored: Array, margins: Array) -> Array:
    """Counts in each column the pairs in which the source rises and the stored value falls."""
    counts = np.zeros(source.shape, np.uint8)
    for wanted, found in zip(source, stored, strict=True):
        counts += ((source > wanted + margins) & (stored < found)).view(np.uint8)
    return np.asarray(counts.sum(axis=0, dtype=np.uint8))


def judge_order(reversals: Mapping[str, int], types: set[str]) -> Differences:
    """Reports reversed pairs, given their count in each weight that is within its rounding, and the types of those."""
    differences = Differences()
    if names := [name for name, count in reversals.items() if count]:
        note = (
            f"Whether the file was made from this source. In {len(names)} of its matrices, first in {names[0]}, "
            f"{sum(reversals.values()):,} pairs of weights are in the reverse of the source's order, which llama.cpp's "
            "rounding never causes. The file may come from slightly different weights, such as the base of a "
            "fine-tune: then give those as the source. If its quantizer optimized the rounding, as GPTQ and AutoRound "
            "do, add --allow optimized_rounding."
        )
        differences.inconclusive(ReversedOrder(note))
    if unordered := sorted(types.intersection(_UNORDERED)):
        note = (
            f"Whether the {' and '.join(unordered)} tensors come from this source or from a fine-tune of it: "
            "these types do not keep the order of the weights."
        )
        differences.skip(note, needed=not any(map(keeps_order, types)))
    return differences


def has_reversals(report: Differences) -> bool:
    """Says whether weights that are within their rounding still show that they come from other values."""
    return any(isinstance(note, ReversedOrder) for note in report.needed)
