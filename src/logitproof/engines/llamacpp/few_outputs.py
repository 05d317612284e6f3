"""Shows the taps of a run that asks for the logits of only a few tokens.

Within the last block, llama.cpp then drops the rows of all other tokens. From there on no row depends on another, so
the dropped ones are filled in from a run that asks for all logits. Each step can then be judged alone, as in any run.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

import numpy as np

from logitproof.engines.feeds import Feed
from logitproof.engines.llamacpp.node import NodeKey, ScaleAndMask, Take
from logitproof.engines.llamacpp.nodes import Nodes, TapFinder
from logitproof.engines.llamacpp.runner import Runner
from logitproof.formats.stored import Array
from logitproof.graph.compression import SelectTokens


@dataclass
class _Call:
    """Holds the taps of one call from the last block on."""

    end: int
    outputs: list[int]
    """The rows whose logits are asked for."""
    with_all_outputs: dict[str, Array] = field(default_factory=dict)
    with_all_rows: dict[str, Array] = field(default_factory=dict)
    with_few_rows: dict[str, Array] = field(default_factory=dict)

    def completed(self, tap: str) -> Array | None:
        """Returns all rows of a tap, or None if a row that llama.cpp has computed was not shown."""
        if tap in self.with_all_rows:
            return self.with_all_rows[tap]
        if tap not in self.with_all_outputs or (self.outputs and tap not in self.with_few_rows):
            return None
        rows = self.with_all_outputs[tap].copy()
        if self.outputs:
            rows[self.outputs] = self.with_few_rows[tap]
        return rows


def feed_with_few_outputs(
    runner: Runner,
    nodes: Nodes,
    wanted: Collection[str],
    token_ids: Sequence[int],
    feed: Feed,
    show: Callable[[str, Array], None],
) -> Array | None:
    """Hands the wanted taps to `show`, and returns the logits of the feed's outputs."""
    graph, ends = nodes.model.graph, list(accumulate(feed.chunks))
    late = {tap for tap in wanted if graph.stage_of(tap) >= graph.layers - 1}
    # An indexer's selection is a part of attention, which has all rows.
    droppable = late - graph.ops(SelectTokens).keys()
    calls = [_Call(end, feed.outputs_between(first, end)) for first, end in zip([0, *ends], ends, strict=False)]
    first_run, second_run = iter(calls), iter(calls)

    def watch_all_outputs(count: int) -> tuple[Collection[NodeKey], Take]:
        call = next(first_run)

        def keep(tap: str, values: Array) -> None:
            if tap in droppable:
                call.with_all_outputs[tap] = values

        # Both runs watch the same nodes, because a build may fuse the others and then round differently.
        finder = TapFinder(nodes, wanted, count, call.end, keep)
        return finder.watched, finder.take

    def watch_few_outputs(count: int) -> tuple[Collection[NodeKey], Take]:
        call = next(second_run)

        def keep(tap: str, values: Array) -> None:
            (call.with_all_rows.__setitem__ if tap in late else show)(tap, values)

        # A finder passes over the nodes that have another number of rows than it looks for.
        finders = [TapFinder(nodes, wanted, count, call.end, keep)]
        if call.outputs:
            finders.append(TapFinder(nodes, droppable, len(call.outputs), call.end, call.with_few_rows.__setitem__))

        def take(key: NodeKey, values: Array, softmax: ScaleAndMask | None) -> None:
            for finder in finders:
                if key in finder.watched:
                    finder.take(key, values, softmax)

        return finders[0].watched, take

    runner.feed(token_ids, replace(feed, outputs=()), watch_all_outputs, rows=np.array(feed.outputs))
    logits = runner.feed(token_ids, feed, watch_few_outputs)
    for tap in late:
        for call in calls:
            if (rows := call.completed(tap)) is not None:
                show(tap, rows)
    return logits
