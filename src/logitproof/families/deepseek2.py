"""DeepSeek-V2 and V3: latent attention, a few dense blocks first, and then routed experts beside shared ones."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from gguf import ExpertGatingFuncType
from pydantic import BaseModel, Field, NonNegativeInt

from logitproof.errors import InputError, VariantError
from logitproof.families.config_keys import (
    Count,
    Epsilon,
    Positive,
    Size,
    activation_function,
    unread_keys,
    validated_keys,
)
from logitproof.families.family import Family, GGUFValues, Hyperparameters, Places
from logitproof.families.gguf_keys import EXPERT_NORM, EXPERT_WIDTH, RMS_EPSILON, ArchitectureKeys, extent_keys
from logitproof.families.places import FFN, NORMS, OUTSIDE, expert_places
from logitproof.families.rope_config import ROPE_KEYS, config_rope
from logitproof.families.rope_keys import read_rope, rope_values
from logitproof.families.tensor_map import Place, Transpose
from logitproof.graph.builder import Builder
from logitproof.graph.graph import Graph
from logitproof.graph.operators import Function, Gating, RmsNorm, Route
from logitproof.graph.rope import Rope, single
from logitproof.layers.ffn import experts, gated_ffn
from logitproof.layers.latent_attention import LatentAttention, latent_attention
from logitproof.layers.residual import project, write

_GATINGS: dict[int, Gating] = {ExpertGatingFuncType.SOFTMAX: "softmax", ExpertGatingFuncType.SIGMOID: "sigmoid"}
_QUERY_RANK, _SCALE_GROWTH = "attention.q_lora_rank", "rope.scaling.yarn_log_multiplier"
_INERT_KEYS = (
    *("auto_map", "aux_loss_alpha", "seq_aux", "ep_size", "head_dim", "qk_head_dim", "num_key_value_heads"),
    *("scoring_func", "num_mtp_layers"),
)


class _DeepSeekV3Config(BaseModel):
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
    n_shared_experts: Count = 1
    n_routed_experts: Count = 256
    num_experts_per_tok: Count = 8
    routed_scaling_factor: Positive = 2.5
    n_group: Count | None = 8
    topk_group: Count | None = 4
    norm_topk_prob: bool | None = True
    topk_method: str | None = None
    num_nextn_predict_layers: Annotated[int, Field(ge=0, le=64)] | None = 1
    rope_interleave: Literal[True] = True
    moe_layer_freq: Literal[1] = 1


_V2_DEFAULTS = {
    **{"vocab_size": 102400, "hidden_size": 4096, "intermediate_size": 11008, "moe_intermediate_size": 1407},
    **{"num_hidden_layers": 32, "num_attention_heads": 32, "max_position_embeddings": 2048, "first_k_dense_replace": 0},
    **{"n_shared_experts": 2, "n_routed_experts": 64, "routed_scaling_factor": 1.0, "topk_method": "greedy"},
}


@dataclass(frozen=True, kw_only=True)
class DeepSeek(Hyperparameters):
    attention: LatentAttention
    norm_epsilon: float
    activation: Function = "silu"
    ffn_width: int
    dense_layers: int
    experts: int
    shared_experts: int
    expert_width: int
    route: Route


class DeepSeekFamily(Family[DeepSeek]):
    def read_config(self, values: Mapping[str, Any], path: Path) -> tuple[DeepSeek, tuple[str, ...]]:
        is_v2 = self.model_type == "deepseek_v2"
        config = validated_keys(_DeepSeekV3Config, {**(_V2_DEFAULTS if is_v2 else {}), **values}, path)
        route = Route(
            used=config.num_experts_per_tok,
            gating="softmax" if is_v2 else "sigmoid",
            # transformers never normalizes V2's shares.
            normalized=bool(config.norm_topk_prob) and not is_v2,
            scale=single(config.routed_scaling_factor),
        )
        if not is_v2 or config.topk_method == "group_limited_greedy":
            route = _grouped(route, config.n_group or 1, config.topk_group or 1, leaders=1 if is_v2 else 2)
        if problem := _route_problem(route, config.n_routed_experts):
            raise InputError(f"{path}: {problem}")
        rope = config_rope(values, path, config.qk_rope_head_dim, config.max_position_embeddings, base=1e4)
        if rope != rope.unscaled() and not rope.yarn:
            raise VariantError(f"{path}: this family has a native reference for no RoPE scaling but YaRN")
        growth = (values.get("rope_scaling") or values.get("rope_parameters") or {}).get("mscale_all_dim") or 0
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
            dense_layers=config.first_k_dense_replace,
            experts=config.n_routed_experts,
            shared_experts=config.n_shared_experts,
            expert_width=config.moe_intermediate_size,
            route=route,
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
        count = keys.count("expert_count")
        # llama.cpp tells GLM-4.7-Flash by its sizes, where a file does not name its gating function.
        usual = 2 if (extent["layers"], extent["vocab_size"]) in ((47, 154880), (48, 154880)) else 1
        keys.require("expert_gating_func", 0, *_GATINGS)
        route = Route(
            used=keys.count("expert_used_count"),
            gating=_GATINGS[keys.optional_size("expert_gating_func") or usual],
            normalized=keys.flag(EXPERT_NORM, False),
            scale=keys.optional_real("expert_weights_scale") or 1.0,
        )
        groups, used = (keys.optional_size(key) or 1 for key in ("expert_group_count", "expert_group_used_count"))
        if problem := _route_problem(route := _grouped(route, groups, used, leaders=2), count):
            raise keys.error("expert_used_count", problem)
        return DeepSeek(
            **extent,
            attention=_read_attention(keys, extent, RmsNorm(epsilon=epsilon)),
            norm_epsilon=epsilon,
            ffn_width=keys.size("feed_forward_length"),
            dense_layers=keys.optional_size("leading_dense_block_count") or 0,
            experts=count,
            shared_experts=keys.count("expert_shared_count"),
            expert_width=keys.size(EXPERT_WIDTH),
            route=route,
        )

    def gguf_values(self, settings: DeepSeek) -> GGUFValues:
        layer, route, rope = settings.attention, settings.route, settings.attention.rope
        head_size, growth = layer.unrotated_size + rope.size, {}
        gain = math.sqrt(layer.scale * head_size**0.5) / rope.magnitude - 1
        if rope.yarn and rope.yarn.factor > 1 and abs(gain) > 1e-6:
            exact = gain / math.log(rope.yarn.factor)
            growth = {_SCALE_GROWTH: round(exact, 5) if abs(round(exact, 5) - exact) < 3e-8 else exact}
            # With this key, llama.cpp leaves YaRN's own magnitude out.
            rope = replace(rope, magnitude=rope.magnitude * rope.yarn.magnitude)
        return {
            **extent_keys(settings),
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
            "leading_dense_block_count": settings.dense_layers,
            EXPERT_WIDTH: settings.expert_width,
            "expert_count": settings.experts,
            "expert_shared_count": settings.shared_experts,
            "expert_used_count": route.used,
            "expert_group_count": route.groups,
            "expert_group_used_count": route.groups_used,
            "expert_gating_func": next(int(number) for number, name in _GATINGS.items() if name == route.gating),
            "expert_weights_scale": route.scale,
            EXPERT_NORM: route.normalized,
        }, {}

    def build(self, g: Builder, settings: DeepSeek) -> Graph:
        norm, function, units = RmsNorm(epsilon=settings.norm_epsilon), settings.activation, settings.expert_width
        stream = g.embed()
        for layer in g.blocks():
            heads = latent_attention(g, g.norm("attn_norm", stream, norm), settings.attention)
            stream = write(g, "attn", stream, project(g, "attn", heads))
            x = g.norm("ffn_norm", stream, norm)
            if layer < settings.dense_layers:
                output = project(g, "ffn", gated_ffn(g, x, settings.ffn_width, function))
            else:
                routed = experts(g, "routed_out", x, settings.experts, units, function, settings.route)
                shared = gated_ffn(g, x, settings.shared_experts * units, function, prefix="shared_")
                output = g.add("ffn_out", routed, g.linear("shared_out", shared, settings.width))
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
        if layer < settings.dense_layers:
            return {**attention, **FFN}
        return {
            **attention,
            **expert_places("routed_out"),
            "routing": (Place("mlp.gate.e_score_correction_bias", suffix=False), "exp_probs_b"),
            "shared_gate": ("mlp.shared_experts.gate_proj", "ffn_gate_shexp"),
            "shared_up": ("mlp.shared_experts.up_proj", "ffn_up_shexp"),
            "shared_out": ("mlp.shared_experts.down_proj", "ffn_down_shexp"),
        }


def _read_attention(keys: ArchitectureKeys, extent: Mapping[str, int], norm: RmsNorm) -> LatentAttention:
    rotated, size = keys.count("rope.dimension_count"), keys.size("attention.kv_lora_rank")
    if (unrotated := keys.count("attention.key_length_mla") - rotated) < 1 or rotated % 2:
        raise keys.error("rope.dimension_count", f"{rotated} elements of a head cannot be rotated")
    keys.require("attention.head_count_kv", 1)
    keys.require("attention.key_length", size + rotated)
    keys.require("attention.value_length", size)
    rope, growth = read_rope(keys, rotated, extent["context_length"]), keys.signed_real(_SCALE_GROWTH)
    if rope != rope.unscaled() and not rope.yarn:
        raise keys.variant("RoPE is scaled in another way than YaRN")
    if rope.yarn and growth:
        rope = replace(rope, magnitude=rope.magnitude / rope.yarn.magnitude)
    # llama.cpp tells the Lite models by their sizes, and ignores this key in them.
    is_lite = extent["layers"] in (26, 27) or (extent["layers"], extent["vocab_size"]) == (48, 128256)
    return LatentAttention(
        heads=keys.count("attention.head_count"),
        query_rank=None if is_lite else keys.optional_size(_QUERY_RANK),
        latent_size=size,
        unrotated_size=unrotated,
        value_size=keys.count("attention.value_length_mla"),
        # llama.cpp puts RoPE's magnitude into the scale as well.
        scale=_scale(rope, unrotated, growth, rope.magnitude),
        rope=replace(rope, adjacent=True),
        norm=norm,
    )


def _scale(rope: Rope, unrotated: int, growth: float, magnitude: float = 1.0) -> float:
    """YaRN sharpens the attention by `growth` for each unit of the logarithm of its factor."""
    stretch = math.log(max(rope.yarn.factor, 1)) if rope.yarn else 0
    return single((magnitude * (1 + single(growth) * stretch)) ** 2 / math.sqrt(unrotated + rope.size))


def _grouped(route: Route, groups: int, used: int, leaders: int) -> Route:
    """Groups change nothing if all of them are used."""
    return route if used >= groups else replace(route, groups=groups, groups_used=used, group_leaders=leaders)


def _route_problem(route: Route, count: int) -> str | None:
    size = count // route.groups
    if count % route.groups or (route.groups > 1 and size < route.group_leaders):
        return f"{count} experts do not make {route.groups} groups"
    if route.used > size * route.groups_used:
        return f"a token is to use {route.used} experts, but can choose among {size * route.groups_used}"
    return None


DEEPSEEK_V3 = DeepSeekFamily(architecture="deepseek2", model_type="deepseek_v3")
DEEPSEEK_V2 = replace(DEEPSEEK_V3, model_type="deepseek_v2")
