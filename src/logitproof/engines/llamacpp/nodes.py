"""Finds the taps among the nodes of llama.cpp's graph."""

from collections import defaultdict
from collections.abc import Callable, Collection

import numpy as np

from logitproof.formats.stored import Array
from logitproof.graph.taps import layer_of, role_of, tap_name
from logitproof.model.model import Model

Key = tuple[str, str | None]
"""A node's label or the weight that it uses, and its operation; None stands for any."""
Softmax = tuple[float, Array]

_LABELS: dict[str, Key] = {
    "q_rope": ("Qcur", "ROPE"),
    "k_rope": ("Kcur", "ROPE"),
    "probs": ("kq_soft_max", None),
    "context": ("kqv_out", None),
    "resid_post": ("l_out", None),
}
_CHOICE = "choice"


class TapFinder:
    """Turns the nodes of one decoded batch into taps, in the source's row order."""

    def __init__(
        self, model: Model, wanted: Collection[str], tokens: int, keys: int, show: Callable[[str, Array], None]
    ) -> None:
        self._model, self._tokens, self._keys, self._show = model, tokens, keys, show
        self._held: dict[str, Array] = {}
        needed = set(wanted) - {"logits"}
        for tap in wanted:
            role, layer = role_of(tap), layer_of(tap)
            if role == "scores":
                # The softmax node holds the scale and the mask that complete them.
                needed.add(tap_name(layer, "probs"))
            elif self._by_expert(role) or role == "routing":
                needed.add(tap_name(layer, _CHOICE))
        self.watched: dict[Key, list[str]] = defaultdict(list)
        for tap in needed:
            self.watched[self._key(tap)].append(tap)

    def take(self, key: Key, values: Array, softmax: Softmax | None) -> None:
        for tap in self.watched[key]:
            role = role_of(tap)
            if role in ("scores", _CHOICE):
                self._held[role] = values
            elif role == "probs":
                self._show_attention(tap, values, softmax)
            else:
                self._show(tap, self._columns(tap, values.reshape(self._tokens, -1)))

    def _show_attention(self, tap: str, probs: Array, softmax: Softmax | None) -> None:
        if softmax and (product := self._held.pop("scores", None)) is not None:
            scale, mask = softmax
            with np.errstate(all="ignore"):
                scores = product[..., : self._keys] * scale + mask[:, : self._tokens, : self._keys]
            self._show(tap_name(layer_of(tap), "scores"), scores)
        self._show(tap, probs[..., : self._keys])

    def _columns(self, tap: str, rows: Array) -> Array:
        model, role, spec = self._model, role_of(tap), self._model.spec
        if role == "routing" or self._by_expert(role):
            # llama.cpp keeps a token's experts in the order of their shares.
            chosen = self._held[_CHOICE][0, :, : spec.experts_used]
            if role != "routing":
                slots = rows.reshape(*chosen.shape, -1)
                return np.take_along_axis(slots, chosen.argsort(axis=1)[..., None], axis=1).reshape(rows.shape)
            routing = np.zeros((self._tokens, spec.experts), rows.dtype)
            np.put_along_axis(routing, chosen, rows, axis=1)
            return routing
        if tap in model.weights and rows.shape != spec.tap_shape(role, self._tokens):
            assert model.gguf
            part = model.weights.lazy[tap].stored
            first = (part.offset - model.gguf.tensors[part.name].offset) * part.row_count // part.nbytes
            rows = rows[:, first : first + part.row_count]
        order = model.family.gguf_order(spec, role)
        return rows if order is None else rows.take(order, axis=1)

    def _by_expert(self, role: str) -> bool:
        return bool(self._model.spec.experts) and role in ("gate", "up", "act")

    def _key(self, tap: str) -> Key:
        model, spec, role, layer = self._model, self._model.spec, role_of(tap), layer_of(tap)
        if role == "embed":
            return ("inp_scaled" if model.family.scales_embedding else "embd"), None
        if role == "resid_mid":
            return self._key(tap_name(layer, "attn_out"))[0], "ADD_TO_STREAM"
        if f"{tap}.bias" in model.weights:
            return model.family.gguf_name(f"{tap}.bias"), "ADD"
        if tap in model.weights:
            return model.family.gguf_name(tap), "MUL" if role in spec.norms else "MUL_MAT"
        if role in ("gate", "up"):
            return model.family.gguf_name(tap), "MUL_MAT_ID"
        labels = {
            # Only this architecture caps its scores.
            "scores": "kq_scaled_2" if "attn_logit_softcapping" in model.family.gguf_defaults else "kq",
            "act": "ffn_moe_swiglu" if spec.experts else "ffn_swiglu" if spec.activation == "silu" else "ffn_geglu",
            _CHOICE: "ffn_moe_argsort",
            "routing": "ffn_moe_weights_norm",
            "ffn_out": "ffn_moe_out",
        }
        label, operation = _LABELS.get(role) or (labels[role], None)
        return f"{label}-{layer}", operation
