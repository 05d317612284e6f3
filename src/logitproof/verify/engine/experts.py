"""Keeps count of the experts that the prompts were routed to. What an engine does with the others was not seen."""

from collections.abc import Iterable

import numpy as np

from logitproof.graph.graph import Graph
from logitproof.graph.operators import Route
from logitproof.verify.judges.judge import Judge
from logitproof.verify.judges.spans import Span
from logitproof.verify.legs import LegReport

_MOST_NAMED = 8


class ExpertCoverage:
    def __init__(self) -> None:
        self._unreached: dict[int, set[int]] = {}
        self._counts: dict[int, int] = {}

    def add(self, block: int, count: int, chosen: Iterable[int]) -> None:
        """Records that some tokens went to the `chosen` ones of a block's `count` experts."""
        self._counts[block] = count
        self._unreached.setdefault(block, set(range(count))).difference_update(chosen)

    def add_span(self, graph: Graph, judge: Judge, span: Span) -> None:
        for tap in graph.ops(Route):
            block = graph.stage_of(tap)
            if block in span.stages and (routing := judge.routing(span, tap)) is not None:
                # The last block's experts change only their own token's logits, which may not have been shown.
                later = [each for each in span.taps if graph.order_of(each) > graph.order_of(tap)]
                if block == graph.layers - 1 and later == ["logits"]:
                    routing = routing[span.rows("logits")]
                self.add(block, routing.shape[1], np.flatnonzero(routing.any(axis=0)).tolist())

    def report(self) -> LegReport:
        report, unreached = LegReport(), {block: sorted(x) for block, x in sorted(self._unreached.items()) if x}
        if unreached:
            part = f"{sum(map(len, unreached.values())):,} of {sum(self._counts.values()):,} experts"
            places = [f"in block {block}, {_listed(map(str, x), ', ')}" for block, x in unreached.items()]
            note = f"{part}, to which no token was routed: {_listed(places, '; ')}. More varied prompts may reach them."
            report.not_reached(part, note)
        return report


def _listed(items: Iterable[str], separator: str) -> str:
    named = list(items)
    if len(named) > _MOST_NAMED:
        named[_MOST_NAMED:] = [f"and {len(named) - _MOST_NAMED} more"]
    return separator.join(named)
