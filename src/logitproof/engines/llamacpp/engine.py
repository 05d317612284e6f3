"""llama.cpp on a GGUF of any architecture, where it shows the nodes of its graph."""

import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import partial

import numpy as np

from logitproof.engines.any_family.values import ShownValues, Spool, token_axis, token_rows
from logitproof.engines.engine import AnyFamilyEngine, Trial
from logitproof.engines.feeds import LONG_PROMPT, Feed, calls_of, logit_rows
from logitproof.engines.llamacpp.build import Build
from logitproof.engines.llamacpp.node import EVERY_VALUE, VALUE, NodeKey
from logitproof.engines.llamacpp.runner import Runner, usual_feeds
from logitproof.engines.llamacpp.trial import try_in_process
from logitproof.errors import EngineError
from logitproof.formats.stored import Array
from logitproof.formats.traces import CacheType
from logitproof.model.model import ModelFiles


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

    def show_values(self, token_ids: Sequence[int], feed: Feed, names: Collection[str] | None) -> ShownValues:
        tokens, extent, spool = len(token_ids), self.model.extent, Spool()
        is_long = tokens > LONG_PROMPT and self._result == "logits"
        feed = replace(feed, chunks=feed.chunks or (calls_of(tokens, extent.vocab_size) if is_long else (tokens,)))
        rows = np.array(feed.outputs) if feed.outputs else logit_rows(tokens, extent.vocab_size) if is_long else None
        used = self.runner.file.metadata.get(f"{self.runner.file.architecture}.expert_used_count")
        counts_experts = type(used) is int and not feed.beside and bool(names or names is None)
        routers = {f"ffn_moe_argsort-{layer}": layer for layer in range(extent.layers) if counts_experts}
        experts: dict[int, tuple[int, list[int]]] = {}
        keys = [EVERY_VALUE] if names is None else [(name, VALUE) for name in names if name in self._axes]

        def take(count: int, key: NodeKey, values: Array, _: object) -> None:
            name, kind = key
            if kind is None:
                chosen = experts.setdefault(routers[name], (values.shape[-1], []))[1]
                chosen += values[..., :used].ravel().tolist()
            elif names is None and (axis := token_axis(values.shape, count)) is not None:
                self._axes[name] = axis
                # The logits are asked for apart, and one more copy of them would be the largest value of all.
                if values.shape[-1] != extent.vocab_size:
                    spool.add(name, token_rows(values, axis))
            elif names is not None and values.size:
                spool.add(name, _own_rows(values, self._axes[name], count, beside=feed.beside))

        watched = [*keys, *((label, None) for label in routers)]
        result = self.runner.feed(token_ids, feed, lambda count: (watched, partial(take, count)), rows)
        assert result is not None
        for name in [name for name, count in spool.rows.items() if count not in (tokens, len(feed.outputs) or tokens)]:
            spool.drop(name)
        spool.add(self._result, result)
        rounding = self.runner.rounding(feed)
        return ShownValues(values=spool, rounding=rounding, output_rows=rows, is_complete=True, experts=experts)

    def close(self) -> None:
        self.runner.close()


def _own_rows(values: Array, axis: int, count: int, *, beside: bool) -> Array:
    """Returns our sequence's rows of a node. Beside another one they are its second half, or else cannot be told."""
    if not beside:
        return token_rows(values, axis)
    return values.reshape(count, -1)[count // 2 :] if math.prod(values.shape[: axis + 1]) == count else values[:0, 0, 0]
