"""llama.cpp, with its graph's nodes shown as taps."""

from collections.abc import Callable, Collection, Iterable, Sequence, Set
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import accumulate

import numpy as np

from logitproof.engines.base import Backend, Sample, Visit
from logitproof.engines.feeds import PIECE_VALUES, PLAIN, Feed, calls_of, judged_rows, takes_one_call
from logitproof.engines.llamacpp.build import Build
from logitproof.engines.llamacpp.engine import LlamaCppEngine
from logitproof.engines.llamacpp.few_outputs import feed_with_few_outputs
from logitproof.engines.llamacpp.node import NodeKey, Take
from logitproof.engines.llamacpp.nodes import Nodes, TapFinder
from logitproof.engines.llamacpp.runner import usual_feeds
from logitproof.engines.recording import PiecewiseRecording
from logitproof.errors import EngineError, InputError, LogitproofError
from logitproof.formats.stored import Array
from logitproof.formats.traces import CacheType
from logitproof.graph.compression import SelectTokens, SparseAttention
from logitproof.graph.operators import Attend, Pool, Scores
from logitproof.graph.rope import Rope
from logitproof.graph.taps import role_of
from logitproof.model.model import NativeModel

CACHE_CAPACITY = 2048
# Each piece of a recording is a run of the engine. Beyond this many, running the steps between fewer taps is faster.
_MOST_PIECES = 6


class LlamaCppBackend(Backend, LlamaCppEngine):
    has_cache = taps_change_graph = True

    def __init__(
        self,
        model: NativeModel,
        cache_type: CacheType = "f32",
        flash_attention: bool = False,
        context_shift: bool = False,
        build: Build | None = None,
    ) -> None:
        Backend.__init__(self, model)
        LlamaCppEngine.__init__(self, model, cache_type, flash_attention, build)
        self._context_shift, self.has_known_kernels = context_shift, build is None
        # The file leg already judges the pinned build's tokenizer.
        self.has_exact_taps, self.can_tokenize = not self.runner.gpus, build is not None
        self._outer_nodes = Nodes(model, inside_attention=False)
        self._nodes = self._outer_nodes if self.rounding.flash_attention else Nodes(model)
        self._offered = (*self._nodes.keys, model.graph.output)
        if "pooled" in model.graph:
            self.runner.pool(model.graph.ops(Pool)["pooled"].kind, has_logits="logits" in model.graph)
        if build:
            # Another commit may lack some nodes. A build that cannot run the file is judged on the first prompt.
            with suppress(EngineError):
                found = self._shown([0] * min(3, model.extent.context_length), lambda *_: None, self._offered, None)
                self._offered = tuple(tap for tap in self._offered if tap in found)

    def taps(self, cached: bool = False) -> tuple[str, ...]:
        return self._offered

    def tokenize(self, text: str, add_special: bool) -> list[int]:
        return self.runner.encode(text, add_special)

    def feeds(self, tokens: int) -> list[Feed]:
        return usual_feeds(tokens, has_cache="logits" in self.model.graph, with_shift=self._context_shift)

    def starting_at(self, position: int, tokens: int) -> Feed | None:
        return Feed(label=f"from position {position:,} on", chunks=(tokens,), start=position)

    def fed(self, token_ids: Sequence[int], feed: Feed) -> Backend | None:
        graph, tokens = self.model.graph, len(token_ids)
        if feed == PLAIN and takes_one_call(tokens, 0 if "pooled" in graph else graph.vocab_size):
            return self
        if feed.shifted and not self._depends_only_on_distances():
            return None
        if not feed.chunks:
            feed = replace(feed, chunks=(tokens,) if "pooled" in graph else calls_of(tokens, graph.vocab_size))
        rows = judged_rows(tokens, graph.vocab_size) if "logits" in graph else None
        if feed.outputs:
            rows = np.array(feed.outputs)
        taps, run = self._recorded(tokens, feed) | {graph.output}, partial(self._run, token_ids, feed, rows)
        recording = PiecewiseRecording(self, self.runner.rounding(feed), feed.chunks, taps, run)
        recording.positions, recording.sample = np.arange(tokens) + feed.start, None if rows is None else Sample(rows)
        return recording if recording.start() else None

    def _run(
        self,
        token_ids: Sequence[int],
        feed: Feed,
        rows: Array | None,
        taps: Set[str],
        show: Callable[[str, Array], None],
    ) -> bool:
        """Shows each call's rows of the taps. Returns False if this model's cache does not allow the feed."""
        output, cached = self.model.graph.output, accumulate(feed.chunks)
        wanted = set(taps) - {output}

        def keep(tap: str, values: Array) -> None:
            if tap in wanted:
                show(tap, values[len(values) // 2 :] if feed.beside else values)

        def watch(count: int) -> tuple[Collection[NodeKey], Take]:
            finder = TapFinder(self._outer_nodes, wanted, count, next(cached), keep)
            return finder.watched, finder.take

        self.reset()
        results: Iterable[Array | None] = self.runner.calls(token_ids, feed, watch, rows)
        if feed.outputs:
            results = [feed_with_few_outputs(self.runner, self._outer_nodes, wanted, token_ids, feed, keep)]
        for result in results:
            if result is None:
                return False
            show(output, result)
        return True

    def close(self) -> None:
        super().close()
        self.runner.close()

    def _recorded(self, tokens: int, feed: Feed) -> set[str]:
        graph = self.model.graph
        taps = set(self._outer_nodes.keys) - ({"pooled"} if len(feed.chunks) > 1 or feed.beside else set())
        if feed.shifted:
            # The first call's queries and keys were rotated for other positions.
            taps -= graph.ops(Rope).keys()
        if feed.shifted or feed.beside:
            # A selection names the cells of the cache, which are then not in the order of the tokens.
            taps -= graph.ops(SelectTokens).keys()
        if tokens * sum(graph.widths[tap] for tap in taps) <= _MOST_PIECES * PIECE_VALUES or feed.label:
            return taps
        # What a long prompt puts to the test is attention.
        attention = graph.ops(Rope).keys() | graph.ops(Attend).keys() | graph.ops(SelectTokens).keys()
        attention |= set(graph[graph.output].inputs)
        return {tap for tap in taps if tap in attention or role_of(tap) in ("v", "resid_post", "pooled")}

    def _depends_only_on_distances(self) -> bool:
        graph = self.model.graph
        grows = any(op.growth for op in graph.ops(Scores).values())
        return not (grows or graph.ops(SparseAttention) or "embed.positions" in self.model.weights)

    def _forward(self, token_ids: Sequence[int], visit: Visit, wanted: frozenset[str], start: int | None) -> None:
        if unseen := wanted - self._shown(token_ids, visit, wanted, start):
            raise LogitproofError(f"this build of llama.cpp has no node for {min(unseen)}; install the pinned one")

    def _shown(
        self,
        token_ids: Sequence[int],
        visit: Callable[[str, Array], object],
        wanted: Collection[str],
        start: int | None,
    ) -> set[str]:
        keys, seen = (start or 0) + len(token_ids), set()
        if start is not None and keys > CACHE_CAPACITY:
            raise InputError(f"the llamacpp backend caches at most {CACHE_CAPACITY} tokens")
        if not start:
            self.reset()
            self.runner.empty_context(keys if start is None else min(CACHE_CAPACITY, self.model.extent.context_length))

        def show(tap: str, values: Array) -> None:
            seen.add(tap)
            visit(tap, values)

        finder = TapFinder(self._nodes, wanted, len(token_ids), keys, show)
        show(self.model.graph.output, self.runner.decode([token_ids], start or 0, finder.watched, finder.take))
        return seen
