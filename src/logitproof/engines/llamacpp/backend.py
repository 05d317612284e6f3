"""llama.cpp on the CPU, with its graph's nodes shown as taps."""

from collections.abc import Sequence

from logitproof.engines.base import Backend, Precision, Visit
from logitproof.engines.ggml_rounding import ggml_precision
from logitproof.engines.llamacpp.nodes import Nodes, TapFinder
from logitproof.engines.llamacpp.runner import Runner
from logitproof.errors import InputError, LogitproofError
from logitproof.formats.stored import Array
from logitproof.graph.operators import Pool
from logitproof.model.model import NativeModel

CACHE_CAPACITY = 2048


class LlamaCppBackend(Backend):
    name = "llamacpp"
    has_cache = True
    taps_change_graph = True

    def __init__(self, model: NativeModel, cache_type: str = "f32") -> None:
        super().__init__(model)
        self.runner, self._nodes = Runner(model, cache_type), Nodes(model)
        if "pooled" in model.graph:
            self.runner.pool(model.graph.ops(Pool)["pooled"].kind, has_logits="logits" in model.graph)

    def taps(self, cached: bool = False) -> tuple[str, ...]:
        return (*self._nodes.keys, self.model.graph.output)

    def precision(self, tap: str) -> Precision:
        return ggml_precision(self.model, tap, self.runner.cache_type.name)

    def close(self) -> None:
        super().close()
        self.runner.close()

    def _forward(self, token_ids: Sequence[int], visit: Visit, wanted: frozenset[str], start: int | None) -> None:
        keys = (start or 0) + len(token_ids)
        if start is not None and keys > CACHE_CAPACITY:
            raise InputError(f"the llamacpp backend caches at most {CACHE_CAPACITY} tokens")
        if not start:
            self.reset()
            self.runner.empty_context(keys if start is None else min(CACHE_CAPACITY, self.model.extent.context_length))
        unseen = set(wanted)

        def show(tap: str, values: Array) -> None:
            unseen.discard(tap)
            visit(tap, values)

        finder = TapFinder(self._nodes, wanted, len(token_ids), keys, show)
        show(self.model.graph.output, self.runner.decode(token_ids, start or 0, finder.watched, finder.take))
        if unseen:
            raise LogitproofError(f"this build of llama.cpp has no node for {min(unseen)}; install the pinned one")
