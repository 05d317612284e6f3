"""A server does not tell the type of its KV cache, so it is taken to have the finest that accounts for its error."""

import numpy as np

from logitproof.engines.base import Backend
from logitproof.engines.reference import Reference
from logitproof.engines.rounding import Rounding
from logitproof.results.comparison import Comparison
from logitproof.verify.diagnosis.explanations import is_first_token_wrong
from logitproof.verify.engine.judge import Judge
from logitproof.verify.engine.noise import multiples_of
from logitproof.verify.engine.spans import Span
from logitproof.verify.tolerances import span_profile


class ServerCache:
    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        self.assumed: Rounding | None = None
        """None while the server's default will do."""

    def judged(self, shown: Backend, span: Span) -> tuple[Judge, list[Comparison]]:
        """With the finest type at which it passes, or else with the coarsest that could be its own."""
        judge, ways = Judge(shown.rounded(self.assumed) if self.assumed else shown), shown.coarser()
        (comparison,) = judge.judge(self._reference, span)
        for rounding in ways[ways.index(self.assumed) + 1 if self.assumed else 0 :]:
            if comparison.within_limit:
                break
            (again,) = (coarser := Judge(shown.rounded(rounding))).judge(self._reference, span)
            # Other weights can be as near as a 4-bit cache is, except at the first token, where keys do not matter.
            if not is_first_token_wrong(span, again):
                judge, comparison = coarser, again
                self.assumed = rounding if again.within_limit else self.assumed
        return judge, [comparison]

    def account_for(self, judge: Judge, span: Span, passed: Comparison) -> None:
        """A server may be within the limits, and still further off than any with a float16 cache has been."""
        for rounding in judge.engine.coarser() if not self.assumed and _is_unusual(passed) else ():
            self.assumed = rounding
            if not _is_unusual(Judge(judge.engine.rounded(rounding)).judge(self._reference, span)[0]):
                return


def _is_unusual(comparison: Comparison) -> bool:
    return bool(np.median(multiples_of(comparison)) > span_profile().noise_floor["typical"])
