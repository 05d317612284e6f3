"""Random errors as large as an engine's rounding, and a judgement in multiples of what they cause."""

import math
from dataclasses import replace

import numpy as np

from logitproof.engines.rounding import Precision
from logitproof.formats.stored import Array
from logitproof.formats.thresholds import threshold
from logitproof.graph.compression import Select
from logitproof.graph.numpy_compression import choose_groups
from logitproof.graph.numpy_ops import NumpyCall, choose_experts
from logitproof.graph.operators import Route
from logitproof.graph.taps import role_of
from logitproof.results.comparison import Comparison, compare_rows
from logitproof.results.difference import measure, ratio
from logitproof.results.logits import row_constants
from logitproof.verify.judges.gain import is_suspicious
from logitproof.verify.tolerances import span_profile, step_profile

FLOAT32_STEP = 2.0**-24
STEP_SIGMAS = threshold("steps.limit_sigmas")


class Noise:
    def __init__(self, seed: int, magnified: float = 1) -> None:
        self._random, self._magnified = np.random.default_rng(seed), magnified

    def of_size(self, x: Array, spread: Array | float) -> Array:
        """Returns `x` with errors of that standard deviation. What is not finite stays as it is."""
        error = self._random.random(x.shape, np.float32) - np.float32(0.5)
        with np.errstate(all="ignore"):
            error *= spread * (12**0.5 * self._magnified)
            return np.where(np.isfinite(x), x + error, x)

    def of_rounding(self, x: Array, precision: Precision, growth: Array | float = 1.0) -> Array:
        return self.of_size(x, rounding_spread(x, precision) * growth)

    def of_shifting(self, noisy: Array, clean: Array, constants: Array, precision: Precision) -> Array:
        """Treats a draw of logits as the engine's were: rounded with `constants` added, then brought level again."""
        noisy = self.of_size(noisy, rounding_spread(constants, precision))
        return np.asarray(noisy - row_constants(clean, noisy))


def rounding_spread(x: Array, precision: Precision) -> Array:
    """Returns the standard deviation of each element's rounding error."""
    profile, magnitude = step_profile(precision), np.abs(x)
    if precision == "float32":
        return np.asarray(magnitude * float32_spread(x.shape[-1]))
    if profile.block > 1 and x.shape[-1] % profile.block == 0:
        largest = magnitude.reshape(*x.shape[:-1], -1, profile.block).max(axis=-1)
        magnitude = largest.repeat(profile.block, axis=-1)
    return np.where(x == 0, 0, np.maximum(magnitude, profile.smallest_normal)) * (profile.limit / STEP_SIGMAS)


def float32_spread(length: int) -> float:
    """Returns the relative error in a row of that length. It allows for a sum that is added up one term at a time."""
    steps = max(threshold("noise.least_float32_steps"), length**0.5 * threshold("noise.float32_steps_by_root"))
    return float(FLOAT32_STEP * steps)


def cache_spread(x: Array, levels: int) -> Array:
    """Returns the standard deviation of a quantized KV cache's error, which follows the largest of each 32 values."""
    blocks = np.abs(x).reshape(len(x), -1, math.gcd(x.shape[1], 32))
    return np.asarray(blocks.max(axis=2).repeat(blocks.shape[2], axis=1) / np.float32(levels * 12**0.5))


def angle_spread() -> float:
    """Returns what each position adds to the error of a RoPE angle in float32."""
    profile = step_profile("float32")
    return profile.limit / STEP_SIGMAS / (profile.rope_doubles_at or 1)


def could_be_chance(comparison: Comparison) -> bool:
    """Says whether more draws could change the judgement."""
    is_near = not comparison.within_limit and comparison.share_of_limit < threshold("noise.beyond_chance")
    return is_near or bool(comparison.left_out) or is_suspicious(comparison)


def token_energy(values: Array) -> Array:
    """Returns the sum of the squares of each token's finite values."""
    finite = np.where(np.isfinite(values), values, 0)
    return np.asarray(np.einsum("htk,htk->t" if values.ndim == 3 else "tk,tk->t", finite, finite, dtype=float))


def compare_to_noise(
    tap: str,
    prompt: str,
    expected: Array,
    actual: Array,
    noise_energy: Array,
    left_out: Array | None = None,
    *,
    brief: bool = False,
) -> Comparison:
    """Judges each token's error against its `noise_energy`, the mean squared length of what rounding alone causes."""
    profile = span_profile()
    meter = measure(expected, actual, masks=role_of(tap) == "scores", brief=brief)
    errors = np.linalg.norm(meter.row_errors.reshape(-1, len(noise_energy)), axis=0)
    lengths, noise = np.sqrt(token_energy(expected)), np.sqrt(noise_energy)
    # A few draws can all come out small, so no token's noise is taken to be below the usual.
    usual = np.median(np.nan_to_num(ratio(noise, lengths), posinf=0))
    multiples = ratio(errors, np.maximum(noise, usual * lengths))
    kept = np.ones(len(multiples), bool) if left_out is None else ~left_out
    multiples = np.where(kept, multiples, 0)
    types = expected.dtype.name, actual.dtype.name
    comparison = compare_rows("span", tap, prompt, meter, types, multiples, "span.row", profile.row_limit)
    typical = float(np.median(multiples[kept])) if kept.sum() >= threshold("noise.least_tokens_for_median") else 0.0
    if comparison.within_limit and typical / profile.typical_limit > comparison.share_of_limit:
        over = typical > profile.typical_limit
        return replace(
            comparison,
            profile="span.typical",
            error=typical,
            limit=profile.typical_limit,
            within_limit=not over,
            position=int(np.argmax(multiples > profile.typical_limit)) if over else None,
            by_position=multiples * (profile.typical_limit / profile.row_limit),
            noise=float(usual),
        )
    return replace(comparison, noise=float(usual))


def multiples_of(comparison: Comparison) -> Array:
    """Returns each token's error in a span, as a multiple of its rounding noise."""
    assert comparison.by_position is not None
    return comparison.by_position * (span_profile().row_limit / comparison.limit)


def choice_margins(op: Route | Select, call: NumpyCall) -> Array:
    """Returns, for each token, how far the step's first input must move to change its choice of experts or groups."""
    if isinstance(op, Route):
        return choose_experts(op, call, *call.inputs)[1]
    return choose_groups(op, call.positions, *call.inputs)[1]
