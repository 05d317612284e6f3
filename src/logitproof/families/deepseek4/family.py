"""How a GGUF states DeepSeek-V4's settings, and where its weights are."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from logitproof.families.deepseek4.config import read_config
from logitproof.families.deepseek4.settings import DeepSeek4, deepseek4_graph, table_role
from logitproof.families.experts import EXPERT_SCALE, GATING, grouped_expert_keys, read_grouped_experts
from logitproof.families.family import Family, GGUFValues, Places
from logitproof.families.gguf_keys import (
    EXPERT_NORM,
    FFN_WIDTH,
    HEADS,
    KV_HEADS,
    MAX_COUNT,
    RMS_EPSILON,
    WINDOW,
    ArchitectureKeys,
    extent_keys,
)
from logitproof.families.places import NORMS, OUTSIDE, expert_places, shared_expert_places
from logitproof.families.rope_keys import read_rope, rope_values
from logitproof.families.tensor_map import Place
from logitproof.formats.gguf_writer import Plain
from logitproof.graph.builder import Builder
from logitproof.graph.graph import Graph
from logitproof.graph.streams import StreamMix
from logitproof.layers.attention import head_problem
from logitproof.layers.compressed_attention import CompressedAttention

_SIZES = {
    "heads": HEADS,
    "query_rank": "attention.q_lora_rank",
    "window": WINDOW,
    "output_groups": "attention.output_group_count",
    "output_rank": "attention.output_lora_rank",
    "index_heads": "attention.indexer.head_count",
    "index_size": "attention.indexer.key_length",
    "selected": "attention.indexer.top_k",
}
_GROUP_SIZES, _COMPRESSED_BASE = "attention.compress_ratios", "attention.compress_rope_freq_base"
_STREAMS, _ITERATIONS, _EPSILON = (f"hyper_connection.{key}" for key in ("count", "sinkhorn_iterations", "epsilon"))
_LIMIT, _SHARED_LIMIT, _TABLE_LAYERS = "swiglu_clamp_exp", "swiglu_clamp_shexp", "hash_layer_count"
_UNUSED_BIAS = re.compile(r"model\.layers\.(\d{1,4})\.mlp\.gate\.e_score_correction_bias")


class DeepSeek4Family(Family[DeepSeek4]):
    def read_config(self, values: Mapping[str, Any], path: Path) -> tuple[DeepSeek4, tuple[str, ...]]:
        return read_config(values, path)

    def read_keys(self, keys: ArchitectureKeys) -> DeepSeek4:
        extent, size = keys.extent(), keys.count("attention.key_length")
        if problem := head_problem(1, 1, size, rotated := keys.count("rope.dimension_count")):
            raise keys.error("rope.dimension_count", problem)
        keys.require("attention.value_length", size)
        keys.require(KV_HEADS, 1)
        keys.require("attention.causal", True)
        # llama.cpp gives no block YaRN's magnitude.
        rope = read_rope(keys, rotated, extent["context_length"])
        rope = replace(rope, magnitude=1.0, unrotated=size - rotated, adjacent=True, trailing=True)
        attention = CompressedAttention(
            **{name: keys.size(key) if name == "window" else keys.count(key) for name, key in _SIZES.items()},
            rope=rope.unscaled(),
            compressed_rope=rope.with_base(keys.real(_COMPRESSED_BASE)),
        )
        if attention.problem:
            raise keys.error(HEADS, attention.problem)
        # The list may go on for blocks that predict further tokens.
        group_sizes = tuple(keys.array(_GROUP_SIZES) or ())[: extent["layers"]]
        if len(group_sizes) < extent["layers"] or not all(
            type(each) is int and 0 <= each <= MAX_COUNT for each in group_sizes
        ):
            raise keys.error(_GROUP_SIZES, "expected a count of tokens for each block")
        if keys.real(_SHARED_LIMIT, limit := keys.real(_LIMIT, zero_allowed=True), zero_allowed=True) != limit:
            raise keys.variant("the shared expert has a clamp of its own")
        return DeepSeek4(
            **extent,
            attention=attention,
            group_sizes=group_sizes,
            mix=StreamMix(
                streams=keys.size(_STREAMS, limit=64),
                iterations=keys.count(_ITERATIONS),
                epsilon=keys.real(_EPSILON, zero_allowed=True),
            ),
            experts=replace(read_grouped_experts(keys, "sqrt_softplus"), dense_layers=0),
            table_layers=keys.optional_size(_TABLE_LAYERS) or 0,
            activation_limit=limit or None,
            norm_epsilon=keys.real(RMS_EPSILON, zero_allowed=True),
        )

    def gguf_values(self, settings: DeepSeek4) -> GGUFValues:
        attention, mix = settings.attention, settings.mix
        scaled = attention.compressed_rope
        return {
            **extent_keys(settings),
            **{key: getattr(attention, name) for name, key in _SIZES.items()},
            KV_HEADS: 1,
            **dict.fromkeys(("attention.key_length", "attention.value_length"), scaled.head_size),
            **rope_values(replace(scaled, magnitude=scaled.yarn.magnitude if scaled.yarn else 1.0))[0],
            "rope.freq_base": attention.rope.base,
            _COMPRESSED_BASE: scaled.base,
            _GROUP_SIZES: list(settings.group_sizes),
            **{_STREAMS: mix.streams, _ITERATIONS: mix.iterations, _EPSILON: mix.epsilon},
            "embedding_length_out": self.output_width(settings),
            **grouped_expert_keys(settings.experts),
            _TABLE_LAYERS: settings.table_layers,
            **{key: [settings.activation_limit or 0.0] * settings.layers for key in (_LIMIT, _SHARED_LIMIT)},
            RMS_EPSILON: settings.norm_epsilon,
        }, {}

    def implied_keys(self, settings: DeepSeek4) -> dict[str, Plain]:
        # llama.cpp's converter writes the experts' width here too.
        return super().implied_keys(settings) | {FFN_WIDTH: settings.experts.units}

    def output_width(self, settings: DeepSeek4) -> int:
        return settings.width * settings.mix.streams

    def is_idle(self, name: str, settings: DeepSeek4) -> bool:
        found = _UNUSED_BIAS.fullmatch(name)
        return int(found[1]) < settings.table_layers if found else super().is_idle(name, settings)

    def build(self, g: Builder, settings: DeepSeek4) -> Graph:
        return deepseek4_graph(g, settings)

    def places(self, settings: DeepSeek4, layer: int | None) -> Places:
        if layer is None:
            tables = {
                table_role(each): (
                    Place(f"model.layers.{each}.mlp.gate.tid2eid", suffix=False),
                    f"blk.{each}.ffn_gate_tid2eid",
                )
                for each in range(min(settings.table_layers, settings.layers))
            }
            return {**OUTSIDE, **tables, **_mix_places("final", "model.hc_head.hc_", "output_hc")}
        attention = settings.attention
        low = (
            attention.output_groups * attention.output_rank,
            attention.heads * attention.rope.head_size // attention.output_groups,
        )
        return {
            **{**NORMS, **_mix_places("attn", "attn_hc.", "hc_attn"), **_mix_places("ffn", "ffn_hc.", "hc_ffn")},
            "q_low": ("self_attn.q_a_proj", "attn_q_a"),
            "q_low_norm": ("self_attn.q_a_norm", "attn_q_a_norm"),
            "q": ("self_attn.q_b_proj", "attn_q_b"),
            "k": ("self_attn.kv_proj", "attn_kv"),
            "k_norm": ("self_attn.kv_norm", "attn_kv_a_norm"),
            **_compressor_places("group", "self_attn.compressor", "attn_compressor"),
            **_compressor_places("index", "self_attn.compressor.indexer", "indexer_compressor"),
            "index_q": ("self_attn.compressor.indexer.q_b_proj", "indexer.attn_q_b"),
            "index_weights": ("self_attn.compressor.indexer.scorer.weights_proj", Place("indexer.proj", float32=True)),
            "rotated_context": (Place("self_attn.sinks", suffix=False), "attn_sinks"),
            "attn_low": (Place("self_attn.o_a_proj", shape=low), Place("attn_output_a", shape=low)),
            "attn_out": ("self_attn.o_b_proj", "attn_output_b"),
            **expert_places("routed_out", matrices=("w1", "w3", "w2")),
            **shared_expert_places("mlp.shared_experts"),
        }


def _mix_places(prefix: str, source: str, stored: str) -> Places:
    names = {"mix_logits": "fn", "mix": "base", "mix.scale": "scale"}
    return {
        f"{prefix}_{role}": (Place(source + name, suffix=False), Place(f"{stored}_{name}", float32=True))
        for role, name in names.items()
    }


def _compressor_places(prefix: str, source: str, stored: str) -> Places:
    return {
        f"{prefix}_values": (f"{source}.kv_proj", f"{stored}_kv"),
        f"{prefix}_logits": (f"{source}.gate_proj", f"{stored}_gate"),
        f"{prefix}_k": (Place(f"{source}.position_bias", suffix=False), Place(f"{stored}_ape", float32=True)),
        f"{prefix}_k_norm": (f"{source}.kv_norm", f"{stored}_norm"),
    }


# From DeepSeek's names to those of transformers' modules.
_RENAMES = {
    r"^(?=layers\.|embed\.|norm\.|hc_head_)": "model.",
    **{r"^model\.embed\.": "model.embed_tokens.", r"^head\.": "lm_head.", r"\.hc_head_": ".hc_head.hc_"},
    **{r"\.attn\.": ".self_attn.", r"\.ffn\.": ".mlp.", r"\.hc_(attn|ffn)_": r".\1_hc.", r"\.attn_sink$": ".sinks"},
    **{r"\.attn_norm\.": ".input_layernorm.", r"\.ffn_norm\.": ".post_attention_layernorm."},
    r"\.self_attn\.indexer\.(compressor\.)?": ".self_attn.compressor.indexer.",
    r"(?<!scorer)\.weights_proj\.": ".scorer.weights_proj.",
    **{
        r"(self_attn|compressor|indexer)\.norm\.": r"\1.kv_norm.",
        r"\.q_norm\.": ".q_a_norm.",
        r"\.ape$": ".position_bias",
    },
    r"\.w(q_a|q_b|kv|gate|o_a|o_b)\.": r".\1_proj.",
    r"\.gate\.bias$": ".gate.e_score_correction_bias",
    **{
        rf"shared_experts\.w{number}": f"shared_experts.{name}_proj"
        for number, name in enumerate(("gate", "down", "up"), 1)
    },
}
DEEPSEEK_V4 = DeepSeek4Family(
    architecture="deepseek4",
    model_type="deepseek_v4",
    buffers=r"mtp\..*|.*inv_freq",
    renames=_RENAMES,
    needed_keys=(KV_HEADS, "attention.value_length", GATING, EXPERT_SCALE, EXPERT_NORM, _TABLE_LAYERS),
    needs_own_head=True,
    llamacpp_labels={
        **{"attn_in": "hc_attn_pre", "ffn_in": "hc_ffn_pre", "final_in": "hc_head"},
        **{"resid_mid": "hc_attn_post", "resid_post": "l_last"},
        **{"q_norm": "q_norm", "q_rope": "q", "rotated_context": "kqv", "context": "attn_derope"},
        # llama.cpp has a row for each group in these, and runs the indexer only once a group has ended.
        **dict.fromkeys(("group_k_norm", "group_k_rope", "index_k_norm", "index_k_rope"), ""),
    },
)
