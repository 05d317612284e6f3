"""DeepSeek-V2 and V3, Kimi K2 and GLM-4.7-Flash.

They have latent attention, a few dense blocks first, and then routed experts beside shared ones.
"""

import math
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

from logitproof.families import gguf_keys as gguf
from logitproof.families.approximations import has_near_epsilon
from logitproof.families.decoder import Decoder
from logitproof.families.experts import SHARED_COUNT, GroupedExperts
from logitproof.families.family import PredictionBlocks
from logitproof.families.limits import Count, Finite, Size
from logitproof.families.places import Places
from logitproof.families.rope import read_rope, rope_values
from logitproof.families.rope_config import head_rope
from logitproof.families.settings import config_key, fixed, key, override
from logitproof.families.tensor_map import Place
from logitproof.families.tiny import TinySizes
from logitproof.families.transforms import Transpose
from logitproof.formats.gguf_writer import Plain
from logitproof.graph.builder import Builder, Tap
from logitproof.graph.operators import Gating, RmsNorm
from logitproof.graph.rope import Rope, Yarn
from logitproof.graph.step import Op
from logitproof.layers.latent_attention import LatentAttention, latent_attention
from logitproof.layers.residual import project

_QUERY_RANK, _QUERY_SIZE = "attention.q_lora_rank", "attention.key_length_mla"
_SCALE_GROWTH = "rope.scaling.yarn_log_multiplier"


def _read_query_rank(model: "DeepSeekV3") -> int | None:
    """llama.cpp tells the Lite models by their sizes, and ignores the key in them."""
    is_lite = model.layers in (26, 27) or (model.layers, model.vocab_size) == (48, 128256)
    return None if is_lite else model.keys.get(_QUERY_RANK, Size, zero=None)


def _llamacpp_gating(model: "DeepSeekV3") -> Gating:
    """llama.cpp tells GLM-4.7-Flash by its sizes, where a file does not name its gating function."""
    return "sigmoid" if model.layers in (47, 48) and model.vocab_size == 154880 else "softmax"


def _scale(model: "DeepSeekV3", magnitude: float = 1.0) -> float:
    """YaRN sharpens the attention by `scale_growth` for each unit of the logarithm of its factor."""
    return (magnitude * (1 + model.scale_growth * _stretch(model.rope))) ** 2 / math.sqrt(model.query_size)


def _llamacpp_scale(model: "DeepSeekV3") -> float:
    """llama.cpp puts RoPE's magnitude into the scale as well, and YaRN's own even where the scaling is linear."""
    rope = model.rope
    return _scale(model, rope.magnitude if rope.yarn else rope.magnitude * (1 + 0.1 * _stretch(rope)))


def _stretch(rope: Rope) -> float:
    """Returns the logarithm of the factor by which RoPE is scaled."""
    return math.log(max(rope.yarn.factor, 1) if rope.yarn else rope.factors[0])


class DeepSeekV3(GroupedExperts, Decoder):
    architecture, model_type = "deepseek2", "deepseek_v3"
    other_model_types, wrappers = ["kimi_k2"], ["kimi_k25"]
    defaults = {"vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432, "moe_intermediate_size": 2048}
    defaults |= {"num_hidden_layers": 61, "num_attention_heads": 128, "max_position_embeddings": 4096}
    defaults |= {"first_k_dense_replace": 3, "n_routed_experts": 256, "num_experts_per_tok": 8}
    defaults |= {"routed_scaling_factor": 2.5, "n_group": 8, "topk_group": 4}
    inert_keys = [
        *("auto_map", "aux_loss_alpha", "seq_aux", "ep_size", "head_dim", "qk_head_dim", "num_key_value_heads"),
        *("scoring_func", "topk_method", "num_mtp_layers", "mlp_layer_types"),
    ]
    variant_keys = ["attention_bias", "mlp_bias"]
    prediction_blocks: ClassVar[PredictionBlocks] = "dropped"

    prediction_layers = override(hf="num_nextn_predict_layers", default=1)
    query_rank: Size | None = key(
        "q_lora_rank", _QUERY_RANK, default=1536, read=_read_query_rank, write=lambda model: model.query_rank or 0
    )
    latent_size: Size = key("kv_lora_rank", "attention.kv_lora_rank", default=512)
    rotated_size: Count = key("qk_rope_head_dim", gguf.ROTATED, default=64)
    qk_nope_head_dim: Count = config_key(128)
    query_size: Count = key(lambda model: model.qk_nope_head_dim + model.rotated_size, _QUERY_SIZE)
    head_value_size: Count = key("v_head_dim", "attention.value_length_mla", default=128)
    # To llama.cpp's cache, the latent vector is the one head of keys and of values.
    kv_heads = fixed(gguf.KV_HEADS, 1, needed=True)
    head_size = fixed(gguf.KEY_LENGTH, lambda model: model.latent_size + model.rotated_size, needed=True)
    value_size = fixed(gguf.VALUE_LENGTH, lambda model: model.latent_size)
    # transformers gives the norms inside the attention no epsilon from the config.
    latent_epsilon: float = key(default=1e-6, absent=lambda model: model.epsilon)
    scale_growth: Finite = key(
        lambda model: 0.1 * float(model.given_rope.get("mscale_all_dim") or 0), _SCALE_GROWTH, zero=0.0, written=False
    )
    attention_scale = key(_scale, absent=_llamacpp_scale)
    causal = fixed(gguf.CAUSAL, True, written=False)
    position_scale: float = fixed("attention.temperature_scale", 0.0, written=False)
    usual_gating = key(default="sigmoid", absent=_llamacpp_gating)
    rope_interleave: Literal[True] = config_key(True)
    moe_layer_freq: Literal[1] = config_key(1)

    @classmethod
    def read_keys(cls, keys: gguf.ArchitectureKeys) -> Self:
        if not all(keys.get(name, Size, zero=0) for name in (_QUERY_SIZE, gguf.EXPERT_COUNT, SHARED_COUNT)):
            raise keys.variant("attn_kv_b is in one piece, or there are no routed or no shared experts")
        return super().read_keys(keys)

    def config_rope(self) -> Rope:
        rope = head_rope(self.config, self.given_rope, self.rotated_size)
        if rope != rope.unscaled() and not rope.yarn:
            raise self.variant("RoPE has a scaling other than YaRN")
        return replace(rope, adjacent=True)

    def gguf_rope(self) -> Rope:
        if self.rotated_size >= self.query_size or self.rotated_size % 2:
            raise self.keys.error(gguf.ROTATED, f"{self.rotated_size} elements of a head cannot be rotated")
        rope = replace(read_rope(self.keys, self.rotated_size, self.context_length), adjacent=True)
        if rope != rope.unscaled(rope.factors[0]) and not rope.yarn:
            raise self.variant("RoPE is scaled by a table of factors")
        if rope.yarn and self.scale_growth:
            return replace(rope, magnitude=rope.magnitude / self.yarn_divisor(rope.yarn, self.scale_growth))
        return rope

    def yarn_divisor(self, yarn: Yarn, growth: float) -> float:
        """Returns what llama.cpp divides RoPE's magnitude by, where a file has a growth of the scale."""
        return yarn.magnitude

    def rope_keys(self) -> dict[str, Plain]:
        rope = self.rope
        gain = math.sqrt(self.attention_scale * self.query_size**0.5) / rope.magnitude - 1
        if not (rope.yarn and rope.yarn.factor > 1 and abs(gain) > 1e-6):
            return super().rope_keys()
        exact = gain / _stretch(rope)
        growth = round(exact, 5) if abs(round(exact, 5) - exact) < 3e-8 else exact
        magnitude = rope.magnitude * self.yarn_divisor(rope.yarn, growth)
        return rope_values(replace(rope, magnitude=magnitude))[0] | {_SCALE_GROWTH: growth}

    @staticmethod
    def approximates(wanted: Op, found: Op) -> bool:
        return isinstance(wanted, RmsNorm) and has_near_epsilon(wanted, found)

    @property
    def attention(self) -> LatentAttention:
        return LatentAttention(
            heads=self.heads,
            query_rank=self.query_rank,
            latent_size=self.latent_size,
            unrotated_size=self.query_size - self.rotated_size,
            value_size=self.head_value_size,
            scale=self.attention_scale,
            rope=self.rope,
            norm=RmsNorm(epsilon=self.latent_epsilon),
        )

    def mix(self, g: Builder, x: Tap, layer: int) -> Tap:
        return project(g, "attn", latent_attention(g, x, self.attention))

    def block_places(self, layer: int) -> Places:
        source, stored = ("q_b_proj", "attn_q_b") if self.query_rank else ("q_proj", "attn_q")
        queries = Place(f"self_attn.{source}", groups=self.heads), Place(stored, groups=self.heads)
        rows = self.heads * (self.attention.unrotated_size + self.head_value_size)
        both = Place("self_attn.kv_b_proj", shape=(rows, self.latent_size))
        return {
            **super().block_places(layer),
            "q_low": ("self_attn.q_a_proj", "attn_q_a"),
            "q_low_norm": ("self_attn.q_a_layernorm", "attn_q_a_norm"),
            **dict.fromkeys(("q_nope", "q"), queries),
            **dict.fromkeys(("latent", "k"), ("self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa")),
            "latent_norm": ("self_attn.kv_a_layernorm", "attn_kv_a_norm"),
            "q_latent": (replace(both, transform=Transpose()), "attn_k_b"),
            "context": (both, "attn_v_b"),
        }

    @staticmethod
    def tiny(sizes: TinySizes) -> dict[str, Any]:
        return _tiny(sizes) | {"q_lora_rank": 32, "n_group": 3, "topk_group": 2, "routed_scaling_factor": 2.5}


def _tiny(sizes: TinySizes) -> dict[str, Any]:
    return {
        **{"kv_lora_rank": 64, "qk_nope_head_dim": 32, "qk_rope_head_dim": sizes.head_size, "v_head_dim": 48},
        **{"first_k_dense_replace": 1, "n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 32},
        "rope_parameters": sizes.yarn | {"mscale": 0.707, "mscale_all_dim": 0.707},
        # transformers has no other choice for these two.
        **{"num_key_value_heads": sizes.heads, "rms_norm_eps": 1e-6},
    }


class DeepSeekV2(DeepSeekV3):
    model_type = "deepseek_v2"
    defaults = {"vocab_size": 102400, "hidden_size": 4096, "intermediate_size": 11008, "moe_intermediate_size": 1407}
    defaults |= {"num_hidden_layers": 32, "num_attention_heads": 32, "max_position_embeddings": 2048}
    defaults |= {"first_k_dense_replace": 0, "n_routed_experts": 64, "n_shared_experts": 2}
    defaults |= {"routed_scaling_factor": 1.0}
    # transformers never normalizes this family's shares.
    inert_keys = [*DeepSeekV3.inert_keys, "norm_topk_prob"]
    always_biased, usual_gating, group_leaders = [], "softmax", 1
    # llama.cpp scores a group of experts as V3 does.
    usual_limits = ["router"]

    topk_method: str | None = config_key("greedy")
    n_group: Count | None = config_key()
    groups = override(hf=lambda model: (model.n_group or 1) if model.topk_method == "group_limited_greedy" else 1)
    normalized = override(hf=None, default=False)

    @staticmethod
    def tiny(sizes: TinySizes) -> dict[str, Any]:
        return _tiny(sizes) | {"q_lora_rank": None, "n_shared_experts": 2}


def leading_dense_layers(model: Any) -> int:
    kinds = model.mlp_layer_types or ["dense"]
    if "dense" in kinds[(count := int(kinds.count("dense"))) :]:
        raise model.variant("there are dense blocks among the blocks of experts")
    return count


class Glm4MoeLite(DeepSeekV3):
    model_type = "glm4_moe_lite"
    defaults = {"vocab_size": 154880, "hidden_size": 2048, "intermediate_size": 10240, "moe_intermediate_size": 1536}
    defaults |= {"num_hidden_layers": 47, "num_attention_heads": 20, "max_position_embeddings": 202752}
    defaults |= {"rms_norm_eps": 1e-5, "q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256}
    defaults |= {"n_routed_experts": 64, "num_experts_per_tok": 4, "routed_scaling_factor": 1.8}
    defaults |= {"n_group": 1, "topk_group": 1}
    inert_keys = [*DeepSeekV3.inert_keys, "first_k_dense_replace"]
    prediction_blocks = "kept"

    mlp_layer_types: list[str] | None = config_key(None)
    dense_layers = override(hf=leading_dense_layers)

    @staticmethod
    def tiny(sizes: TinySizes) -> dict[str, Any]:
        return _tiny(sizes) | {"q_lora_rank": 32, "routed_scaling_factor": 1.8, "rope_parameters": sizes.rope}
