"""Finds an error that follows the expected values. Rounding has no direction, so its size does not excuse that."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from logitproof.formats.stored import Array
from logitproof.graph.operators import Route
from logitproof.graph.step import Op
from logitproof.results.comparison import Comparison
from logitproof.verify.tolerances import span_profile

GAIN = "span.gain"
"""The profile of a comparison that fails by its gain alone."""


def can_have_gain(op: Op) -> bool:
    """Says whether a step's output can simply be too large or too small, which a mask or a choice cannot."""
    return not (op.per_head or op.gives_numbers or isinstance(op, Route))


def sure_gain(tap: str, expected: Array, actual: Array) -> float:
    """Returns the share by which the usual token's values are too large, or a negative one if they are too small.

    Noise pulls a fitted factor towards zero, so fitting each side to the other gives a lower and an upper bound.
    Only what lies beyond both counts.
    """
    lower, upper = _gain_bounds(tap, expected, actual)
    return max(lower, 0.0) + min(upper, 0.0)


def drawn_gain(tap: str, expected: Array, noisy: Array) -> float:
    """Returns the gain that one draw of random errors happens to cause."""
    return sum(_gain_bounds(tap, expected, noisy)) / 2


def is_suspicious(comparison: Comparison) -> bool:
    """Says whether a tap that has passed has a larger gain than a rounded constant could give it."""
    return comparison.within_limit and abs(comparison.gain or 0) > span_profile().gain_limit


def judged_by_gain(comparison: Comparison, drawn: Sequence[float], size: float) -> Comparison:
    """Fails a suspicious comparison, unless the `drawn` gains show that chance could cause its gain.

    The draws are as large as the engine's rounding could be. Its real error is `size` times as large.
    """
    if not is_suspicious(comparison):
        return comparison
    profile, error = span_profile(), abs(comparison.gain or 0)
    limit = max(profile.gain_limit, profile.gain_sigmas * size * float(np.sqrt(np.mean(np.square(drawn)))))
    if error <= limit:
        return comparison
    assert comparison.by_position is not None
    # Each token keeps its share of the limit, from which its multiple of the noise is read.
    by_position = comparison.by_position * (limit / comparison.limit)
    return replace(
        comparison, profile=GAIN, error=error, limit=limit, within_limit=False, position=0, by_position=by_position
    )


@np.errstate(all="ignore")
def _gain_bounds(tap: str, expected: Array, actual: Array) -> tuple[float, float]:
    if tap == "logits":
        # A constant in a row changes no prediction, and a server's log-probabilities have lost theirs.
        expected, actual = (each - each.mean(axis=1, keepdims=True) for each in (expected, actual))
    pairs = (expected, expected), (expected, actual), (actual, actual)
    expected_energy, overlap, actual_energy = (np.einsum("tk,tk->t", *pair, dtype=float) for pair in pairs)
    usable = (overlap > 0) & np.isfinite(overlap)
    if not usable.any():
        return 0.0, 0.0
    lower, upper = (overlap / expected_energy)[usable], (actual_energy / overlap)[usable]
    return float(np.median(lower)) - 1, float(np.median(upper)) - 1
