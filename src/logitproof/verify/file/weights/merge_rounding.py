"""Allows for the rounding of another program's merge, which PEFT does in the type of the base's weights."""

import numpy as np

from logitproof.formats.merged_tensors import unmerged
from logitproof.formats.stored import Array
from logitproof.graph.weights import Weight

# Rounding moves a value by at most this share of it. In float32, the order of the sums counts too.
_HALF_STEPS = {"BF16": 2.0**-8, "F16": 2.0**-11, "F32": 2.0**-22}
_FLOAT16_UNDERFLOW = 2.0**-25


def base_rows(merged: Weight, rows: slice) -> Array:
    with unmerged():
        return merged.rows(rows)


@np.errstate(all="ignore")
def merge_leeway(source: Weight, rows: slice, merged: Array) -> Array:
    """Returns how far rounding the update, and then the sum, can have moved each of these merged values."""
    kind = source.stored.type_on_disk
    largest_update = np.abs(merged - base_rows(source, rows)).max(axis=1, keepdims=True)
    sizes = np.abs(merged - np.float32(source.offset)) + 2 * largest_update
    leeway = np.float32(_HALF_STEPS[kind]) * sizes + np.float32(0 if kind == "F32" else _FLOAT16_UNDERFLOW)
    return np.asarray(np.nan_to_num(leeway, posinf=0))
