"""A server does not tell the type of its KV cache, so an error that only a quantized one explains stays undecided."""

from collections.abc import Sequence

import numpy as np

from logitproof.engines.reference import Reference
from logitproof.engines.rounding import CACHE_LEVELS
from logitproof.results.comparison import Comparison
from logitproof.verify.diagnosis.explanations import Diagnosis, Explanation, is_first_token_wrong
from logitproof.verify.judges.judge import Judge
from logitproof.verify.judges.noise import multiples_of
from logitproof.verify.judges.spans import Span
from logitproof.verify.legs import LegReport, inconclusive
from logitproof.verify.tolerances import span_profile


class UnstatedCache:
    """Hands an engine's wrong taps to the diagnosis, except those that a quantized cache would account for."""

    def __init__(self, reference: Reference, diagnosis: Diagnosis) -> None:
        self._reference, self._diagnosis = reference, diagnosis
        self._first_search = Diagnosis(reference)
        self._fitting: list[tuple[Judge, Span, Comparison]] = []
        """The spans that only a quantized cache accounts for, each judged with the finest one that does."""

    def explain(self, judge: Judge, span: Span, wrong: Sequence[Comparison]) -> None:
        if not judge.engine.coarser():
            self._diagnosis.explain(judge, span, wrong)
            return
        found = self._searched_first(judge, span, wrong)
        if any(each.fault for each in found):
            self._diagnosis.explanations += found
            return
        coarser, again = self._finest_cache(judge, span)
        # Other weights can be as near as a 4-bit cache is, except at the first token, where keys do not matter.
        if is_first_token_wrong(span, again):
            self._diagnosis.explanations += found
        elif again.within_limit:
            self._fitting.append((coarser, span, again))
        else:
            # The server may have both a quantized cache and a known fault.
            self._diagnosis.explain(coarser, span, [again])

    def weigh(self, judge: Judge, span: Span, comparison: Comparison) -> None:
        """Takes note of a span that is within its limit, and still much further off than a float16 cache leaves one."""
        if comparison.within_limit and judge.engine.coarser() and _is_unusual(comparison):
            coarser, again = self._finest_cache(judge, span)
            self._fitting.append((coarser, span, again))

    def look_in_noise(self) -> None:
        """Looks for a known fault within the noise that such a cache would cause, on the longest prompt."""
        if self._fitting:
            self._diagnosis.look_in_noise(*max(self._fitting, key=lambda each: len(each[1].token_ids)))

    def doubt(self) -> LegReport:
        """Returns a report that cannot pass if any span needed a quantized cache."""
        if not self._fitting:
            return LegReport()
        cache = min((judge.engine.rounding.cache_type for judge, _, _ in self._fitting), key=CACHE_LEVELS.__getitem__)
        return inconclusive(
            f"Why the server is further from the reference than a float16 KV cache explains. A {cache} cache would do "
            "that, and so would an unknown fault. If it was started with a quantized cache, state it with --cache-type."
        )

    def _finest_cache(self, judge: Judge, span: Span) -> tuple[Judge, Comparison]:
        """Judges the span with the finest quantized cache that accounts for its error, or else with the coarsest."""
        for rounding in judge.engine.coarser():
            (again,) = (coarser := Judge(judge.engine.rounded(rounding))).judge(self._reference, span)
            if again.within_limit and not (_is_unusual(again) or is_first_token_wrong(span, again)):
                break
        return coarser, again

    def _searched_first(self, judge: Judge, span: Span, wrong: Sequence[Comparison]) -> list[Explanation]:
        """Searches the known faults with no allowance for a cache, and returns what that adds."""
        earlier = list(self._first_search.explanations)
        self._first_search.explain(judge, span, wrong)
        return [each for each in self._first_search.explanations if all(each is not other for other in earlier)]


def _is_unusual(comparison: Comparison) -> bool:
    """Says whether the usual token's error is nearer to the limit than to the most that rounding has caused."""
    profile = span_profile()
    return bool(np.median(multiples_of(comparison)) > (profile.noise_floor["typical"] + profile.typical_limit) / 2)
