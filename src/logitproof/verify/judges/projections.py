"""Judges an engine's product by random projections, which takes 16 rows of arithmetic in place of the whole matrix's.

This only ever passes a token. One whose error could be near the limit is left to the full judgement.
"""

from dataclasses import dataclass, replace

import numpy as np

from logitproof.formats.stored import Array
from logitproof.formats.thresholds import threshold
from logitproof.graph.numpy_ops import NumpyCall
from logitproof.graph.operators import Unembed
from logitproof.graph.products import matrix_uses
from logitproof.graph.sketch import PROJECTIONS, directions
from logitproof.results.comparison import Comparison, compare_rows
from logitproof.results.difference import largest_of_blocks, measure, ratio
from logitproof.verify.judges.gain import sure_gain
from logitproof.verify.judges.int8_rounding import RoundedRows, block_minima, row_lengths
from logitproof.verify.tolerances import StepProfile, span_profile, step_profile

_MARGIN = threshold("projections.margin")


@dataclass(frozen=True)
class ProjectedProduct:
    comparison: Comparison
    """It covers the tokens that were cleared."""
    unclear: Array
    """The indices of the other tokens."""


@dataclass(frozen=True)
class _Expected:
    """What the sketches say of a product, with a row for each token."""

    exact: Array
    shift: Array
    """What the engine's rounding of its inputs to 8 bits adds."""
    energy: Array
    rounded_energy: Array
    """These two are the sums of the terms' squares. In the second, an input has the size that sets its rounding."""


@np.errstate(all="ignore")
def screen_product(call: NumpyCall, prompt: str, actual: Array, precision: str) -> ProjectedProduct | None:
    """Returns None if most tokens are unclear, or if the product may have a gain."""
    tap, op, profile = call.step.tap, call.step.op, step_profile(precision)
    outputs = call.weights.lazy[call.step.weights[0]].shape[0]
    # A cap only shrinks an error, so the product is judged without it.
    uncapped = op.cap * np.arctanh(actual / op.cap) if isinstance(op, Unembed) and op.cap else actual
    shown = (uncapped.reshape(-1, outputs) @ directions(outputs)).reshape(len(actual), -1)
    expected, lengths = _expected(call, profile, shown.shape[1] // PROJECTIONS), np.sqrt(np.vecdot(actual, actual))
    gaps = row_lengths(shown - expected.exact)
    errors = ratio(gaps, np.maximum(lengths, np.sqrt(expected.rounded_energy)))
    deciding, limit = errors, profile.limit
    if profile.emulation:
        left = np.minimum(gaps, row_lengths(shown - expected.exact - expected.shift))
        deciding, limit = ratio(left, np.maximum(lengths, np.sqrt(expected.energy))), profile.emulation.limit
    # An infinite scale would excuse any error.
    is_clear = (_MARGIN * deciding <= limit) & np.isfinite(lengths + expected.energy + expected.rounded_energy)
    if is_clear.mean() < threshold("projections.least_cleared"):
        return None
    gain = None
    if precision != "float32" and not profile.emulation:
        # A constant in a row of logits is no part of their gain.
        constants = uncapped.mean(axis=1, keepdims=True) * directions(outputs).sum(axis=0) if tap == "logits" else 0
        gain = sure_gain("", expected.exact - constants, shown - constants)
        if abs(gain) > span_profile().gain_limit / 2:
            return None
    meter = measure(expected.exact[is_clear], shown[is_clear], brief=True)
    by_token = np.where(is_clear, np.minimum(errors, profile.limit), 0)
    comparison = compare_rows("step", tap, prompt, meter, ("float32", "float32"), by_token, precision, profile.limit)
    comparison = replace(comparison, projected=True, gain=gain)
    if profile.emulation:
        comparison = replace(comparison, emulated_error=float(deciding[is_clear].max()), emulated_limit=limit)
    return ProjectedProduct(comparison, np.flatnonzero(~is_clear))


def _expected(call: NumpyCall, profile: StepProfile, slots: int) -> _Expected:
    """Rounds all rows of the input at once. Each matrix, or expert, then takes only its own rows through its sketch."""
    weights, tokens = call.weights, len(call.inputs[0])
    first = weights.lazy[call.step.weights[0]]
    x = call.inputs[0].reshape(-1, first.shape[1])
    squares = np.square(x)
    steps = largest_of_blocks(squares, profile.block) if profile.block > 1 else squares
    steps = np.maximum(steps, np.float32(profile.smallest_normal**2))
    rounded = RoundedRows.of(x, profile.block, profile.emulation.scale_type) if profile.emulation else None
    exact, shift = np.zeros((2, tokens, slots, PROJECTIONS), np.float32)
    energy, rounded_energy = np.zeros((2, tokens))
    # With the numbers of the rows in place of their values, each use says which rows are its own.
    numbers = np.arange(len(x)).reshape(tokens, -1)
    for use in matrix_uses(replace(call, inputs=(numbers, *call.inputs[1:]))):
        own = slice(None) if len(call.step.unbiased_weights) == 1 else use.x[:, 0]
        sketch, share = weights.sketch(use.weight), use.share[:, None]
        projected = x[own] @ sketch.projected.T
        if f"{use.weight}.bias" in weights:
            projected += weights[f"{use.weight}.bias"] @ directions(first.shape[0])
        exact[use.tokens, use.slot] += projected * share
        energy[use.tokens] += squares[own] @ sketch.column_energy * use.share**2
        block_energy = sketch.column_energy.reshape(-1, profile.block).sum(axis=1)
        rounded_energy[use.tokens] += steps[own] @ block_energy * use.share**2
        if rounded:
            added = rounded.errors[own] @ sketch.projected.T
            if (minima := block_minima(weights.lazy[use.weight], profile.block)) is not None:
                added += rounded.sum_errors[own] @ (minima.T @ directions(first.shape[0]))
            shift[use.tokens, use.slot] += added * share
    return _Expected(exact.reshape(tokens, -1), shift.reshape(tokens, -1), energy, rounded_energy)
