"""A family: how one kind of model maps to a Spec and to weight names, in both directions."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from logitproof.families.decoder.settings import Spec
from logitproof.formats.stored import Array
from logitproof.graph.taps import expert_of, layer_of, role_of

Names = Mapping[str, tuple[str, str]]

_QKV_STEMS = {"attn_qkv", "attn_q"}
# How transformers holds the experts in memory, and saves them on request.
_FUSED_EXPERTS = {
    "router": "model.layers.{}.mlp.gate.weight",
    "gate": "model.layers.{}.mlp.experts.gate_up_proj",
    "up": "model.layers.{}.mlp.experts.gate_up_proj",
    "ffn_out": "model.layers.{}.mlp.experts.down_proj",
}


@dataclass(frozen=True, kw_only=True)
class Family:
    architecture: str
    """GGUF's `general.architecture`."""
    model_type: str
    """transformers' `model_type`."""
    names: Names
    """For each role, its module in the checkpoint and its tensor in GGUF. Roles that share a name are stacked.

    `{}` is the block and `{expert}` the expert. The roles decide whether there are Q and K norms, norms after each
    sublayer, and experts.
    """
    defaults: Mapping[str, Any]
    """The keys of `config.json` that transformers reads for this family besides the sizes, and its defaults."""
    inert_keys: tuple[str, ...] = ()
    """Keys that published checkpoints carry and that transformers does not read."""
    variant_keys: tuple[str, ...] = ()
    """Keys that transformers reads and the reference does not. A model that sets one has no native reference."""
    always_biased: frozenset[str] = frozenset()
    adjacent_rope: bool = False
    """Whether GGUF stores Q and K for rotating neighbours, where the source rotates the two halves."""
    norm_offset: float = 0.0
    """What the source adds to a stored norm weight. GGUF stores the sum."""
    scales_embedding: bool = False
    local_period: int = 0
    """Each block whose number is a multiple of this, counting from 1, has no window."""
    llamacpp_keys: frozenset[str] = frozenset()
    """The GGUF keys that llama.cpp reads for this architecture, of those that it does not read for all."""
    ignored_keys: frozenset[str] = frozenset()
    """GGUF keys for settings that transformers has for this architecture's families, and that llama.cpp ignores."""
    gguf_defaults: Mapping[str, float] = field(default_factory=dict)
    """What llama.cpp assumes for this architecture's absent keys."""
    scaled_by_width_at: int | None = None
    """With this many blocks, llama.cpp takes the attention scale from width / heads."""
    rope_tables: tuple[str, ...] = ()
    """The tensors of RoPE factors that llama.cpp loads for this architecture."""

    @property
    def has_experts(self) -> bool:
        return "router" in self.names

    def laid_out_as(self, tensors: Collection[str]) -> "Family":
        """With the GGUF names of a file that fuses tensors which the family keeps apart, or the reverse."""
        stems = {name.split(".")[2] for name in tensors if name.startswith("blk.0.")}
        chosen = {role: "attn_qkv" if "attn_qkv" in stems else f"attn_{role}" for role in "qkv" if stems & _QKV_STEMS}
        if "ffn_gate_up_exps" in stems and self.has_experts:
            chosen |= dict.fromkeys(("gate", "up"), "ffn_gate_up_exps")
        names = {role: (self.names[role][0], f"blk.{{}}.{stem}") for role, stem in chosen.items()}
        return replace(self, names={**self.names, **names})

    def structure(self, width: int) -> dict[str, Any]:
        """The fields of a Spec that no file can change."""
        return {
            "qk_norm": "q_norm" in self.names,
            "post_norms": "attn_proj" in self.names,
            "embed_scale": float(np.float32(width**0.5)) if self.scales_embedding else 1.0,
        }

    def module(self, weight: str) -> str:
        return self._stem(weight, 0)

    def checkpoint_name(self, weight: str) -> str:
        return self._stem(weight, 0) + _suffix(weight)

    def parameter_name(self, weight: str) -> str:
        fused = _FUSED_EXPERTS.get(role_of(weight)) if self.has_experts else None
        return fused.format(layer_of(weight)) if fused else self.checkpoint_name(weight)

    def gguf_name(self, weight: str) -> str:
        return self._stem(weight, 1) + _suffix(weight)

    def gguf_order(self, spec: Spec, role: str) -> Array | None:
        """Where GGUF keeps each source row of a weight, and llama.cpp each column of a tap."""
        heads = {"q": spec.heads, "k": spec.kv_heads}.get(role.removesuffix("_rope").removeprefix("cache_"))
        if heads is None or not self.adjacent_rope:
            return None
        return np.arange(heads * spec.head_size).reshape(heads, -1, 2).swapaxes(1, 2).ravel()

    def _stem(self, weight: str, side: int) -> str:
        return self.names[role_of(weight)][side].format(layer_of(weight), expert=expert_of(weight))


def block_names(**roles: tuple[str, str]) -> Names:
    return {role: (f"model.layers.{{}}.{module}", f"blk.{{}}.{tensor}") for role, (module, tensor) in roles.items()}


def _suffix(weight: str) -> str:
    return ".bias" if weight.endswith(".bias") else ".weight"
