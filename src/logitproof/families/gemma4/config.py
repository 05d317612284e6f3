"""Gemma 4's `config.json`, read as transformers reads it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, NonNegativeInt

from logitproof.errors import InputError, VariantError
from logitproof.families.config_keys import (
    Count,
    Epsilon,
    Positive,
    Size,
    activation_function,
    layers_of_type,
    require_no_problem,
    unread_keys,
    validated_keys,
)
from logitproof.families.decoder.settings import local_layers
from logitproof.families.gemma4.settings import Gemma4
from logitproof.families.rope_config import head_rope
from logitproof.graph.operators import Route
from logitproof.graph.rope import Rope, single
from logitproof.layers.attention import head_problem
from logitproof.layers.ffn import Experts

_LOCAL, _GLOBAL = "sliding_attention", "full_attention"
_USUAL_ROPES = {
    _LOCAL: {"rope_type": "default", "rope_theta": 1e4},
    _GLOBAL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


class _Heads(BaseModel):
    model_config = ConfigDict(extra="forbid")

    head_dim: Count | None = None
    num_key_value_heads: Count | None = None


class _Gemma4Config(BaseModel):
    vocab_size: Size = 262144
    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_hidden_layers: Count = 30
    num_attention_heads: Count = 8
    num_key_value_heads: Count = 4
    head_dim: Count = 256
    global_head_dim: Count = 512
    num_global_key_value_heads: Count | None = None
    per_layer_config: dict[int, _Heads] | None = None
    hidden_activation: str = "gelu_pytorch_tanh"
    max_position_embeddings: Size = 131072
    rms_norm_eps: Epsilon = 1e-6
    tie_word_embeddings: bool = True
    rope_parameters: dict[str, Any] | None = None
    sliding_window: Size = 512
    layer_types: list[Literal["sliding_attention", "full_attention"]] | None = None
    final_logit_softcapping: Positive | None = None
    use_bidirectional_attention: Literal["vision"] | None = None
    vocab_size_per_layer_input: Size = 262144
    hidden_size_per_layer_input: Count | Literal[0] | None = 256
    attention_k_eq_v: bool = False
    num_kv_shared_layers: NonNegativeInt = 0
    use_double_wide_mlp: bool = False
    enable_moe_block: bool = False
    num_experts: Count | None = None
    top_k_experts: Count | None = None
    moe_intermediate_size: Size | None = None


def read_config(values: Mapping[str, Any], path: Path) -> tuple[Gemma4, tuple[str, ...]]:
    config = validated_keys(_Gemma4Config, values, path)
    layers, heads, context = config.num_hidden_layers, config.num_attention_heads, config.max_position_embeddings
    local = (
        local_layers(layers, 6)
        if config.layer_types is None
        else layers_of_type(config.layer_types, layers, path, _LOCAL)
    )
    # transformers gives the last block no window, whatever the config says.
    local -= {layers - 1}
    sizes, ropes, given = _head_sizes(config, local), dict[str, Rope](), config.rope_parameters or _USUAL_ROPES
    for layer, (size, kv_heads) in enumerate(sizes):
        kind = _LOCAL if layer in local else _GLOBAL
        require_no_problem(head_problem(heads, kv_heads, size, size), path)
        defaults = {"rope_theta": _USUAL_ROPES[kind]["rope_theta"], "max_position_embeddings": context}
        rope = head_rope(given.get(kind, {}), defaults, path, size)
        if ropes.setdefault(kind, rope) != rope:
            raise VariantError(f"{path}: blocks of one type with heads of two sizes have no native reference")
    if config.hidden_size_per_layer_input and config.vocab_size_per_layer_input != config.vocab_size:
        raise VariantError(f"{path}: a vocab_size_per_layer_input other than vocab_size has no native reference")
    own_kv_layers = layers - config.num_kv_shared_layers
    is_wide = [config.use_double_wide_mlp and layer >= own_kv_layers for layer in range(layers)]
    settings = Gemma4(
        vocab_size=config.vocab_size,
        width=config.hidden_size,
        layers=layers,
        context_length=context,
        tied_head=config.tie_word_embeddings,
        heads=heads,
        kv_heads=tuple(kv_heads for _, kv_heads in sizes),
        ffn_widths=tuple(config.intermediate_size * (1 + each) for each in is_wide),
        rope=ropes[_GLOBAL],
        local_rope=ropes.get(_LOCAL, ropes[_GLOBAL].unscaled()),
        window=config.sliding_window,
        local_layers=local,
        own_kv_layers=own_kv_layers,
        values_from_keys=config.attention_k_eq_v,
        layer_embed_width=config.hidden_size_per_layer_input or 0,
        experts=_experts(config, path) if config.enable_moe_block else None,
        norm_epsilon=single(config.rms_norm_eps),
        logit_cap=config.final_logit_softcapping and single(config.final_logit_softcapping),
        activation=activation_function(config.hidden_activation, path),
    )
    if settings.sharing_problem:
        raise VariantError(f"{path}: {settings.sharing_problem}, which has no native reference")
    return settings, unread_keys(
        values, path, {*_Gemma4Config.model_fields, "expert_intermediate_size"}, ["attention_bias"]
    )


def _head_sizes(config: _Gemma4Config, local: frozenset[int]) -> list[tuple[int, int]]:
    """The size of each block's heads, and its number of key heads."""
    layers, own = range(config.num_hidden_layers), config.per_layer_config
    if own is None:
        kv_heads = config.num_global_key_value_heads if config.attention_k_eq_v else None
        own = dict.fromkeys(set(layers) - local, _Heads(head_dim=config.global_head_dim, num_key_value_heads=kv_heads))
    by_block = (own.get(layer, _Heads()) for layer in layers)
    return [
        (each.head_dim or config.head_dim, each.num_key_value_heads or config.num_key_value_heads) for each in by_block
    ]


def _experts(config: _Gemma4Config, path: Path) -> Experts:
    if not (config.num_experts and config.top_k_experts and config.moe_intermediate_size):
        raise InputError(f"{path}: enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size")
    layer = Experts(
        count=config.num_experts, units=config.moe_intermediate_size, route=Route(used=config.top_k_experts)
    )
    require_no_problem(layer.problem, path)
    return layer
