"""Repeats ggml's rounding of activations to 8 bits, so that it no longer hides a small fault in a product."""

from collections.abc import Callable

import numpy as np

from logitproof.formats.stored import Array
from logitproof.formats.thresholds import threshold
from logitproof.graph.weights import Weight
from logitproof.results.difference import ratio
from logitproof.verify.judges.noise import FLOAT32_STEP


def rounding_shift(
    x: Array, weight: Weight, multiply: Callable[[Array], Array], column_energy: Array, block: int, scale_type: str
) -> tuple[Array, Array]:
    """Returns what the rounding adds to the product, and how far each row can move if its ties go the other way."""
    blocks = x.astype(np.float32, copy=False).reshape(len(x), -1, block)
    step = np.abs(blocks).max(axis=2, keepdims=True) / np.float32(127)
    with np.errstate(all="ignore"):
        steps = np.where(step > 0, blocks / step, 0)
        whole, kept_step = np.rint(steps), step.astype(scale_type)
        rounding = (whole * kept_step - blocks).reshape(x.shape)
        shift = multiply(rounding)
        near_tie = np.abs(steps - whole) > 0.5 - threshold("steps.int8_tie")
        slack = (near_tie * step).reshape(x.shape) @ np.sqrt(column_energy)
        if weight.stored.type in ("Q2_K", "Q4_K", "Q5_K"):
            # These kernels sum the levels and the blocks' minima apart, in float32. Where activations have one sign,
            # both sums are far larger than their difference, and each block rounds them.
            sums_length = threshold("steps.block_minimum_sigmas") * np.abs(x @ np.sqrt(column_energy))
            slack += FLOAT32_STEP * np.sqrt(blocks.shape[1]) * sums_length
        if weight.stored.type in ("Q4_1", "Q5_1"):
            # These kernels multiply a weight block's minimum by the activations' sum, which is kept in float16.
            minima, sums = _block_minima(weight, block), whole.sum(axis=2)
            kept_sums = (sums * step[..., 0]).astype(np.float16)
            shift += (kept_sums - sums * kept_step[..., 0]) @ minima.T
            slack += (near_tie.any(axis=2) * np.abs(np.spacing(kept_sums))) @ row_lengths(minima.T)
    return shift, slack


def unexplained_error(gap: Array, shift: Array, slack: Array, scale: Array) -> float:
    """Returns the worst row's distance from the rounded product, or from the exact one that BLAS would give."""
    with np.errstate(all="ignore"):
        error = np.minimum(row_lengths(gap), np.maximum(row_lengths(gap - shift) - slack, 0))
    return float(ratio(error, scale).max())


def row_lengths(rows: Array) -> Array:
    return np.asarray(np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64)))


def _block_minima(weight: Weight, block: int) -> Array:
    """Returns each block's minimum, which is the second of the two float16 numbers that start it."""
    rows, columns = weight.shape
    minima = weight.stored.raw().view("<f2").reshape(rows, columns // block, -1)[:, :, 1].astype(np.float32)
    return minima if weight.order is None else minima[weight.order]
