"""Compares two forward passes that each go their own way, so that error builds up as it does in use."""

from collections.abc import Sequence

import numpy as np

from logitproof.engines.base import Backend
from logitproof.engines.feeds import LONG_PROMPT
from logitproof.engines.lockstep import lockstep
from logitproof.formats.stored import Array
from logitproof.graph.taps import role_of
from logitproof.progress import Advance
from logitproof.results.comparison import Comparison, compare_tap
from logitproof.verify.tolerances import forward_profile


def compare_free(tap: str, prompt: str, expected: Array, actual: Array, profile: str, limit: float) -> Comparison:
    # A first row of scores is one number, which may be near zero; softmax sees only absolute changes.
    least = 1.0 if role_of(tap) == "scores" else 0.0
    return compare_tap("forward", tap, prompt, expected, actual, profile=profile, limit=limit, least_scale=least)


def compare_forward(
    reference: Backend,
    other: Backend,
    prompt: str,
    token_ids: Sequence[int],
    advance: Advance,
    every_tap: bool,
) -> tuple[list[Comparison], dict[str, Array], dict[str, Array]]:
    """The comparisons, and each side's logits and pooled vector, by tap.

    Unless `every_tap`, only the blocks' outputs, the logits and the first difference are recorded.
    """
    limit = forward_profile().tap_limit
    comparisons: list[Comparison] = []
    graph, outputs = reference.model.graph, (dict[str, Array](), dict[str, Array]())
    diverged = False

    def meet(tap: str, expected: Array, actual: Array) -> Array:
        nonlocal diverged
        always = every_tap or role_of(tap) == "resid_post" or tap in graph.outputs
        # Other heads or experts give some taps another shape.
        if expected.shape == actual.shape and (always or not (diverged or np.array_equal(expected, actual))):
            comparison = compare_free(tap, prompt, expected, actual, "forward", limit)
            diverged |= not comparison.within_limit
            if always or diverged:
                comparisons.append(comparison)
        if tap in graph.outputs:
            outputs[0][tap], outputs[1][tap] = expected, actual
        advance(len(token_ids) * (role_of(tap) in ("embed", "resid_post", graph.output)))
        return expected

    common = set(reference.taps()) & set(other.taps())
    held = {tap for tap in common if len(token_ids) <= LONG_PROMPT or not graph[tap].op.per_head}
    lockstep(reference, other, token_ids, held, meet)
    return comparisons, *outputs
