"""The text model of Gemma 4.

The blocks with a window and those without have heads of their own size. The last blocks may use the keys and values
of earlier ones. Some models give each block an embedding of its own, and others have experts beside the FFN.
"""

import re
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from logitproof.families import gguf_keys as gguf
from logitproof.families.experts import EXPERT_WIDTH, WithExperts, counts_experts
from logitproof.families.gemma import Gemma3
from logitproof.families.limits import Count, CountOrZero, Positive, Size, SizeOrZero
from logitproof.families.places import FFN, OUTSIDE, ROUTER
from logitproof.families.rope import read_rope
from logitproof.families.rope_config import GLOBAL, LOCAL, head_rope
from logitproof.families.settings import config_key, fixed, key, override
from logitproof.families.tensor_map import Place
from logitproof.families.tiny import TinySizes
from logitproof.formats.stored import Array
from logitproof.graph.builder import Builder, Tap
from logitproof.graph.graph import Graph
from logitproof.graph.operators import Columns, Embed, Scale, Unembed
from logitproof.graph.rope import Rope, single
from logitproof.graph.taps import TOKENS, layer_of
from logitproof.layers.attention import attend, grouped_heads, head_problem
from logitproof.layers.ffn import ffn, routed_experts, routing
from logitproof.layers.residual import project, write

_OF_KEYS_AND_VALUES = re.compile(r"(?:blk|model\.layers)\.(\d{1,4})\.(?:self_attn\.|attn_)[kv](?:_proj|_norm)?\.weight")
_USUAL_ROPES: dict[str, dict[str, Any]] = {
    LOCAL: {"rope_type": "default", "rope_theta": 1e4},
    GLOBAL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


def _config_local_layers(model: "Gemma4") -> frozenset[int]:
    local = model.all_but_every(6) if model.layer_types is None else model.layers_of_type(model.layer_types, LOCAL)
    # transformers gives the last block no window, whatever the config says.
    return local - {model.layers - 1}


def _read_local_layers(model: "Gemma4") -> frozenset[int]:
    if (local := model.keys.flagged_blocks(gguf.PATTERN)) is None:
        raise model.keys.error(gguf.PATTERN, "expected a flag for each block")
    return local


def _config_heads(model: "Gemma4", layer: int) -> tuple[int, int]:
    """Returns the size of a block's heads, and its number of key heads."""
    size = kv_heads = None
    if model.per_layer_config is not None:
        own = model.per_layer_config.get(layer, {})
        size, kv_heads = own.get("head_dim"), own.get("num_key_value_heads")
    elif layer not in model.local_layers:
        size, kv_heads = model.global_head_dim, model.num_global_key_value_heads if model.values_from_keys else None
    return size or model.head_dim, kv_heads or model.kv_heads


def _config_head_size(model: "Gemma4", *, local: bool) -> int:
    sizes = {_config_heads(model, x)[0] for x in range(model.layers) if (x in model.local_layers) == local}
    if len(sizes) > 1:
        raise model.variant("blocks of one type have heads of two sizes")
    return sizes.pop() if sizes else model.head_size


def _config_rope(model: "Gemma4", kind: str, size: int) -> Rope:
    if kind == LOCAL and not model.local_layers:
        return model.rope.unscaled()
    given = (model.rope_parameters or _USUAL_ROPES).get(kind, {})
    return head_rope(model.config, given, size, rope_theta=_USUAL_ROPES[kind]["rope_theta"])


def _read_rope(model: "Gemma4") -> Rope:
    rope = read_rope(model.keys, model.head_size, model.context_length)
    if rope.yarn or rope.magnitude != 1:
        raise model.variant("RoPE has YaRN or a magnitude")
    return rope


def _read_local_rope(model: "Gemma4") -> Rope:
    base = model.keys.get(gguf.LOCAL_BASE, Positive, absent=1e4)
    return Rope(base=base, factors=(1.0,) * (model.local_head_size // 2))


def _config_ffn_widths(model: "Gemma4") -> tuple[int, ...]:
    shared = 2 * model.ffn_width if model.use_double_wide_mlp else model.ffn_width
    return tuple(model.ffn_width if layer < model.own_kv_layers else shared for layer in range(model.layers))


def _has_only_local_values(model: "Gemma4") -> bool:
    names = (name for name in model.keys.file.tensors if re.fullmatch(r".*\.attn_(qk)?v\.weight", name))
    return set(map(layer_of, names)) <= model.local_layers


def _one_or_each(values: tuple[int, ...]) -> int | tuple[int, ...]:
    return values if len(set(values)) > 1 else values[0]


class Gemma4(WithExperts):
    architecture, model_type, wrappers = "gemma4", "gemma4_text", ["gemma4"]
    defaults = {"vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216, "max_position_embeddings": 131072}
    defaults |= {"num_hidden_layers": 30, "num_attention_heads": 8, "num_key_value_heads": 4}
    inert_keys, variant_keys = ["expert_intermediate_size"], ["attention_bias"]
    outside = {
        **OUTSIDE,
        "embed_layers": ("model.embed_tokens_per_layer", "per_layer_token_embd"),
        "embed_proj": ("model.per_layer_model_projection", "per_layer_model_proj"),
        "embed_proj_norm": ("model.per_layer_projection_norm", "per_layer_proj_norm"),
    }
    block = {
        **Gemma3.block,
        "layer_gate": ("per_layer_input_gate", "inp_gate"),
        "layer_proj": ("per_layer_projection", "proj"),
        "layer_out": ("post_per_layer_input_norm", "post_norm"),
        "resid_post": (Place("layer_scalar", suffix=False), "layer_output_scale"),
    }
    expert_block = {
        **{f"shared_{role}": FFN[role] for role in ("gate", "up")},
        "shared_proj": FFN["ffn_out"],
        "shared_out": ("post_feedforward_layernorm_1", "post_ffw_norm_1"),
        "router_norm": (Place("router.scale", suffix=False), Place("ffn_gate_inp.scale", suffix=False)),
        "router": ("router.proj", ROUTER),
        "experts_norm": ("pre_feedforward_layernorm_2", "pre_ffw_norm_2"),
        **{
            role: (
                Place("experts.gate_up_proj", suffix=False),
                Place("ffn_gate_up_exps", otherwise=Place(f"ffn_{role}_exps")),
            )
            for role in ("gate", "up")
        },
        "shares": (Place("router.per_expert_scale", suffix=False), Place("ffn_down_exps.scale", suffix=False)),
        "routed_proj": (Place("experts.down_proj", suffix=False), "ffn_down_exps"),
        "routed_out": ("post_feedforward_layernorm_2", "post_ffw_norm_2"),
    }
    rope_tables = (gguf.ROPE_FACTORS,)
    llamacpp_labels = {
        "embed": "inp_scaled",
        "embed_layers": "inp_per_layer_selected",
        "embed_per_layer": "inp_per_layer",
    }
    llamacpp_labels |= {"v_norm": "Vcur_normed", "shares": ""}

    head_dim: Count = config_key(256)
    global_head_dim: Count = config_key(512)
    num_global_key_value_heads: Count | None = config_key(None)
    per_layer_config: dict[int, dict[Literal["head_dim", "num_key_value_heads"], Count | None]] | None = config_key(
        None
    )
    rope_parameters: dict[str, Any] | None = config_key(None)
    layer_types: list[Literal["sliding_attention", "full_attention"]] | None = config_key(None)
    use_bidirectional_attention: Literal["vision"] | None = config_key(None)
    use_double_wide_mlp: bool = config_key(False)
    vocab_size_per_layer_input: Size = config_key(262144)

    tied_head = override(default=True)
    activation = key("hidden_activation", default="gelu_pytorch_tanh")
    attention_scale = 1.0
    ffn_width = override(gguf=None)
    ffn_widths: tuple[Size, ...] = key(
        _config_ffn_widths, gguf.FFN_WIDTH, write=lambda model: _one_or_each(model.ffn_widths)
    )
    kv_heads = override(gguf=None)
    block_kv_heads: tuple[Count, ...] = key(
        lambda model: tuple(_config_heads(model, layer)[1] for layer in range(model.layers)),
        gguf.KV_HEADS,
        absent=lambda model: model.heads,
        write=lambda model: _one_or_each(model.block_kv_heads),
    )
    head_size = key(lambda model: _config_head_size(model, local=False), gguf.KEY_LENGTH)
    value_size = override(needed=True)
    rotated_size: int = fixed(gguf.ROTATED, lambda model: model.head_size)
    local_head_size: Count = key(lambda model: _config_head_size(model, local=True), f"{gguf.KEY_LENGTH}_swa")
    local_value_size: int = fixed(f"{gguf.VALUE_LENGTH}_swa", lambda model: model.local_head_size, needed=True)
    local_rotated_size: int = fixed(f"{gguf.ROTATED}_swa", lambda model: model.local_head_size, needed=True)
    rope: Rope = key(
        lambda model: _config_rope(model, GLOBAL, model.head_size),
        gguf.ROPE_BASE,
        read=_read_rope,
        write=lambda model: model.rope.base,
    )
    local_rope: Rope = key(
        lambda model: _config_rope(model, LOCAL, model.local_head_size),
        gguf.LOCAL_BASE,
        read=_read_local_rope,
        write=lambda model: model.local_rope.base,
    )
    window: Size = key("sliding_window", gguf.WINDOW, default=512)
    local_layers: frozenset[int] = key(
        _config_local_layers, gguf.PATTERN, read=_read_local_layers, write=lambda model: model.flags(model.local_layers)
    )
    shared_kv_layers: SizeOrZero = key("num_kv_shared_layers", "attention.shared_kv_layers", default=0, zero=0)
    own_kv_layers: int = key(default=lambda model: model.layers - model.shared_kv_layers)
    values_from_keys: bool = key("attention_k_eq_v", default=False, absent=_has_only_local_values)
    """If this is set, the blocks without a window have no V, and take K before its norm instead."""
    layer_embed_width: CountOrZero = key(
        "hidden_size_per_layer_input", "embedding_length_per_layer_input", default=256, null=0, zero=0, needed=True
    )
    # llama.cpp caps the logits unless the file says 0.
    logit_cap: Positive | None = key(
        "final_logit_softcapping",
        gguf.LOGIT_CAP,
        null=None,
        absent=30.0,
        zero=None,
        write=lambda model: model.logit_cap or 0.0,
    )
    has_experts = key(
        "enable_moe_block",
        default=False,
        absent=lambda model: bool(model.keys.get(EXPERT_WIDTH, Size, zero=0)) and counts_experts(model),
    )
    expert_count = override(hf="num_experts")
    experts_used = override(hf="top_k_experts")

    def check(self) -> None:
        super().check()
        for size in (self.head_size, self.local_head_size):
            self.refuse(head_problem(1, 1, size, size), gguf.HEADS)
        if not all(self.block_kv_heads + self.ffn_widths):
            raise self.variant("a block has no key heads or no FFN")
        if self.is_from_config and self.layer_embed_width and self.vocab_size_per_layer_input != self.vocab_size:
            raise self.variant("vocab_size_per_layer_input is not vocab_size")
        # llama.cpp and transformers agree on whose keys are shared only in this case.
        local, other = self.own_kv_layers - 2, self.own_kv_layers - 1
        if self.shared_kv_layers and (local not in self.local_layers or other in self.local_layers):
            raise self.variant("the last two blocks that make keys are not one with a window and then one without")

    def gguf_tables(self) -> dict[str, Array]:
        return {gguf.ROPE_FACTORS: np.array(self.rope.factors, np.float32)}

    def is_idle(self, name: str) -> bool:
        """The blocks that use earlier keys and values were published with weights for their own."""
        found = _OF_KEYS_AND_VALUES.fullmatch(name)
        return self.own_kv_layers <= int(found[1]) < self.layers if found else super().is_idle(name)

    def kv_heads_in(self, layer: int) -> int:
        return self.block_kv_heads[layer]

    def window_in(self, layer: int) -> int | None:
        return self.window if layer in self.local_layers else None

    def build(self, g: Builder) -> Graph:
        stream = g.embed(single(self.width**0.5))
        layer_inputs = self.layer_inputs(g, stream) if self.layer_embed_width else None
        latest: dict[bool, tuple[Tap, Tap]] = {}
        for layer in g.blocks():
            stream = write(g, "attn", stream, self.mix(g, g.norm("attn_norm", stream, self.norm), layer, latest))
            stream = write(g, "ffn", stream, self.feed(g, stream, layer), role="resid_ffn")
            if layer_inputs:
                size = self.layer_embed_width
                gate = g.linear("layer_gate", stream, size)
                own = g.step(
                    "layer_input", Columns(chosen=tuple(range(layer * size, (layer + 1) * size))), layer_inputs
                )
                added = g.linear("layer_proj", g.step("layer_act", self.activate, gate, own), self.width)
                stream = g.add("resid_layer", stream, g.part(None, g.norm("layer_out", added, self.norm)))
            stream = g.step("resid_post", Scale(), stream, weights={"": (1,)})
        return g.finish(stream, self.norm, Unembed(cap=self.logit_cap))

    def layer_inputs(self, g: Builder, stream: Tap) -> Tap:
        """Returns all blocks' own embeddings, side by side."""
        size, width = self.layer_embed_width, self.layers * self.layer_embed_width
        rows = g.step("embed_layers", Embed(scale=single(size**0.5)), TOKENS, weights={"": (self.vocab_size, width)})
        projected = g.linear("embed_proj", stream, width)
        projected = g.step("embed_proj_scaled", Scale(factor=single(self.width**-0.5)), projected)
        both = g.add("embed_sum", g.norm("embed_proj_norm", projected, self.norm, size), rows)
        return g.step("embed_per_layer", Scale(factor=single(0.5**0.5)), both)

    def mix(self, g: Builder, x: Tap, layer: int, latest: dict[bool, tuple[Tap, Tap]]) -> Tap:
        """`latest` holds the last keys and values that were made, by whether their block has a window."""
        is_local, norm = layer in self.local_layers, self.norm
        rope = self.local_rope if is_local else self.rope
        size = rope.head_size
        q = g.step("q_rope", rope, g.norm("q_norm", g.linear("q", x, self.heads * size), norm, size))
        if layer < self.own_kv_layers:
            k = g.linear("k", x, self.kv_heads_in(layer) * size)
            v = g.linear("v", x, g.widths[k]) if is_local or not self.values_from_keys else k
            k = g.step("k_rope", rope, g.norm("k_norm", k, norm, size))
            latest[is_local] = k, g.step("v_norm", replace(norm, size=size), v)
        k, v = latest[is_local]
        scores = replace(self.scores_in(layer), head_size=size, head_map=grouped_heads(self.heads, g.widths[k] // size))
        return project(g, "attn", g.part("head", attend(g, "context", scores, q, k, v, size), self.heads), norm)

    def feed(self, g: Builder, stream: Tap, layer: int) -> Tap:
        x, units, norm = g.norm("ffn_norm", stream, self.norm), self.ffn_widths[layer], self.norm
        if not self.has_experts:
            return project(g, "ffn", ffn(g, x, units, self.activate), norm)
        shared = g.linear("shared_proj", ffn(g, x, units, self.activate, "shared_"), self.width)
        shared = g.part("shared", g.norm("shared_out", shared, norm))
        chosen = routing(g, g.norm("router_norm", stream, replace(norm, scale=single(self.width**-0.5))), self.experts)
        x = g.norm("experts_norm", stream, norm)
        routed = routed_experts(g, "routed_proj", x, chosen, self.experts, self.activate, scaled=True)
        return g.norm("ffn_out", g.add("ffn_proj", shared, g.norm("routed_out", routed, norm)), norm)

    @staticmethod
    def tiny(sizes: TinySizes) -> dict[str, Any]:
        return {
            **_tiny(sizes),
            **{"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
            **{"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": sizes.vocab_size},
            **{"enable_moe_block": True, "num_experts": 11},
            **{"top_k_experts": sizes.experts_used, "moe_intermediate_size": sizes.expert_width},
        }


def _tiny(sizes: TinySizes) -> dict[str, Any]:
    return {
        **{"head_dim": 16, "global_head_dim": 32, "sliding_window": sizes.window, "final_logit_softcapping": 8.0},
        **{"num_hidden_layers": 4, "layer_types": [LOCAL, GLOBAL] * 2},
        "rope_parameters": {GLOBAL: dict(_USUAL_ROPES[GLOBAL]), LOCAL: sizes.rope},
    }


class Gemma4Unified(Gemma4):
    model_type, wrappers = "gemma4_unified_text", ["gemma4_unified"]
    defaults = {"max_position_embeddings": 262144, "sliding_window": 1024}
    inert_keys = [*Gemma4.inert_keys, "hidden_size_per_layer_input", "enable_moe_block"]

    layer_embed_width = override(hf=None, default=0)
    has_experts = override(hf=None)

    @staticmethod
    def tiny(sizes: TinySizes) -> dict[str, Any]:
        return _tiny(sizes) | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
