"""The plain reference, written to be read beside the equations."""

import numpy as np

from logitproof.engines.base import Reference, Visit
from logitproof.formats.stored import Array
from logitproof.graph import numpy_ops as op
from logitproof.graph.taps import EMBED_STAGE
from logitproof.model.model import Model


class NumpyBackend(Reference):
    name = "numpy"
    has_cache = True
    has_cache_taps = True

    def __init__(self, model: Model, dtype: str = "float32") -> None:
        super().__init__(model)
        self._dtype = np.dtype(dtype)
        self._cache: dict[str, Array] = {}

    def reset(self) -> None:
        super().reset()
        self._cache.clear()

    def run_stage(self, stage: int, entering: Array, visit: Visit, start: int | None = None) -> Array:
        def tap(name: str, value: Array) -> Array:
            return visit(name, value.astype(self._dtype, copy=False)).astype(self._dtype, copy=False)

        spec = self.model.spec
        # NaN and infinity are results to report, not warnings to print.
        with np.errstate(all="ignore"):
            if stage == EMBED_STAGE:
                return tap("embed", self.model.weights.lazy["embed"].rows(entering) * spec.embed_scale)
            x, block = entering.astype(self._dtype, copy=False), f"blk.{stage}."
            if stage == spec.layers:
                logits = self._linear("logits", tap("final_norm", self._norm("final_norm", x)))
                return tap("logits", op.soft_cap(logits, spec.logit_cap))
            x = tap(block + "resid_mid", x + self._attention(tap, stage, x, start))
            normed = tap(block + "ffn_norm", self._norm(block + "ffn_norm", x))
            feed_forward = self._experts if spec.experts else self._feed_forward
            return tap(block + "resid_post", x + feed_forward(tap, block, normed))

    def _attention(self, tap: Visit, layer: int, x: Array, start: int | None) -> Array:
        spec, block = self.model.spec, f"blk.{layer}."
        x = tap(block + "attn_norm", self._norm(block + "attn_norm", x))
        q, k, v = (tap(block + role, self._linear(block + role, x)) for role in "qkv")
        if spec.qk_norm:
            q = tap(block + "q_norm", self._norm(block + "q_norm", q))
            k = tap(block + "k_norm", self._norm(block + "k_norm", k))
        rotary, positions = spec.rotary_at(layer), np.arange(len(x)) + (start or 0)
        angles = op.rope_angles(positions, rotary.base, rotary.factors_for(positions[-1] + 1))
        q = tap(block + "q_rope", op.rope(q, angles, spec.head_size, rotary.magnitude))
        k = tap(block + "k_rope", op.rope(k, angles, spec.head_size, rotary.magnitude))
        if start is not None:
            k = self._append(tap, block + "cache_k", k, start)
            v = self._append(tap, block + "cache_v", v, start)
        q = op.split_heads(q, spec.head_size)
        k = op.split_heads(k, spec.head_size)[list(spec.head_map)]
        v = op.split_heads(v, spec.head_size)[list(spec.head_map)]
        scores = op.soft_cap(q @ k.transpose(0, 2, 1) * spec.attention_scale, spec.score_cap)
        if window := spec.window_at(layer):
            scores = op.mask_distant(scores, window)
        scores = tap(block + "scores", op.mask_future(scores) if spec.causal else scores)
        probs = tap(block + "probs", op.softmax(scores))
        return self._project_out(tap, block + "attn", tap(block + "context", op.join_heads(probs @ v)))

    def _feed_forward(self, tap: Visit, block: str, x: Array) -> Array:
        gate, up = (tap(block + role, self._linear(block + role, x)) for role in ("gate", "up"))
        return self._project_out(tap, block + "ffn", tap(block + "act", self._activate(gate) * up))

    def _experts(self, tap: Visit, block: str, x: Array) -> Array:
        spec = self.model.spec
        router = tap(block + "router", self._linear(block + "router", x))
        shares = op.softmax(router) if spec.gating == "softmax" else op.sigmoid(router)
        routing, chosen = np.zeros_like(shares), op.largest(router, spec.experts_used)
        np.put_along_axis(routing, chosen, np.take_along_axis(shares, chosen, axis=1), axis=1)
        routing = tap(
            block + "routing", routing / (routing.sum(axis=1, keepdims=True) if spec.routing_normalized else 1)
        )
        chosen = op.largest(routing, spec.experts_used)

        def through_experts(role: str, rows: Array, width: int) -> Array:
            """`rows` and the result are `[tokens, chosen experts, width]`."""
            result = np.empty((*chosen.shape, width), x.dtype)
            for expert in np.unique(chosen):
                result[chosen == expert] = self._linear(f"{block}{role}.{expert}", rows[chosen == expert])
            return result

        copies = np.broadcast_to(x[:, None], (*chosen.shape, spec.width))
        gate, up = (
            tap(block + role, through_experts(role, copies, spec.ffn_width).reshape(len(x), -1))
            for role in ("gate", "up")
        )
        act = tap(block + "act", self._activate(gate) * up)
        outputs = through_experts("ffn_out", act.reshape(*chosen.shape, -1), spec.width)
        return tap(block + "ffn_out", (outputs * np.take_along_axis(routing, chosen, axis=1)[..., None]).sum(axis=1))

    def _activate(self, x: Array) -> Array:
        return {"silu": op.silu, "gelu_tanh": op.gelu_tanh, "gelu_erf": op.gelu_erf}[self.model.spec.activation](x)

    def _project_out(self, tap: Visit, sublayer: str, x: Array) -> Array:
        if not self.model.spec.post_norms:
            return tap(sublayer + "_out", self._linear(sublayer + "_out", x))
        x = tap(sublayer + "_proj", self._linear(sublayer + "_proj", x))
        return tap(sublayer + "_out", self._norm(sublayer + "_out", x))

    def _norm(self, name: str, x: Array) -> Array:
        """Over the whole row, or over each head where the gain is that short."""
        gain = self.model.weights[name]
        return op.rms_norm(x.reshape(-1, len(gain)), gain, self.model.spec.norm_epsilon).reshape(x.shape)

    def _linear(self, name: str, x: Array) -> Array:
        weights = self.model.weights
        parts = [op.product(x, slab) for slab in weights.slabs(name)]
        y = parts[0] if len(parts) == 1 else np.hstack(parts)
        return y + weights[name + ".bias"] if name + ".bias" in weights else y

    def _append(self, tap: Visit, name: str, rows: Array, start: int) -> Array:
        self._cache[name] = tap(name, np.concatenate([self._cache[name], rows]) if start else rows)
        return self._cache[name]
