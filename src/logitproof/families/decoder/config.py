"""A checkpoint's `config.json` as a decoder's settings, read as transformers reads it, and the reverse."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from logitproof.errors import InputError, VariantError
from logitproof.families.config_keys import (
    FUNCTIONS,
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
from logitproof.families.decoder.settings import Decoder, local_layers
from logitproof.families.decoder.traits import Traits
from logitproof.families.rope_config import ROPE_KEYS, head_rope, rope_parameters
from logitproof.graph.operators import Route
from logitproof.graph.rope import Rope, single
from logitproof.graph.taps import role_of
from logitproof.layers.attention import head_problem
from logitproof.layers.ffn import Experts

_LOCAL, _GLOBAL = "sliding_attention", "full_attention"
_ALWAYS_READ = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_FFN_ROLES = frozenset({"gate", "up", "ffn_out"})


class _DecoderConfig(BaseModel):
    """The keys of all these families. A default here stands for a key that the family does not have."""

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None
    head_dim: Count | None
    max_position_embeddings: Size
    rms_norm_eps: Epsilon
    tie_word_embeddings: bool
    hidden_act: str = ""
    hidden_activation: str = ""
    attention_bias: bool = False
    mlp_bias: bool = False
    query_pre_attn_scalar: Positive | None = None
    attn_logit_softcapping: Positive | None = None
    final_logit_softcapping: Positive | None = None
    use_sliding_window: bool = True
    sliding_window: Size | Literal[0] | None = None
    sliding_window_pattern: Count | None = None
    max_window_layers: int = 0
    layer_types: list[Literal["sliding_attention", "full_attention"]] | None = None
    num_local_experts: Count | Literal[0] | None = None
    num_experts_per_tok: Count | Literal[0] | None = None
    moe_intermediate_size: Size | None = None
    norm_topk_prob: bool = True
    decoder_sparse_step: int = 1
    mlp_only_layers: list[int] | None = None


def read_config(family: Traits, values: Mapping[str, Any], path: Path) -> tuple[Decoder, tuple[str, ...]]:
    given = {"num_local_experts" if key == "num_experts" else key: value for key, value in values.items()}
    read = {*_ALWAYS_READ, *family.defaults, *ROPE_KEYS}
    known = {**family.defaults, **{key: value for key, value in given.items() if key in read}}
    keys = validated_keys(_DecoderConfig, known, path)
    if keys.decoder_sparse_step != 1 or keys.mlp_only_layers:
        raise VariantError(f"{path}: dense blocks among blocks of experts have no native reference")
    if keys.num_local_experts and (keys.num_experts_per_tok or 0) > keys.num_local_experts:
        raise InputError(f"{path}: num_experts_per_tok is more than there are experts")
    heads = keys.num_attention_heads
    kv_heads, head_size = keys.num_key_value_heads or heads, keys.head_dim or keys.hidden_size // heads
    rope, local_rope = _ropes(known | {"max_position_embeddings": keys.max_position_embeddings}, head_size, path)
    require_no_problem(head_problem(heads, kv_heads, head_size, rope.size), path)
    local = _local_layers(family, keys, path)
    attention = ("q", "k", "v", "attn_proj" if "attn_proj" in family.block else "attn_out")
    settings = Decoder(
        vocab_size=keys.vocab_size,
        width=keys.hidden_size,
        ffn_width=keys.moe_intermediate_size or keys.intermediate_size,
        layers=keys.num_hidden_layers,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        context_length=keys.max_position_embeddings,
        norm_epsilon=single(keys.rms_norm_eps),
        rope=rope,
        attention_scale=single((keys.query_pre_attn_scalar or head_size) ** -0.5),
        tied_head=keys.tie_word_embeddings,
        biased=family.always_biased.union(
            attention if keys.attention_bias else (), _FFN_ROLES if keys.mlp_bias else ()
        ),
        window=keys.sliding_window if local else None,
        local_layers=local,
        local_rope=local_rope if local else None,
        score_cap=keys.attn_logit_softcapping and single(keys.attn_logit_softcapping),
        logit_cap=keys.final_logit_softcapping and single(keys.final_logit_softcapping),
        activation=activation_function(keys.hidden_activation or keys.hidden_act, path),
        experts=_experts(keys),
        head_norms=family.has_head_norms,
    )
    return settings, unread_keys(given, path, {*read, *family.own_keys, *family.inert_keys}, family.variant_keys)


def _experts(keys: _DecoderConfig) -> Experts | None:
    if not (keys.num_local_experts and keys.num_experts_per_tok):
        return None
    route = Route(used=keys.num_experts_per_tok, normalized=keys.norm_topk_prob)
    return Experts(
        count=keys.num_local_experts, units=keys.moe_intermediate_size or keys.intermediate_size, route=route
    )


def _local_layers(family: Traits, keys: _DecoderConfig, path: Path) -> frozenset[int]:
    listed = (
        None if keys.layer_types is None else layers_of_type(keys.layer_types, keys.num_hidden_layers, path, _LOCAL)
    )
    if not (keys.use_sliding_window and keys.sliding_window):
        return frozenset()
    if listed is not None:
        return listed
    periodic = local_layers(keys.num_hidden_layers, keys.sliding_window_pattern or family.local_period)
    return frozenset(layer for layer in periodic if layer >= keys.max_window_layers)


def _ropes(config: dict[str, Any], head_size: int, path: Path) -> tuple[Rope, Rope | None]:
    """Of the blocks without a window, and of those with one if the family sets theirs apart."""
    older, newer = config.get("rope_scaling") or {}, config.get("rope_parameters") or {}
    if "rope_local_base_freq" not in config:
        return head_rope(older or newer, config, path, head_size), None
    try:
        full, local = (newer.get(_GLOBAL) or {}) | older, newer.get(_LOCAL) or {}
    except (AttributeError, TypeError) as error:
        raise InputError(f"{path}: rope_parameters and rope_scaling must be objects") from error
    of_local = config | {"rope_theta": config["rope_local_base_freq"]}
    return head_rope(full, config, path, head_size), head_rope(local, of_local, path, head_size)


def config_values(family: Traits, model: Decoder) -> dict[str, Any]:
    activation = {kind: name for name, kind in FUNCTIONS.items()}[model.activation]
    biased_roles = set(map(role_of, model.biased))
    values = {
        "vocab_size": model.vocab_size,
        "hidden_size": model.width,
        "intermediate_size": model.ffn_width,
        "num_hidden_layers": model.layers,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.kv_heads,
        "head_dim": model.head_size,
        "max_position_embeddings": model.context_length,
        "original_max_position_embeddings": model.rope.long_after or model.context_length,
        "rms_norm_eps": model.norm_epsilon,
        "tie_word_embeddings": model.tied_head,
        "hidden_act": activation,
        "hidden_activation": activation,
        "attention_bias": bool(biased_roles - _FFN_ROLES),
        "mlp_bias": bool(biased_roles & _FFN_ROLES),
        "query_pre_attn_scalar": round(model.attention_scale**-2),
        "attn_logit_softcapping": model.score_cap,
        "final_logit_softcapping": model.logit_cap,
        "use_sliding_window": bool(model.window),
        # Gemma builds a windowed mask even where no block uses it.
        "sliding_window": model.window or (model.context_length if family.local_period else None),
        "layer_types": [_LOCAL if layer in model.local_layers else _GLOBAL for layer in range(model.layers)],
    }
    if experts := model.experts:
        values |= dict.fromkeys(("intermediate_size", "moe_intermediate_size"), experts.units)
        values |= {"num_local_experts": experts.count, "num_experts_per_tok": experts.route.used}
        values["norm_topk_prob"] = experts.route.normalized
    ropes = {_GLOBAL: model.rope, _LOCAL: model.local_rope or model.rope}
    nested = {kind: rope_parameters(rope, model.context_length) for kind, rope in ropes.items()}
    return {key: value for key, value in values.items() if key in _ALWAYS_READ or key in family.defaults} | {
        "rope_parameters": nested if "rope_local_base_freq" in family.defaults else nested[_GLOBAL],
    }
