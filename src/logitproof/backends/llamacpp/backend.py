"""llama.cpp on the CPU, with its graph's nodes shown as taps."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType

from logitproof.backends.base import Backend, Precision, Visit
from logitproof.backends.cores import usable_cores
from logitproof.backends.llamacpp.process import Worker, require_llamacpp
from logitproof.errors import InputError, LogitproofError
from logitproof.formats.stored import Array, block_size
from logitproof.model.model import Model
from logitproof.model.taps import PRODUCT_INPUTS, layer_of, role_of

CACHE_CAPACITY = 2048

# The node behind each tap. Names repeat, so some also need the operation.
_NODES: dict[str, tuple[str, str | None]] = {
    "embed": ("embd", None),
    "attn_norm": ("attn_norm", None),
    "q": ("Qcur", "RESHAPE"),
    "k": ("Kcur", "RESHAPE"),
    "v": ("Vcur", "RESHAPE"),
    "q_rope": ("Qcur", "ROPE"),
    "k_rope": ("Kcur", "ROPE"),
    "scores": ("kq", None),
    "probs": ("kq_soft_max", None),
    "context": ("kqv_out", None),
    "attn_out": ("attn_out", None),
    "resid_mid": ("ffn_inp", None),
    "ffn_norm": ("ffn_norm", None),
    "gate": ("ffn_gate", None),
    "up": ("ffn_up", None),
    "act": ("ffn_swiglu", None),
    "ffn_out": ("ffn_out", None),
    "resid_post": ("l_out", None),
    "final_norm": ("result_norm", None),
}
_FLOAT_PRECISION: dict[str, Precision] = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


class LlamaCppBackend(Backend):
    name = "llamacpp"
    has_cache = True
    taps_change_graph = True

    def __init__(self, model: Model, cache_type: str = "f32") -> None:
        super().__init__(model)
        require_llamacpp("the llamacpp backend")
        if model.gguf is None:
            raise InputError(f"{model.path}: llama.cpp runs GGUF files; make one with `logitproof convert`")
        self._cache_type = GGMLQuantizationType[cache_type.upper()]
        self.worker: Worker | None = None

    def precision(self, tap: str) -> Precision:
        """llama.cpp rounds a product's activations to a type that suits the weights, or the cache."""
        if role_of(tap) in ("scores", "context"):
            return _FLOAT_PRECISION[self._cache_type.name]
        if role_of(tap) not in PRODUCT_INPUTS:
            return "float32"
        stored = self.model.weights.lazy[tap].stored.type
        return _FLOAT_PRECISION.get(stored) or ("int8_block256" if block_size(stored) == 256 else "int8_block32")

    def close(self) -> None:
        super().close()
        if self.worker:
            self.worker.close()

    def _forward(self, token_ids: Sequence[int], visit: Visit, wanted: frozenset[str], start: int | None) -> None:
        keys = (start or 0) + len(token_ids)
        if start is not None and keys > CACHE_CAPACITY:
            raise InputError(f"the llamacpp backend caches at most {CACHE_CAPACITY} tokens")
        worker = self._running()
        if not start:
            self.reset()
            capacity = keys if start is None else min(CACHE_CAPACITY, self.model.spec.context_length)
            worker.call("empty_context", capacity, int(self._cache_type), usable_cores())
        # The softmax node holds the scale and the mask that complete the scores.
        needed = wanted | {tap.replace("scores", "probs") for tap in wanted}
        taps = {self._node(tap): tap for tap in needed - {"logits"}}
        unseen = set(needed)
        products: list[Array] = []

        def show(tap: str, values: Array) -> None:
            unseen.discard(tap)
            visit(tap, values)

        def on_node(item: tuple[str, str | None, Array, Any]) -> None:
            label, operation, values, softmax = item
            tap = label if label == "logits" else taps.get((label, operation)) or taps[label, None]
            if role_of(tap) == "scores":
                products.append(values[..., :keys])
            elif role_of(tap) == "probs":
                if products:
                    scale, mask = softmax
                    with np.errstate(all="ignore"):
                        show(
                            tap.replace("probs", "scores"),
                            products.pop() * scale + mask[:, : len(token_ids), :keys],
                        )
                show(tap, values[..., :keys])
            else:
                order = self.model.family.gguf_order(self.model.spec, role_of(tap))
                rows = values.reshape(len(token_ids), -1)
                show(tap, rows if order is None else rows.take(order, axis=1))

        worker.call("decode", [int(token) for token in token_ids], start or 0, set(taps), on_item=on_node)
        if unseen:
            raise LogitproofError(f"this build of llama.cpp has no node for {min(unseen)}; install the pinned one")

    def _node(self, tap: str) -> tuple[str, str | None]:
        label, operation = _NODES[role_of(tap)]
        if role_of(tap) in ("gate", "up") and f"{tap}.bias" in self.model.weights:
            label += "_b"
        return label if layer_of(tap) is None else f"{label}-{layer_of(tap)}", operation

    def _running(self) -> Worker:
        if self.worker is None or self.worker.closed:
            self.worker = Worker()
            self.worker.call("load", os.fsencode(self.model.path), False)
        return self.worker
