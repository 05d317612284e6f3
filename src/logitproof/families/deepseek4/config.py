"""DeepSeek-V4's `config.json`, as DeepSeek writes it and as transformers does."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt

from logitproof.errors import InputError, VariantError
from logitproof.families.config_keys import (
    Count,
    Epsilon,
    Positive,
    Size,
    require_no_problem,
    unread_keys,
    validated_keys,
)
from logitproof.families.deepseek4.settings import DeepSeek4
from logitproof.families.experts import GroupedExpertsConfig
from logitproof.families.rope_config import ROPE_KEYS, given_rope, head_rope
from logitproof.graph.rope import Rope, single
from logitproof.graph.streams import StreamMix
from logitproof.layers.compressed_attention import INDEXED_GROUP_SIZE, CompressedAttention

_SPARSE, _HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"
GROUP_SIZES = {"sliding_attention": 0, _SPARSE: 4, _HEAVY: 128}
"""The usual ones, by transformers' type of block."""
_INERT_KEYS = ("expert_dtype", "topk_method", "num_nextn_predict_layers", "auto_map", "intermediate_size")


class _DeepSeek4Config(GroupedExpertsConfig):
    vocab_size: Size = 129280
    hidden_size: Size = 4096
    num_hidden_layers: Count = 43
    max_position_embeddings: Size = 1048576
    rms_norm_eps: Epsilon = 1e-6
    tie_word_embeddings: bool = False
    num_attention_heads: Count = 64
    num_key_value_heads: Literal[1] = 1
    head_dim: Count = 512
    qk_rope_head_dim: Count | None = None
    partial_rotary_factor: Positive | None = None
    q_lora_rank: Size = 1024
    sliding_window: Size = 128
    o_groups: Count = 8
    o_lora_rank: Size = 1024
    index_n_heads: Count = 64
    index_head_dim: Count = 128
    index_topk: Count = 512
    rope_theta: Positive = 1e4
    compress_rope_theta: Positive = 1.6e5
    layer_types: (
        list[Literal["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]] | None
    ) = None
    compress_ratios: list[Literal[0, 4, 128]] | None = None
    compress_rates: dict[str, Count] | None = None
    hc_mult: Annotated[int, Field(gt=0, le=64)] = 4
    hc_sinkhorn_iters: Count = 20
    hc_eps: Epsilon = 1e-6
    n_routed_experts: Count = 256
    num_experts_per_tok: Count = 6
    moe_intermediate_size: Size = 2048
    n_shared_experts: Literal[1] = 1
    routed_scaling_factor: Positive = 1.5
    norm_topk_prob: Literal[True] = True
    scoring_func: Literal["sqrtsoftplus"] = "sqrtsoftplus"
    mlp_layer_types: list[Literal["hash_moe", "moe"]] | None = None
    num_hash_layers: NonNegativeInt = 3
    hidden_act: Literal["silu"] = "silu"
    swiglu_limit: Positive = 10.0


def read_config(values: Mapping[str, Any], path: Path) -> tuple[DeepSeek4, tuple[str, ...]]:
    # transformers does not group this family's experts.
    config = validated_keys(_DeepSeek4Config, {**values, "n_group": 1, "first_k_dense_replace": 0}, path)
    layers, (rope, compressed_rope) = config.num_hidden_layers, _ropes(config, given_rope(values), path)
    attention = CompressedAttention(
        heads=config.num_attention_heads,
        query_rank=config.q_lora_rank,
        window=config.sliding_window,
        output_groups=config.o_groups,
        output_rank=config.o_lora_rank,
        index_heads=config.index_n_heads,
        index_size=config.index_head_dim,
        selected=config.index_topk,
        rope=rope,
        compressed_rope=compressed_rope,
    )
    require_no_problem(attention.problem, path)
    kinds = (config.mlp_layer_types or ["hash_moe"] * min(config.num_hash_layers, layers))[:layers]
    if "hash_moe" in kinds[kinds.count("hash_moe") :]:
        raise VariantError(f"{path}: routing by token id in any but the first blocks has no native reference")
    settings = DeepSeek4(
        vocab_size=config.vocab_size,
        width=config.hidden_size,
        layers=layers,
        context_length=config.max_position_embeddings,
        tied_head=config.tie_word_embeddings,
        biased=frozenset({"routing"}),
        attention=attention,
        group_sizes=_group_sizes(config, path),
        mix=StreamMix(streams=config.hc_mult, iterations=config.hc_sinkhorn_iters, epsilon=single(config.hc_eps)),
        experts=config.experts(path, "sqrt_softplus"),
        table_layers=kinds.count("hash_moe"),
        activation_limit=single(config.swiglu_limit),
        norm_epsilon=single(config.rms_norm_eps),
    )
    known = {*_DeepSeek4Config.model_fields, *ROPE_KEYS, *_INERT_KEYS}
    return settings, unread_keys(
        values, path, known, ("attention_bias", "mlp_bias", "compress_rate_csa", "compress_rate_hca")
    )


def _group_sizes(config: _DeepSeek4Config, path: Path) -> tuple[int, ...]:
    layers = config.num_hidden_layers
    by_kind = GROUP_SIZES | (config.compress_rates or {})
    # A GGUF tells the two kinds of block apart by their group size.
    if by_kind[_SPARSE] != INDEXED_GROUP_SIZE or by_kind[_HEAVY] == INDEXED_GROUP_SIZE:
        raise VariantError(f"{path}: these compress_rates have no native reference")
    listed = [kind for ratio in config.compress_ratios or () for kind, size in GROUP_SIZES.items() if size == ratio]
    usual = [_SPARSE if layer % 2 and layer > 2 else _HEAVY for layer in range(layers)]
    sizes = [by_kind[kind] for kind in config.layer_types or listed or usual]
    if len(sizes) < layers:
        raise InputError(f"{path}: the type of attention is given for {len(sizes)} of {layers} blocks")
    return tuple(sizes[:layers])


def _ropes(config: _DeepSeek4Config, given: Any, path: Path) -> list[Rope]:
    """Of the blocks without compressed keys, and of those with them. Only the latter are scaled."""
    if not isinstance(given, dict):
        raise InputError(f"{path}: rope_parameters and rope_scaling must be objects")
    if not all(isinstance(given.get(kind), dict) for kind in ("main", "compress")):
        is_yarn = "yarn" in (given.get("rope_type"), given.get("type"))
        scaled = ({"attention_factor": 1.0} if is_yarn else {}) | given | {"rope_theta": config.compress_rope_theta}
        given = {"main": {}, "compress": scaled}
    share = config.partial_rotary_factor or (config.qk_rope_head_dim or 0) / config.head_dim or 1 / 8
    outer = {"rope_theta": config.rope_theta, "partial_rotary_factor": share}
    outer["max_position_embeddings"] = config.max_position_embeddings
    ropes = (head_rope(given[kind], outer, path, config.head_dim) for kind in ("main", "compress"))
    return [replace(rope, adjacent=True, trailing=True) for rope in ropes]
