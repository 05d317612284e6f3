"""llama.cpp on a GGUF of any architecture, where it shows the nodes of its graph."""

import math
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from contextlib import closing, suppress
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from logitproof.engines.any_family.values import ShownValues, StreamedValues, token_axis, token_rows
from logitproof.engines.engine import AnyFamilyEngine, Trial
from logitproof.engines.executor import batches
from logitproof.engines.feeds import PIECE_VALUES, Feed, calls_of, judged_rows, takes_one_call
from logitproof.engines.handing_over import handed_over
from logitproof.engines.llamacpp.build import Build
from logitproof.engines.llamacpp.node import EVERY_VALUE, VALUE, NodeKey
from logitproof.engines.llamacpp.runner import Runner, usual_feeds
from logitproof.engines.llamacpp.trial import try_in_process
from logitproof.engines.spool import Spool
from logitproof.errors import EngineError
from logitproof.formats.stored import Array
from logitproof.formats.traces import CacheType
from logitproof.model.model import ModelFiles

_VALUES_AHEAD = 16


class LlamaCppEngine(AnyFamilyEngine):
    name = "llamacpp"
    is_llamacpp = True
    _context_shift = False

    def __init__(self, model: ModelFiles, cache_type: CacheType, flash_attention: bool, build: Build | None) -> None:
        self.model, self.runner = model, Runner(model, cache_type, flash_attention, build)
        self.rounding = self.runner.rounding()
        self.takes_keys, self._result = build is None, "logits"
        self._axes: dict[str, int] = {}
        """The axis that counts the tokens, in each node that has one."""
        self._widths: dict[str, int] = {}
        if build:
            self.description = [f"The build runs on {' and '.join(self.runner.gpus) or 'the CPU'}."]

    def start(self) -> None:
        self.runner.start()

    def on(self, model: ModelFiles) -> "LlamaCppEngine":
        return LlamaCppEngine(model, self.rounding.cache_type, self.rounding.flash_attention, self.runner.build)

    def trial(self) -> Trial | None:
        with suppress(EngineError):
            return try_in_process(self.runner.file, self.runner.build, loaded=self.runner.start())
        return None

    def feeds(self, tokens: int) -> list[Feed]:
        return usual_feeds(tokens, has_cache=self._result == "logits", with_shift=False)

    def limits(self) -> list[str]:
        others = "Kernels and cache types of llama.cpp that these runs did not use"
        return [f"{others}." if self._context_shift else f"{others}, and a context shift."]

    def logits(self, token_ids: Sequence[int]) -> Array:
        return self.runner.logits(token_ids)

    def pool(self, kind: str) -> None:
        self._result = "pooled"
        self.runner.pool(kind, has_logits=False)

    def with_keys(self, keys: Mapping[str, bool | int | float | str]) -> "LlamaCppEngine":
        self.close()
        other = copy(self)
        other.runner = copy(self.runner)
        other.runner.overrides = keys
        return other

    def show_values(
        self, token_ids: Sequence[int], feed: Feed, names: Collection[str] | None, *, once: bool = False
    ) -> ShownValues:
        tokens, vocab_size = len(token_ids), self.model.extent.vocab_size
        is_whole = self._result == "pooled" or takes_one_call(tokens, vocab_size)
        feed = replace(feed, chunks=feed.chunks or ((tokens,) if is_whole else calls_of(tokens, vocab_size)))
        rows = np.array(feed.outputs) if feed.outputs else None if is_whole else judged_rows(tokens, vocab_size)
        experts: dict[int, tuple[int, list[int]]] = {}
        run = partial(self._run_showing, token_ids, feed, rows, experts)
        facts: Any = {"rounding": self.runner.rounding(feed), "output_rows": rows, "experts": experts}

        def record(names: Collection[str] | None) -> Spool:
            run(names, (spool := Spool()).add)
            for name, count in list(spool.rows.items()):
                if name != self._result and count not in (tokens, len(feed.outputs) or tokens):
                    spool.drop(name)
            return spool

        def in_pieces(names: Collection[str]) -> Generator[tuple[str, Array]]:
            """Several calls each go through all blocks, so the engine runs again for each piece that fits on disk."""
            ordered = [name for name in self._widths if name in names]
            for piece in batches(ordered, lambda name: tokens * self._widths[name], PIECE_VALUES) or [[]]:
                with closing(record(piece)) as spool:
                    yield from ((name, spool[name]) for name in piece if name in spool)
                    if piece[-1:] == ordered[-1:]:
                        yield from ((self._result, part) for part in spool.parts(self._result))

        if not once or names is None:
            return ShownValues(values=record(names), is_complete=True, **facts)
        arriving = handed_over(partial(run, names), _VALUES_AHEAD) if len(feed.chunks) == 1 else in_pieces(names)
        return StreamedValues(
            values={}, arriving=arriving, order=[*self._widths, self._result], is_complete=True, **facts
        )

    def _run_showing(
        self,
        token_ids: Sequence[int],
        feed: Feed,
        rows: Array | None,
        experts: dict[int, tuple[int, list[int]]],
        names: Collection[str] | None,
        show: Callable[[str, Array], object],
    ) -> None:
        """Shows each call's rows of the named nodes and of the result, and adds the chosen experts to `experts`."""
        file, extent = self.runner.file, self.model.extent
        used = file.metadata.get(f"{file.architecture}.expert_used_count")
        counts_experts = type(used) is int and not feed.beside and bool(names or names is None)
        routers = {f"ffn_moe_argsort-{layer}": layer for layer in range(extent.layers) if counts_experts}
        keys = [EVERY_VALUE] if names is None else [(name, VALUE) for name in names if name in self._axes]

        def take(count: int, key: NodeKey, values: Array, _: object) -> None:
            name, kind = key
            if kind is None:
                experts.setdefault(routers[name], (values.shape[-1], []))[1].extend(values[..., :used].ravel().tolist())
            elif names is not None:
                if values.size:
                    show(name, _own_rows(values, self._axes[name], count, beside=feed.beside))
            # The logits are asked for apart, and one more copy of them would be the largest value of all.
            elif (axis := token_axis(values.shape, count)) is not None and name.partition(" ")[0] != "result_output":
                self._axes[name], self._widths[name] = axis, values.size // count
                show(name, token_rows(values, axis))

        watched = [*keys, *((label, None) for label in routers)]
        for result in self.runner.calls(token_ids, feed, lambda count: (watched, partial(take, count)), rows):
            assert result is not None
            show(self._result, result)

    def close(self) -> None:
        self.runner.close()


def _own_rows(values: Array, axis: int, count: int, *, beside: bool) -> Array:
    """Returns our sequence's rows of a node. Beside another one they are its second half, or else cannot be told."""
    if not beside:
        return token_rows(values, axis)
    return values.reshape(count, -1)[count // 2 :] if math.prod(values.shape[: axis + 1]) == count else values[:0, 0, 0]
