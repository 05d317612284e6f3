"""llama.cpp on a GGUF of any architecture, where it shows the output of each block."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from logitproof.engines.engine import AnyFamilyEngine, BlockOutputs, Trial
from logitproof.engines.feeds import Feed
from logitproof.engines.llamacpp.build import Build
from logitproof.engines.llamacpp.node import NodeKey, Take
from logitproof.engines.llamacpp.runner import Runner, usual_feeds
from logitproof.engines.llamacpp.trial import try_in_process
from logitproof.errors import EngineError
from logitproof.formats.gguf_reader import ARCHITECTURE
from logitproof.formats.stored import Array
from logitproof.formats.traces import CacheType
from logitproof.graph.taps import tap_name
from logitproof.model.model import ModelFiles


class LlamaCppEngine(AnyFamilyEngine):
    name = "llamacpp"
    is_llamacpp = True
    _context_shift = False

    def __init__(self, model: ModelFiles, cache_type: CacheType, flash_attention: bool, build: Build | None) -> None:
        self.model, self.runner = model, Runner(model, cache_type, flash_attention, build)
        self.rounding = self.runner.rounding()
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
        return usual_feeds(tokens, has_cache=True, with_shift=False)

    def limits(self) -> list[str]:
        others = "Kernels and cache types of llama.cpp that these runs did not use"
        return [f"{others}." if self._context_shift else f"{others}, and a context shift."]

    def logits(self, token_ids: Sequence[int]) -> Array:
        return self.runner.logits(token_ids)

    def block_outputs(self, token_ids: Sequence[int], feed: Feed) -> BlockOutputs:
        layers, keys = range(self.model.extent.layers), self.runner.file.metadata
        used = keys.get(f"{keys[ARCHITECTURE]}.expert_used_count")
        taps = {f"l_out-{layer}": tap_name(layer, "resid_post") for layer in layers}
        routers = {f"ffn_moe_argsort-{layer}": layer for layer in layers if isinstance(used, int) and not feed.beside}
        calls: list[dict[str, Array]] = []
        experts: dict[int, tuple[int, list[int]]] = {}

        def watch(count: int) -> tuple[Collection[NodeKey], Take]:
            def take(key: NodeKey, values: Array, _: object) -> None:
                label, rows = key[0], values.reshape(-1, values.shape[-1])
                if label in routers:
                    experts[routers[label]] = rows.shape[1], rows[:, :used].ravel().tolist()
                elif len(rows) == count:
                    calls[-1][taps[label]] = rows[count // 2 :] if feed.beside else rows

            calls.append({})
            return [(label, None) for label in (*taps, *routers)], take

        logits = self.runner.feed(token_ids, replace(feed, chunks=feed.chunks or (len(token_ids),)), watch)
        assert logits is not None
        whole = [tap for tap in calls[0] if all(tap in each for each in calls)]
        shown = {tap: np.concatenate([each[tap] for each in calls]) for tap in whole}
        return BlockOutputs(shown | {"logits": logits}, self.runner.rounding(feed), experts)

    def close(self) -> None:
        self.runner.close()
