"""Compares two forward passes that each go their own way, so that error builds up as it does in use."""

from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from logitproof.engines.base import Backend
from logitproof.engines.cores import side_by_side
from logitproof.engines.feeds import LONG_PROMPT
from logitproof.engines.lockstep import lockstep
from logitproof.engines.reference import Reference
from logitproof.formats.stored import Array
from logitproof.graph.graph import Graph
from logitproof.graph.taps import role_of
from logitproof.progress import Advance
from logitproof.results.comparison import Comparison, compare_tap
from logitproof.verify.tolerances import forward_profile


def compare_free(tap: str, prompt: str, expected: Array, actual: Array, profile: str, limit: float) -> Comparison:
    # A first row of scores is one number, which may be near zero; softmax sees only absolute changes.
    least = 1.0 if role_of(tap) == "scores" else 0.0
    return compare_tap("forward", tap, prompt, expected, actual, profile=profile, limit=limit, least_scale=least)


class Meeting:
    """Takes the taps of both passes of one prompt, in the order of computation.

    Unless `every_tap`, only the blocks' outputs, the logits and the first difference are recorded.
    """

    def __init__(self, graph: Graph, prompt: str, every_tap: bool) -> None:
        self._graph, self._prompt, self._every_tap, self._diverged = graph, prompt, every_tap, False
        self.comparisons: list[Comparison] = []
        self.expected: dict[str, Array] = {}
        self.actual: dict[str, Array] = {}
        """These two hold each side's logits and pooled vector, by tap."""

    def meet(self, tap: str, expected: Array, actual: Array) -> None:
        always = self._every_tap or role_of(tap) == "resid_post" or tap in self._graph.outputs
        # Other heads or experts give some taps another shape.
        if expected.shape == actual.shape and (always or not (self._diverged or np.array_equal(expected, actual))):
            comparison = compare_free(tap, self._prompt, expected, actual, "forward", forward_profile().tap_limit)
            self._diverged |= not comparison.within_limit
            if always or self._diverged:
                self.comparisons.append(comparison)
        if tap in self._graph.outputs:
            self.expected[tap], self.actual[tap] = expected, actual


def compare_forward(
    reference: Backend, other: Backend, prompt: str, token_ids: Sequence[int], advance: Advance
) -> Meeting:
    """At every tap."""
    meeting = Meeting(graph := reference.model.graph, prompt, every_tap=True)

    def meet(tap: str, expected: Array, actual: Array) -> Array:
        meeting.meet(tap, expected, actual)
        advance(len(token_ids) * (role_of(tap) in ("embed", "resid_post", graph.output)))
        return expected

    lockstep(reference, other, token_ids, _common_taps(reference, other, len(token_ids)), meet)
    return meeting


def compare_references(
    reference: Reference, other: Reference, prompts: Mapping[str, Sequence[int]], advance: Advance
) -> dict[str, Meeting]:
    """All prompts go through a block before the next, so each weight is read once."""
    meetings = {prompt: Meeting(reference.model.graph, prompt, every_tap=False) for prompt in prompts}
    passes = {
        prompt: [_by_stage(side, ids, _common_taps(reference, other, len(ids))) for side in (reference, other)]
        for prompt, ids in prompts.items()
    }
    with side_by_side() as pool:
        for _ in reference.model.graph.stages:
            with reference.model.weights.holding(), other.model.weights.holding():
                for prompt, sides in passes.items():
                    expected, actual = pool.map(next, sides)
                    for tap, values in expected.items():
                        meetings[prompt].meet(tap, values, actual[tap])
                    advance(len(prompts[prompt]))
    return meetings


def outputs_together(reference: Reference, prompts: Mapping[str, Sequence[int]]) -> dict[str, dict[str, Array]]:
    """Each prompt's logits and pooled vector, by tap, with each weight read once."""
    passes, outputs = [_by_stage(reference, ids, reference.model.graph.outputs) for ids in prompts.values()], []
    with side_by_side() as pool:
        for _ in reference.model.graph.stages:
            with reference.model.weights.holding():
                outputs = list(pool.map(next, passes))
    return dict(zip(prompts, outputs, strict=True))


def _by_stage(reference: Reference, token_ids: Sequence[int], taps: Collection[str]) -> Iterator[dict[str, Array]]:
    shown: list[dict[str, Array]] = [{}]
    for _ in reference.stages(token_ids, lambda tap, values: shown[0].setdefault(tap, values), taps):
        shown.append({})
        # A paused pass must not keep a stage's taps.
        yield shown.pop(0)


def _common_taps(reference: Backend, other: Backend, tokens: int) -> set[str]:
    common = set(reference.taps()) & set(other.taps())
    return {tap for tap in common if tokens <= LONG_PROMPT or not reference.model.graph[tap].op.per_head}
