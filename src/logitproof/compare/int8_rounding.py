"""Repeats ggml's rounding of activations to 8 bits, so that it no longer hides a small fault in a product."""

import numpy as np

from logitproof.compare.difference import ratio
from logitproof.compare.tolerance import Emulation
from logitproof.formats.stored import Array

# Kernels divide in different orders, so one may round the other way this close to a tie.
_NEAR_TIE = 1e-4


def unexplained_error(
    x: Array, weight: Array, column_energy: Array, expected: Array, actual: Array, block: int, emulation: Emulation
) -> float:
    """The worst row's distance from the product of the rounded `x`, or of `x` itself if that is nearer."""
    blocks = x.astype(np.float32, copy=False).reshape(len(x), -1, block)
    step = np.abs(blocks).max(axis=2, keepdims=True) / np.float32(127)
    with np.errstate(all="ignore"):
        steps = np.where(step > 0, blocks / step, 0)
        rounded = np.rint(steps) * step.astype(emulation.scale_type)
        either_way = np.where(np.abs(np.abs(steps) % 1 - 0.5) < _NEAR_TIE, step, 0).reshape(x.shape)
        gap = actual - expected
        from_rounded = _lengths(gap - (rounded - blocks).reshape(x.shape) @ weight.T)
        error = np.minimum(_lengths(gap), np.maximum(from_rounded - either_way @ np.sqrt(column_energy), 0))
        scale = np.maximum(_lengths(expected), np.sqrt(np.square(x, dtype=np.float64) @ column_energy))
    return float(ratio(error, scale).max())


def _lengths(rows: Array) -> Array:
    return np.asarray(np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64)))
