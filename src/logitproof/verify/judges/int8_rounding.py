"""Repeats ggml's rounding of activations to 8 bits, so that it no longer hides a small fault in a product."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from logitproof.formats.stored import Array
from logitproof.formats.thresholds import threshold
from logitproof.graph.weights import Weight
from logitproof.results.difference import largest_of_blocks, ratio
from logitproof.verify.judges.noise import FLOAT32_STEP


@dataclass(frozen=True)
class RoundedRows:
    """Holds activations as ggml rounds them. Each array is `[rows, blocks, ...]`."""

    blocks: Array
    step: Array
    kept_step: Array
    """The step as it is stored, which may be in float16."""
    in_steps: Array
    whole: Array

    @classmethod
    def of(cls, x: Array, block: int, scale_type: str) -> Self:
        x = x.astype(np.float32, copy=False)
        blocks, largest = x.reshape(len(x), -1, block), largest_of_blocks(np.abs(x), block)[..., None]
        with np.errstate(all="ignore"):
            # The kernels for x86 multiply like this, so even their ties go the same way.
            inverse, step = np.float32(127) / largest, largest / np.float32(127)
            in_steps = blocks * np.where(np.isfinite(inverse), inverse, 0)
            return cls(blocks, step, step.astype(scale_type).astype(np.float32), in_steps, np.rint(in_steps))

    @cached_property
    def errors(self) -> Array:
        """What the rounding adds to each activation, as `[rows, columns]`."""
        errors = self.whole * self.kept_step
        return np.asarray(np.subtract(errors, self.blocks, out=errors).reshape(len(errors), -1))

    @cached_property
    def kept_sums(self) -> Array:
        """Each block's sum, which a kernel for Q4_1 or Q5_1 keeps in float16 and multiplies by the weights' minimum."""
        return np.asarray((self.whole.sum(axis=2) * self.step[..., 0]).astype(np.float16))

    @cached_property
    def sum_errors(self) -> Array:
        return np.asarray(self.kept_sums - self.whole.sum(axis=2) * self.kept_step[..., 0])


@np.errstate(all="ignore")
def rounding_shift(
    x: Array, weight: Weight, multiply: Callable[[Array], Array], column_energy: Array, block: int, scale_type: str
) -> tuple[Array, Array]:
    """Returns what the rounding adds to the product, and how far each row can move if its ties go the other way."""
    rounded = RoundedRows.of(x, block, scale_type)
    shift = multiply(rounded.errors)
    near_tie = np.abs(rounded.in_steps - rounded.whole) > 0.5 - threshold("steps.int8_tie")
    slack = (near_tie * rounded.step).reshape(x.shape) @ np.sqrt(column_energy)
    if weight.stored.type in ("Q2_K", "Q4_K", "Q5_K"):
        # These kernels sum the levels and the blocks' minima apart, in float32. Where activations have one sign,
        # both sums are far larger than their difference, and each block rounds them.
        sums_length = threshold("steps.block_minimum_sigmas") * np.abs(x @ np.sqrt(column_energy))
        slack += FLOAT32_STEP * np.sqrt(x.shape[1] // block) * sums_length
    if (minima := block_minima(weight, block)) is not None:
        shift += rounded.sum_errors @ minima.T
        slack += (near_tie.any(axis=2) * np.abs(np.spacing(rounded.kept_sums))) @ row_lengths(minima.T)
    return shift, slack


def unexplained_error(gap: Array, shift: Array, slack: Array, scale: Array) -> float:
    """Returns the worst row's distance from the rounded product, or from the exact one that BLAS would give."""
    with np.errstate(all="ignore"):
        error = np.minimum(row_lengths(gap), np.maximum(row_lengths(gap - shift) - slack, 0))
    return float(ratio(error, scale).max())


def row_lengths(rows: Array) -> Array:
    return np.asarray(np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64)))


def block_minima(weight: Weight, block: int) -> Array | None:
    """Returns the minimum of each Q4_1 or Q5_1 block, which is the second of the two float16 numbers that start it."""
    if weight.stored.type not in ("Q4_1", "Q5_1"):
        return None
    rows, columns = weight.shape
    minima = weight.stored.raw().view("<f2").reshape(rows, columns // block, -1)[:, :, 1].astype(np.float32)
    return minima if weight.order is None else minima[weight.order]
