"""DeepSeek-V2 and V3, Kimi K2 and GLM-4.7-Flash.

They have latent attention, a few dense blocks first, and then routed experts beside shared ones.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt

from logitproof.errors import VariantError
from logitproof.families.approximations import has_near_epsilon
from logitproof.families.config_keys import (
    Count,
    Epsilon,
    Positive,
    PredictionLayers,
    Size,
    activation_function,
    unread_keys,
    validated_keys,
)
from logitproof.families.experts import GroupedExpertsConfig, grouped_expert_keys, read_grouped_experts
from logitproof.families.family import Family, GGUFValues, Hyperparameters, Places
from logitproof.families.gguf_keys import RMS_EPSILON, ArchitectureKeys, extent_keys
from logitproof.families.places import FFN, NORMS, OUTSIDE, PREDICTION, expert_places, shared_expert_places
from logitproof.families.rope_config import ROPE_KEYS, config_rope, given_rope
from logitproof.families.rope_keys import read_rope, rope_values
from logitproof.families.tensor_map import Place
from logitproof.families.transforms import Transpose
from logitproof.graph.builder import Builder
from logitproof.graph.graph import Graph
from logitproof.graph.operators import Activate, Function, RmsNorm
from logitproof.graph.rope import Rope, single
from logitproof.graph.step import Op
from logitproof.layers.ffn import Experts, experts, ffn
from logitproof.layers.latent_attention import LatentAttention, latent_attention
from logitproof.layers.residual import project, write

_QUERY_RANK, _SCALE_GROWTH = "attention.q_lora_rank", "rope.scaling.yarn_log_multiplier"
_INERT_KEYS = (
    *("auto_map", "aux_loss_alpha", "seq_aux", "ep_size", "head_dim", "qk_head_dim", "num_key_value_heads"),
    *("scoring_func", "num_mtp_layers", "mlp_layer_types"),
)


class _DeepSeekV3Config(GroupedExpertsConfig):
    vocab_size: Size = 129280
    hidden_size: Size = 7168
    intermediate_size: Size = 18432
    moe_intermediate_size: Size = 2048
    num_hidden_layers: Count = 61
    num_attention_heads: Count = 128
    max_position_embeddings: Size = 4096
    rms_norm_eps: Epsilon = 1e-6
    hidden_act: str = "silu"
    tie_word_embeddings: bool = False
    kv_lora_rank: Size = 512
    q_lora_rank: Size | None = 1536
    qk_rope_head_dim: Annotated[Count, Field(multiple_of=2)] = 64
    qk_nope_head_dim: Count = 128
    v_head_dim: Count = 128
    first_k_dense_replace: NonNegativeInt = 3
    n_routed_experts: Count = 256
    num_experts_per_tok: Count = 8
    routed_scaling_factor: Positive = 2.5
    n_group: Count | None = 8
    topk_group: Count | None = 4
    topk_method: str | None = None
    num_nextn_predict_layers: PredictionLayers = 1
    rope_interleave: Literal[True] = True
    moe_layer_freq: Literal[1] = 1


_V2_DEFAULTS = {
    **{"vocab_size": 102400, "hidden_size": 4096, "intermediate_size": 11008, "moe_intermediate_size": 1407},
    **{"num_hidden_layers": 32, "num_attention_heads": 32, "max_position_embeddings": 2048, "first_k_dense_replace": 0},
    **{"n_shared_experts": 2, "n_routed_experts": 64, "routed_scaling_factor": 1.0, "topk_method": "greedy"},
}
_GLM_DEFAULTS = {
    **{"vocab_size": 154880, "hidden_size": 2048, "intermediate_size": 10240, "moe_intermediate_size": 1536},
    **{"num_hidden_layers": 47, "num_attention_heads": 20, "max_position_embeddings": 202752, "rms_norm_eps": 1e-5},
    **{"q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256, "n_group": 1, "topk_group": 1},
    **{"n_routed_experts": 64, "num_experts_per_tok": 4, "routed_scaling_factor": 1.8},
}


@dataclass(frozen=True, kw_only=True)
class DeepSeek(Hyperparameters):
    attention: LatentAttention
    norm_epsilon: float
    activation: Function = "silu"
    ffn_width: int
    experts: Experts


@dataclass(frozen=True, kw_only=True)
class DeepSeekFamily(Family[DeepSeek]):
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Those of `config.json` that are not DeepSeek-V3's."""

    def read_config(self, values: Mapping[str, Any], path: Path) -> tuple[DeepSeek, tuple[str, ...]]:
        is_v2, given = self.model_type == "deepseek_v2", {**self.defaults, **values}
        if is_v2:
            # transformers never normalizes V2's shares.
            given |= {"norm_topk_prob": False} | (
                {} if given["topk_method"] == "group_limited_greedy" else {"n_group": 1}
            )
        if self.model_type == GLM4_MOE_LITE.model_type:
            given["first_k_dense_replace"] = _leading_dense_layers(values.get("mlp_layer_types") or ["dense"], path)
        config = validated_keys(_DeepSeekV3Config, given, path)
        routed = config.experts(path, "softmax", group_leaders=1) if is_v2 else config.experts(path)
        rope = config_rope(values, path, config.qk_rope_head_dim, config.max_position_embeddings, base=1e4)
        if rope != rope.unscaled() and not rope.yarn:
            raise VariantError(f"{path}: this family has a native reference for no RoPE scaling but YaRN")
        growth = given_rope(values).get("mscale_all_dim") or 0
        attention = LatentAttention(
            heads=config.num_attention_heads,
            query_rank=config.q_lora_rank,
            latent_size=config.kv_lora_rank,
            unrotated_size=config.qk_nope_head_dim,
            value_size=config.v_head_dim,
            scale=_scale(rope, config.qk_nope_head_dim, 0.1 * float(growth)),
            rope=replace(rope, adjacent=True),
            # transformers gives these two norms no epsilon from the config.
            norm=RmsNorm(epsilon=single(1e-6)),
        )
        settings = DeepSeek(
            vocab_size=config.vocab_size,
            width=config.hidden_size,
            layers=config.num_hidden_layers,
            context_length=config.max_position_embeddings,
            tied_head=config.tie_word_embeddings,
            biased=frozenset(() if is_v2 else {"routing"}),
            prediction_layers=config.num_nextn_predict_layers or 0,
            attention=attention,
            norm_epsilon=single(config.rms_norm_eps),
            activation=activation_function(config.hidden_act, path),
            ffn_width=config.intermediate_size,
            experts=routed,
        )
        known = {*_DeepSeekV3Config.model_fields, *ROPE_KEYS, *_INERT_KEYS}
        return settings, unread_keys(values, path, known, variants=("attention_bias", "mlp_bias"))

    def read_keys(self, keys: ArchitectureKeys) -> DeepSeek:
        extent, epsilon = keys.extent(), keys.real(RMS_EPSILON, zero_allowed=True)
        if not (all(map(keys.optional_size, ("attention.key_length_mla", "expert_count", "expert_shared_count")))):
            raise keys.variant("attn_kv_b is in one piece, or there are no routed or no shared experts")
        if keys.optional_real("attention.temperature_scale"):
            raise keys.variant("the queries are scaled by their position")
        keys.require("attention.causal", True)
        # llama.cpp tells GLM-4.7-Flash by its sizes, where a file does not name its gating function.
        is_glm = (extent["layers"], extent["vocab_size"]) in ((47, 154880), (48, 154880))
        return DeepSeek(
            **extent,
            attention=_read_attention(keys, extent, RmsNorm(epsilon=epsilon)),
            norm_epsilon=epsilon,
            ffn_width=keys.size("feed_forward_length"),
            experts=read_grouped_experts(keys, "sigmoid" if is_glm else "softmax"),
        )

    def gguf_values(self, settings: DeepSeek) -> GGUFValues:
        layer, rope = settings.attention, settings.attention.rope
        head_size, growth = layer.unrotated_size + rope.size, {}
        gain = math.sqrt(layer.scale * head_size**0.5) / rope.magnitude - 1
        if rope.yarn and rope.yarn.factor > 1 and abs(gain) > 1e-6:
            exact = gain / math.log(rope.yarn.factor)
            growth = {_SCALE_GROWTH: round(exact, 5) if abs(round(exact, 5) - exact) < 3e-8 else exact}
            # With this key, llama.cpp leaves YaRN's own magnitude out.
            rope = replace(rope, magnitude=rope.magnitude * rope.yarn.magnitude)
        return {
            **extent_keys(settings, settings.prediction_layers),
            "feed_forward_length": settings.ffn_width,
            "attention.head_count": layer.heads,
            "attention.head_count_kv": 1,
            _QUERY_RANK: layer.query_rank or 0,
            "attention.kv_lora_rank": layer.latent_size,
            "attention.key_length": layer.latent_size + rope.size,
            "attention.value_length": layer.latent_size,
            "attention.key_length_mla": head_size,
            "attention.value_length_mla": layer.value_size,
            RMS_EPSILON: settings.norm_epsilon,
            **rope_values(rope)[0],
            **growth,
            **grouped_expert_keys(settings.experts),
        }, {}

    def approximates(self, wanted: Op, found: Op) -> bool:
        return isinstance(wanted, RmsNorm) and has_near_epsilon(wanted, found)

    def build(self, g: Builder, settings: DeepSeek) -> Graph:
        norm, activation = RmsNorm(epsilon=settings.norm_epsilon), Activate(function=settings.activation)
        stream = g.embed()
        for layer in g.blocks():
            heads = latent_attention(g, g.norm("attn_norm", stream, norm), settings.attention)
            stream = write(g, "attn", stream, project(g, "attn", heads))
            x = g.norm("ffn_norm", stream, norm)
            if layer < settings.experts.dense_layers:
                output = project(g, "ffn", ffn(g, x, settings.ffn_width, activation))
            else:
                output = experts(g, x, settings.experts, activation)
            stream = write(g, "ffn", stream, output)
        return g.finish(stream, norm)

    def places(self, settings: DeepSeek, layer: int | None) -> Places:
        if layer is None:
            return OUTSIDE
        heads, sizes = settings.attention.heads, settings.attention
        source, stored = ("q_b_proj", "attn_q_b") if sizes.query_rank else ("q_proj", "attn_q")
        queries = Place(f"self_attn.{source}", groups=heads), Place(stored, groups=heads)
        both = Place(
            "self_attn.kv_b_proj", shape=(heads * (sizes.unrotated_size + sizes.value_size), sizes.latent_size)
        )
        attention: Places = {
            **NORMS,
            "q_low": ("self_attn.q_a_proj", "attn_q_a"),
            "q_low_norm": ("self_attn.q_a_layernorm", "attn_q_a_norm"),
            **dict.fromkeys(("q_nope", "q"), queries),
            **dict.fromkeys(("latent", "k"), ("self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa")),
            "latent_norm": ("self_attn.kv_a_layernorm", "attn_kv_a_norm"),
            "q_latent": (replace(both, transform=Transpose()), "attn_k_b"),
            "context": (both, "attn_v_b"),
            "attn_out": ("self_attn.o_proj", "attn_output"),
        }
        if layer < settings.experts.dense_layers:
            return {**attention, **FFN}
        return {**PREDICTION, **attention, **expert_places("routed_out"), **shared_expert_places("mlp.shared_experts")}


def _leading_dense_layers(kinds: Any, path: Path) -> int:
    count = kinds.count("dense") if isinstance(kinds, list) else -1
    if count < 0 or "dense" in kinds[count:]:
        raise VariantError(f"{path}: dense blocks among blocks of experts have no native reference")
    return count


def _read_attention(keys: ArchitectureKeys, extent: Mapping[str, int], norm: RmsNorm) -> LatentAttention:
    rotated, size = keys.count("rope.dimension_count"), keys.size("attention.kv_lora_rank")
    if (unrotated := keys.count("attention.key_length_mla") - rotated) < 1 or rotated % 2:
        raise keys.error("rope.dimension_count", f"{rotated} elements of a head cannot be rotated")
    keys.require("attention.head_count_kv", 1)
    keys.require("attention.key_length", size + rotated)
    keys.require("attention.value_length", size)
    rope, growth = read_rope(keys, rotated, extent["context_length"]), keys.signed_real(_SCALE_GROWTH)
    if rope != rope.unscaled(rope.factors[0]) and not rope.yarn:
        raise keys.variant("RoPE is scaled by a table of factors")
    if rope.yarn and growth:
        rope = replace(rope, magnitude=rope.magnitude / rope.yarn.magnitude)
    # llama.cpp puts RoPE's magnitude into the scale as well, and YaRN's own even where the scaling is linear.
    magnitude = rope.magnitude if rope.yarn else rope.magnitude * (1 + 0.1 * _stretch(rope))
    # llama.cpp tells the Lite models by their sizes, and ignores this key in them.
    is_lite = extent["layers"] in (26, 27) or (extent["layers"], extent["vocab_size"]) == (48, 128256)
    return LatentAttention(
        heads=keys.count("attention.head_count"),
        query_rank=None if is_lite else keys.optional_size(_QUERY_RANK),
        latent_size=size,
        unrotated_size=unrotated,
        value_size=keys.count("attention.value_length_mla"),
        scale=_scale(rope, unrotated, growth, magnitude),
        rope=replace(rope, adjacent=True),
        norm=norm,
    )


def _scale(rope: Rope, unrotated: int, growth: float, magnitude: float = 1.0) -> float:
    """YaRN sharpens the attention by `growth` for each unit of the logarithm of its factor."""
    return single((magnitude * (1 + single(growth) * _stretch(rope))) ** 2 / math.sqrt(unrotated + rope.size))


def _stretch(rope: Rope) -> float:
    """Returns the logarithm of the factor by which RoPE is scaled."""
    return math.log(max(rope.yarn.factor, 1) if rope.yarn else rope.factors[0])


DEEPSEEK_V3 = DeepSeekFamily(
    architecture="deepseek2",
    model_type="deepseek_v3",
    prediction_blocks="dropped",
    needed_keys=("attention.head_count_kv", "attention.key_length"),
)
# llama.cpp scores a group of experts as V3 does.
DEEPSEEK_V2 = replace(DEEPSEEK_V3, model_type="deepseek_v2", defaults=_V2_DEFAULTS, usual_limits=frozenset({"router"}))
GLM4_MOE_LITE = replace(DEEPSEEK_V3, model_type="glm4_moe_lite", defaults=_GLM_DEFAULTS, prediction_blocks="kept")
