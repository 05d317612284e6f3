"""How a GGUF states Gemma 4's settings, and where its weights are."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from logitproof.families.experts import expert_keys, read_experts
from logitproof.families.family import Family, GGUFValues, Places
from logitproof.families.gemma import GEMMA3
from logitproof.families.gemma4.config import read_config
from logitproof.families.gemma4.settings import Gemma4, gemma4_graph
from logitproof.families.gguf_keys import (
    EXPERT_WIDTH,
    FFN_WIDTH,
    HEADS,
    KV_HEADS,
    LOCAL_BASE,
    LOGIT_CAP,
    MAX_COUNT,
    PATTERN,
    RMS_EPSILON,
    ROPE_FACTORS,
    WINDOW,
    ArchitectureKeys,
    extent_keys,
)
from logitproof.families.places import FFN, OUTSIDE, ROUTER
from logitproof.families.rope_keys import read_rope
from logitproof.families.tensor_map import Place
from logitproof.formats.gguf_writer import Plain
from logitproof.graph.builder import Builder
from logitproof.graph.graph import Graph
from logitproof.graph.rope import Rope
from logitproof.graph.taps import layer_of
from logitproof.layers.attention import head_problem

_SHARED_LAYERS, _LAYER_WIDTH = "attention.shared_kv_layers", "embedding_length_per_layer_input"
_OF_KEYS_AND_VALUES = re.compile(r"(?:blk|model\.layers)\.(\d{1,4})\.(?:self_attn\.|attn_)[kv](?:_proj|_norm)?\.weight")
_EXPERTS: Places = {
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


class Gemma4Family(Family[Gemma4]):
    def read_config(self, values: Mapping[str, Any], path: Path) -> tuple[Gemma4, tuple[str, ...]]:
        if self.model_type == GEMMA4_UNIFIED.model_type:
            usual = {"max_position_embeddings": 262144, "sliding_window": 1024}
            values = {**usual, **values, "hidden_size_per_layer_input": 0, "enable_moe_block": False}
        return read_config(values, path)

    def read_keys(self, keys: ArchitectureKeys) -> Gemma4:
        extent, heads, tensors = keys.extent(), keys.count(HEADS), keys.file.tensors
        if isinstance(local := keys.pattern(PATTERN, 0), int):
            raise keys.error(PATTERN, "expected a flag for each block")
        sizes = [keys.count(f"attention.key_length{ending}") for ending in ("", "_swa")]
        for ending, size in zip(("", "_swa"), sizes, strict=True):
            keys.require(f"attention.value_length{ending}", size)
            keys.require(f"rope.dimension_count{ending}", size)
        kv_heads, ffn_widths = keys.sizes_by_block(KV_HEADS, heads, MAX_COUNT), keys.sizes_by_block(FFN_WIDTH)
        if not all(kv_heads + ffn_widths):
            raise keys.variant("a block has no key heads or no FFN")
        for problem in filter(None, (head_problem(heads, count, x, x) for count in kv_heads for x in sizes)):
            raise keys.error(HEADS, problem)
        rope = read_rope(keys, sizes[0], extent["context_length"])
        if rope.yarn or rope.magnitude != 1:
            raise keys.variant("RoPE has YaRN or a magnitude")
        own_kv_layers, units = (
            extent["layers"] - (keys.optional_size(_SHARED_LAYERS) or 0),
            keys.optional_size(EXPERT_WIDTH),
        )
        with_values = {layer_of(name) for name in tensors if re.fullmatch(r".*\.attn_(qk)?v\.weight", name)}
        settings = Gemma4(
            **extent,
            heads=heads,
            kv_heads=kv_heads,
            ffn_widths=ffn_widths,
            rope=rope,
            local_rope=Rope(base=keys.real(LOCAL_BASE, 1e4), factors=(1.0,) * (sizes[1] // 2)),
            window=keys.size(WINDOW),
            local_layers=local,
            own_kv_layers=own_kv_layers,
            values_from_keys=with_values <= local,
            layer_embed_width=keys.optional_size(_LAYER_WIDTH) or 0,
            experts=read_experts(keys, units) if units and keys.optional_size("expert_count") else None,
            norm_epsilon=keys.real(RMS_EPSILON, zero_allowed=True),
            # llama.cpp caps the logits unless the file says 0.
            logit_cap=keys.real(LOGIT_CAP, 30.0, zero_allowed=True) or None,
            causal=keys.flag("attention.causal", True),
        )
        if settings.sharing_problem:
            raise keys.variant(settings.sharing_problem)
        return settings

    def gguf_values(self, settings: Gemma4) -> GGUFValues:
        names = ("attention.key_length", "attention.value_length", "rope.dimension_count")
        return {
            **extent_keys(settings),
            FFN_WIDTH: _one_or_each(settings.ffn_widths),
            HEADS: settings.heads,
            KV_HEADS: _one_or_each(settings.kv_heads),
            **dict.fromkeys(names, settings.rope.size),
            **{f"{name}_swa": settings.local_rope.size for name in names},
            "rope.freq_base": settings.rope.base,
            LOCAL_BASE: settings.local_rope.base,
            WINDOW: settings.window,
            PATTERN: [layer in settings.local_layers for layer in range(settings.layers)],
            _SHARED_LAYERS: settings.layers - settings.own_kv_layers,
            _LAYER_WIDTH: settings.layer_embed_width,
            RMS_EPSILON: settings.norm_epsilon,
            LOGIT_CAP: settings.logit_cap or 0.0,
            **(expert_keys(settings.experts) if settings.experts else {}),
        }, {ROPE_FACTORS: np.array(settings.rope.factors, np.float32)}

    def is_idle(self, name: str, settings: Gemma4) -> bool:
        """The blocks that use earlier keys and values were published with weights for their own."""
        found = _OF_KEYS_AND_VALUES.fullmatch(name)
        return settings.own_kv_layers <= int(found[1]) < settings.layers if found else super().is_idle(name, settings)

    def build(self, g: Builder, settings: Gemma4) -> Graph:
        return gemma4_graph(g, settings)

    def places(self, settings: Gemma4, layer: int | None) -> Places:
        if layer is None:
            return {
                **OUTSIDE,
                "embed_layers": ("model.embed_tokens_per_layer", "per_layer_token_embd"),
                "embed_proj": ("model.per_layer_model_projection", "per_layer_model_proj"),
                "embed_proj_norm": ("model.per_layer_projection_norm", "per_layer_proj_norm"),
            }
        return {
            **GEMMA3.block,
            **(_EXPERTS if settings.experts else {}),
            "layer_gate": ("per_layer_input_gate", "inp_gate"),
            "layer_proj": ("per_layer_projection", "proj"),
            "layer_out": ("post_per_layer_input_norm", "post_norm"),
            "resid_post": (Place("layer_scalar", suffix=False), "layer_output_scale"),
        }


def _one_or_each(values: tuple[int, ...]) -> Plain:
    return list(values) if len(set(values)) > 1 else values[0]


GEMMA4 = Gemma4Family(
    architecture="gemma4",
    model_type="gemma4_text",
    rope_tables=(ROPE_FACTORS,),
    needed_keys=("attention.value_length", "attention.value_length_swa", "rope.dimension_count_swa", _LAYER_WIDTH),
    llamacpp_labels={
        **{"embed": "inp_scaled", "embed_layers": "inp_per_layer_selected", "embed_per_layer": "inp_per_layer"},
        **{"v_norm": "Vcur_normed", "shares": ""},
    },
)
GEMMA4_UNIFIED = replace(GEMMA4, model_type="gemma4_unified_text")
