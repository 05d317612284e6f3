"""LFM2: most blocks mix the tokens by a short convolution, and a few by attention. It may have experts."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, NonNegativeInt

from logitproof.errors import InputError
from logitproof.families.config_keys import (
    Count,
    Epsilon,
    Positive,
    Size,
    require_no_problem,
    unread_keys,
    validated_keys,
)
from logitproof.families.experts import DENSE_LAYERS, GATING, expert_keys, read_experts, read_gating, router_keys
from logitproof.families.family import Family, GGUFValues, Hyperparameters, Places
from logitproof.families.gguf_keys import (
    EXPERT_WIDTH,
    KV_HEADS,
    MAX_COUNT,
    RMS_EPSILON,
    WINDOW,
    ArchitectureKeys,
    extent_keys,
)
from logitproof.families.places import OUTSIDE, QKV, expert_places
from logitproof.families.rope_config import ROPE_KEYS, config_rope
from logitproof.families.rope_keys import read_rope, rope_values
from logitproof.families.tensor_map import Place
from logitproof.formats.gguf_writer import Plain
from logitproof.graph.builder import Builder
from logitproof.graph.graph import Graph
from logitproof.graph.operators import Activate, RmsNorm, Route, Scores
from logitproof.graph.rope import Rope, single
from logitproof.layers.attention import attention, grouped_heads, head_problem
from logitproof.layers.ffn import Experts, experts, ffn
from logitproof.layers.residual import project, write
from logitproof.layers.short_convolution import short_convolution

_LENGTH = "shortconv.l_cache"
_OTHER_NAMES = {"tie_embedding": "tie_word_embeddings", "block_ff_dim": "intermediate_size"}


class _Lfm2Config(BaseModel):
    vocab_size: Size = 65536
    hidden_size: Size = 2560
    intermediate_size: Size = 12288
    num_hidden_layers: Count = 32
    num_attention_heads: Count = 32
    num_key_value_heads: Count = 8
    max_position_embeddings: Size = 128000
    norm_eps: Epsilon = 1e-5
    tie_word_embeddings: bool = True
    conv_bias: Literal[False] = False
    conv_L_cache: Count = 3
    block_multiple_of: Size = 256
    block_ffn_dim_multiplier: Positive = 1.0
    block_auto_adjust_ff_dim: bool = True
    full_attn_idxs: list[int] | None = None
    layer_types: list[Literal["conv", "full_attention"]] | None = None


class _Lfm2MoeConfig(_Lfm2Config):
    hidden_size: Size = 2048
    intermediate_size: Size = 7168
    moe_intermediate_size: Size = 1792
    num_dense_layers: NonNegativeInt = 2
    num_experts: Count = 32
    num_experts_per_tok: Count = 4
    routed_scaling_factor: Positive = 1.0
    norm_topk_prob: bool = True
    use_expert_bias: Literal[True] = True

    def experts(self, path: Path) -> Experts:
        scale = single(self.routed_scaling_factor)
        route = Route(used=self.num_experts_per_tok, gating="sigmoid", normalized=self.norm_topk_prob, scale=scale)
        layer = Experts(
            count=self.num_experts, units=self.moe_intermediate_size, route=route, dense_layers=self.num_dense_layers
        )
        require_no_problem(layer.problem, path)
        return layer


@dataclass(frozen=True, kw_only=True)
class Lfm2(Hyperparameters):
    heads: int
    kv_heads: tuple[int, ...]
    """For each block. One with none has a convolution."""
    ffn_width: int
    convolution_length: int
    norm_epsilon: float
    rope: Rope
    window: int | None = None
    experts: Experts | None = None

    def experts_in(self, layer: int) -> Experts | None:
        return self.experts if self.experts and layer >= self.experts.dense_layers else None


@dataclass(frozen=True, kw_only=True)
class Lfm2Family(Family[Lfm2]):
    has_experts: bool = False

    def read_config(self, values: Mapping[str, Any], path: Path) -> tuple[Lfm2, tuple[str, ...]]:
        renamed = {new: values[old] for old, new in _OTHER_NAMES.items() if old in values}
        config = validated_keys(_Lfm2MoeConfig if self.has_experts else _Lfm2Config, {**values, **renamed}, path)
        blocks, heads, units = range(config.num_hidden_layers), config.num_attention_heads, config.intermediate_size
        listed = blocks if config.full_attn_idxs is None else config.full_attn_idxs
        attends = [kind != "conv" for kind in config.layer_types or ()] or [layer in listed for layer in blocks]
        if len(attends) != len(blocks):
            raise InputError(f"{path}: layer_types has {len(attends)} entries for {len(blocks)} blocks")
        require_no_problem(
            head_problem(heads, config.num_key_value_heads, size := config.hidden_size // heads, size), path
        )
        if config.block_auto_adjust_ff_dim and not self.has_experts:
            units = int(config.block_ffn_dim_multiplier * int(2 * units / 3))
            units += -units % config.block_multiple_of
        settings = Lfm2(
            vocab_size=config.vocab_size,
            width=config.hidden_size,
            layers=len(blocks),
            context_length=config.max_position_embeddings,
            tied_head=config.tie_word_embeddings,
            heads=heads,
            kv_heads=tuple(config.num_key_value_heads * each for each in attends),
            ffn_width=units,
            convolution_length=config.conv_L_cache,
            norm_epsilon=single(config.norm_eps),
            rope=config_rope(values, path, size, config.max_position_embeddings, base=1e6),
            experts=config.experts(path) if isinstance(config, _Lfm2MoeConfig) else None,
            biased=frozenset({"routing"}),
        )
        # Published configs repeat the sizes under the names that their makers' own code has.
        repeats = {key for key in values if key.startswith(("block_", "conv_")) or key in ("num_heads", "use_pos_enc")}
        known = {*type(config).model_fields, *_OTHER_NAMES, *ROPE_KEYS, *repeats}
        return settings, unread_keys(values, path, known, variants=["head_dim"])

    def read_keys(self, keys: ArchitectureKeys) -> Lfm2:
        extent, heads = keys.extent(), keys.count("attention.head_count")
        kv_heads, size = keys.sizes_by_block(KV_HEADS, heads, MAX_COUNT), extent["width"] // heads
        for problem in filter(None, (head_problem(heads, count, size, size) for count in kv_heads if count)):
            raise keys.error("attention.head_count", problem)
        keys.require_head_size(size)
        experts = None
        if self.has_experts:
            experts = read_experts(keys, keys.size(EXPERT_WIDTH), gating=read_gating(keys, "sigmoid"))
            experts = replace(experts, dense_layers=keys.optional_size(DENSE_LAYERS) or 0)
        else:
            keys.require_no_experts()
        # Without the mask, the convolution looks ahead as well.
        keys.require("attention.causal", True)
        return Lfm2(
            **extent,
            heads=heads,
            kv_heads=kv_heads,
            ffn_width=keys.size("feed_forward_length"),
            convolution_length=keys.count(_LENGTH),
            norm_epsilon=keys.real(RMS_EPSILON, zero_allowed=True),
            rope=read_rope(keys, size, extent["context_length"]),
            window=None if experts else keys.optional_size(WINDOW),
            experts=experts,
        )

    def gguf_values(self, settings: Lfm2) -> GGUFValues:
        routed: dict[str, Plain] = {}
        if layer := settings.experts:
            routed = expert_keys(layer) | {DENSE_LAYERS: layer.dense_layers, GATING: router_keys(layer.route)[GATING]}
        return {
            **extent_keys(settings),
            "feed_forward_length": settings.ffn_width,
            "attention.head_count": settings.heads,
            **routed,
            KV_HEADS: list(settings.kv_heads),
            _LENGTH: settings.convolution_length,
            RMS_EPSILON: settings.norm_epsilon,
            **rope_values(settings.rope)[0],
            **({WINDOW: settings.window} if settings.window else {}),
        }, {}

    def build(self, g: Builder, settings: Lfm2) -> Graph:
        norm, size = RmsNorm(epsilon=settings.norm_epsilon), settings.width // settings.heads
        stream = g.embed()
        for layer in g.blocks():
            x = g.norm("attn_norm", stream, norm)
            if kv_heads := settings.kv_heads[layer]:
                head_map = grouped_heads(settings.heads, kv_heads)
                scores = Scores(head_size=size, head_map=head_map, scale=single(size**-0.5), window=settings.window)
                mixed = attention(g, x, scores, settings.rope, head_norm=norm)
            else:
                mixed = short_convolution(g, x, settings.convolution_length)
            stream = write(g, "attn", stream, project(g, "attn", mixed))
            x, routed, silu = g.norm("ffn_norm", stream, norm), settings.experts_in(layer), Activate(function="silu")
            fed = experts(g, x, routed, silu) if routed else project(g, "ffn", ffn(g, x, settings.ffn_width, silu))
            stream = write(g, "ffn", stream, fed)
        return g.finish(stream, norm)

    def places(self, settings: Lfm2, layer: int | None) -> Places:
        if layer is None:
            return {**OUTSIDE, "final_norm": ("model.embedding_norm", "token_embd_norm")}
        shared: Places = {
            "attn_norm": ("operator_norm", "attn_norm"),
            "ffn_norm": ("ffn_norm", "ffn_norm"),
            "gate": ("feed_forward.w1", "ffn_gate"),
            "up": ("feed_forward.w3", "ffn_up"),
            "ffn_out": ("feed_forward.w2", "ffn_down"),
        }
        if settings.experts_in(layer):
            bias = Place("feed_forward.expert_bias", suffix=False), "exp_probs_b"
            shared = {**shared, **expert_places("ffn_out", "feed_forward", ("w1", "w3", "w2")), "routing": bias}
        if settings.kv_heads[layer]:
            norms = {f"{side}_norm": (f"self_attn.{side}_layernorm", f"attn_{side}_norm") for side in "qk"}
            return {**shared, **QKV, **norms, "attn_out": ("self_attn.out_proj", "attn_output")}
        kernel = Place("conv.conv", shape=(settings.width, 1, settings.convolution_length))
        return {
            **shared,
            **dict.fromkeys(("conv_gate_in", "conv_gate_out", "conv_values"), ("conv.in_proj", "shortconv.in_proj")),
            "conv": (kernel, Place("shortconv.conv", float32=True)),
            "attn_out": ("conv.out_proj", "shortconv.out_proj"),
        }


LFM2 = Lfm2Family(architecture="lfm2", model_type="lfm2", llamacpp_labels={"embed": "model.embed_tokens"})
LFM2_MOE = replace(LFM2, architecture="lfm2moe", model_type="lfm2_moe", has_experts=True, needed_keys=(GATING,))
