"""The plain reference, written to be read beside the equations."""

import math
from collections.abc import Sequence

import numpy as np

from logitproof.backends import numpy_operators as op
from logitproof.backends.base import Backend, Visit
from logitproof.formats.stored import Array
from logitproof.model.model import Model


class NumpyBackend(Backend):
    name = "numpy"
    editable = True
    has_cache = True
    has_cache_taps = True

    def __init__(self, model: Model, dtype: str = "float32") -> None:
        super().__init__(model)
        self._dtype = np.dtype(dtype)
        self._cache: dict[str, Array] = {}

    def reset(self) -> None:
        super().reset()
        self._cache.clear()

    def _forward(self, token_ids: Sequence[int], visit: Visit, wanted: frozenset[str], start: int | None) -> None:
        def tap(name: str, value: Array) -> Array:
            return visit(name, value.astype(self._dtype, copy=False)).astype(self._dtype, copy=False)

        spec = self.model.spec
        angles = op.rope_angles(np.arange(len(token_ids)) + (start or 0), spec.rope_base, spec.rope_factors)
        # NaN and infinity are results to report, not warnings to print.
        with np.errstate(all="ignore"):
            x = tap("embed", self.model.weights.lazy["embed"].rows(np.asarray(token_ids)))
            for layer in range(spec.layers):
                block = f"blk.{layer}."
                x = tap(block + "resid_mid", x + self._attention(tap, block, x, angles, cached=start is not None))
                x = tap(block + "resid_post", x + self._feed_forward(tap, block, x))
            self._linear(tap, "logits", self._norm(tap, "final_norm", x))

    def _attention(self, tap: Visit, block: str, x: Array, angles: Array, cached: bool) -> Array:
        spec = self.model.spec
        x = self._norm(tap, block + "attn_norm", x)
        q = self._linear(tap, block + "q", x)
        k = self._linear(tap, block + "k", x)
        v = self._linear(tap, block + "v", x)
        q = tap(block + "q_rope", op.rope(q, angles))
        k = tap(block + "k_rope", op.rope(k, angles))
        if cached:
            k = self._append(tap, block + "cache_k", k)
            v = self._append(tap, block + "cache_v", v)
        q = op.split_heads(q, spec.head_size)
        k = op.split_heads(k, spec.head_size)[list(spec.head_map)]
        v = op.split_heads(v, spec.head_size)[list(spec.head_map)]
        scores = q @ k.transpose(0, 2, 1) / math.sqrt(spec.head_size)
        scores = tap(block + "scores", op.mask_future(scores) if spec.causal else scores)
        probs = tap(block + "probs", op.softmax(scores))
        context = tap(block + "context", op.join_heads(probs @ v))
        return self._linear(tap, block + "attn_out", context)

    def _feed_forward(self, tap: Visit, block: str, x: Array) -> Array:
        x = self._norm(tap, block + "ffn_norm", x)
        gate = self._linear(tap, block + "gate", x)
        up = self._linear(tap, block + "up", x)
        act = tap(block + "act", op.silu(gate) * up)
        return self._linear(tap, block + "ffn_out", act)

    def _norm(self, tap: Visit, name: str, x: Array) -> Array:
        return tap(name, op.rms_norm(x, self.model.weights[name], self.model.spec.norm_epsilon))

    def _linear(self, tap: Visit, name: str, x: Array) -> Array:
        weights = self.model.weights
        y = op.product(x, weights[name])
        return tap(name, y + weights[name + ".bias"] if name + ".bias" in weights else y)

    def _append(self, tap: Visit, name: str, rows: Array) -> Array:
        self._cache[name] = tap(name, np.concatenate([self._cache.get(name, rows[:0]), rows]))
        return self._cache[name]
