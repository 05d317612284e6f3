"""A checkpoint's `config.json` as a Spec, read as transformers reads it, and the reverse."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError

from logitproof.errors import InputError, VariantError
from logitproof.families import rope_config
from logitproof.families.config_keys import unread_keys
from logitproof.families.decoder.settings import Activation, Spec, grouped_heads, head_problem, local_layers
from logitproof.families.family import Family
from logitproof.families.gguf_keys import MAX_COUNT
from logitproof.families.rope_config import Positive, Rope, Size
from logitproof.formats.validation import first_problem
from logitproof.graph.rope import Rotary, single

_ACTIVATIONS: dict[str, Activation] = {
    **dict.fromkeys(("swish", "silu"), "silu"),
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh"), "gelu_tanh"),
    "gelu": "gelu_erf",
}
_LOCAL, _GLOBAL = "sliding_attention", "full_attention"
_ALWAYS_READ = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_FFN_ROLES = frozenset({"gate", "up", "ffn_out"})

Count = Annotated[int, Field(gt=0, le=MAX_COUNT)]


@dataclass(frozen=True)
class Config:
    spec: Spec
    biased_roles: frozenset[str]
    unread_keys: tuple[str, ...]


class _Keys(BaseModel):
    """The keys of all families. A default here stands for a key that the family does not have."""

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None
    head_dim: Count | None
    max_position_embeddings: Size
    rms_norm_eps: Annotated[float, Field(ge=0, lt=1e38)]
    tie_word_embeddings: bool
    rope_parameters: Rope
    local_rope_parameters: Rope | None = None
    is_causal: Literal[True] = True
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
    num_local_experts: Count | None = None
    num_experts_per_tok: Count | None = None
    moe_intermediate_size: Size | None = None
    norm_topk_prob: bool = True
    decoder_sparse_step: int = 1
    mlp_only_layers: list[int] | None = None


def read_config(family: Family, values: Mapping[str, Any], path: Path) -> Config:
    given = {"num_local_experts" if key == "num_experts" else key: value for key, value in values.items()}
    read = {*_ALWAYS_READ, *family.defaults, "is_causal", "rope_scaling", "rope_parameters"}
    known = {**family.defaults, **{key: value for key, value in given.items() if key in read}}
    keys = _validated_keys(known | _gathered_rope(known, path), path)
    activation = keys.hidden_activation or keys.hidden_act
    if activation not in _ACTIVATIONS:
        raise VariantError(f"{path}: the activation {activation!r} has no native reference")
    if keys.decoder_sparse_step != 1 or keys.mlp_only_layers:
        raise VariantError(f"{path}: dense blocks among blocks of experts have no native reference")
    if (keys.num_experts_per_tok or 0) > (keys.num_local_experts or 0):
        raise InputError(f"{path}: num_experts_per_tok is more than there are experts")
    heads = keys.num_attention_heads
    kv_heads, head_size = keys.num_key_value_heads or heads, keys.head_dim or keys.hidden_size // heads

    def rotary(rope: Rope) -> Rotary:
        rotated = int(head_size * rope.partial_rotary_factor)
        if rotated != head_size and "partial_rotary_factor" not in family.defaults:
            raise VariantError(f"{path}: partial_rotary_factor has no native reference in {family.model_type}")
        try:
            if problem := head_problem(heads, kv_heads, head_size, rotated):
                raise ValueError(problem)
            return rope.rotary(rotated // 2, keys.max_position_embeddings)
        except ValueError as error:
            raise InputError(f"{path}: {error}") from error

    local = _local_layers(family, keys, path)
    spec = Spec(
        vocab_size=keys.vocab_size,
        width=keys.hidden_size,
        ffn_width=keys.moe_intermediate_size or keys.intermediate_size,
        layers=keys.num_hidden_layers,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        head_map=grouped_heads(heads, kv_heads),
        context_length=keys.max_position_embeddings,
        norm_epsilon=single(keys.rms_norm_eps),
        rotary=rotary(keys.rope_parameters),
        attention_scale=single((keys.query_pre_attn_scalar or head_size) ** -0.5),
        causal=True,
        tied_head=keys.tie_word_embeddings,
        window=keys.sliding_window if local else None,
        local_layers=local,
        local_rotary=rotary(keys.local_rope_parameters) if local and keys.local_rope_parameters else None,
        score_cap=keys.attn_logit_softcapping and single(keys.attn_logit_softcapping),
        logit_cap=keys.final_logit_softcapping and single(keys.final_logit_softcapping),
        activation=_ACTIVATIONS[activation],
        experts=keys.num_local_experts or 0,
        experts_used=keys.num_experts_per_tok or 0,
        routing_normalized=keys.norm_topk_prob,
        **family.structure(keys.hidden_size),
    )
    attention = {role for role, source in spec.products.items() if source in ("attn_norm", "context")}
    biased = family.always_biased.union(attention if keys.attention_bias else (), _FFN_ROLES if keys.mlp_bias else ())
    extra = {key: value for key, value in given.items() if key not in read}
    return Config(spec, biased, unread_keys(family, extra, path))


def _validated_keys(values: dict[str, Any], path: Path) -> _Keys:
    try:
        return _Keys.model_validate(values)
    except ValidationError as error:
        # A choice or a RoPE setting that is not listed here may well be one that transformers has.
        if all(each["type"] in ("literal_error", "extra_forbidden") for each in error.errors()):
            key = error.errors()[0]["loc"]
            name = next(part for part in reversed(key) if isinstance(part, str))
            raise VariantError(f"{path}: this value of {name} has no native reference") from error
        raise InputError(f"{path}: {first_problem(error)}") from error


def _local_layers(family: Family, keys: _Keys, path: Path) -> frozenset[int]:
    if keys.layer_types is not None and len(keys.layer_types) != keys.num_hidden_layers:
        raise InputError(f"{path}: layer_types has {len(keys.layer_types)} entries for {keys.num_hidden_layers} blocks")
    if not (keys.use_sliding_window and keys.sliding_window):
        return frozenset()
    if keys.layer_types is not None:
        return frozenset(layer for layer, kind in enumerate(keys.layer_types) if kind == _LOCAL)
    periodic = local_layers(keys.num_hidden_layers, keys.sliding_window_pattern or family.local_period)
    return frozenset(layer for layer in periodic if layer >= keys.max_window_layers)


def _gathered_rope(config: dict[str, Any], path: Path) -> dict[str, Any]:
    """Before version 5, transformers spread these settings over several keys."""

    def gathered(rope: Any, theta: str) -> Any:
        if not isinstance(rope, dict):
            return rope
        rope = {
            "rope_type": rope.get("type", "default"),
            "rope_theta": config[theta],
            "partial_rotary_factor": config.get("partial_rotary_factor", 1.0),
            "original_max_position_embeddings": config["max_position_embeddings"],
        } | {key: value for key, value in rope.items() if key != "type" and (value is not None or key == "factor")}
        # Only Phi-3 has this key outside, where it wins, and its first releases gave LongRoPE other names.
        if "original_max_position_embeddings" in config:
            rope["original_max_position_embeddings"] = config["original_max_position_embeddings"]
            rope["rope_type"] = "longrope" if rope["rope_type"] in ("su", "yarn") else rope["rope_type"]
        if rope["rope_type"] not in rope_config.KINDS:
            raise VariantError(f"{path}: RoPE scaling {rope['rope_type']!r} has no native reference")
        return rope

    older, newer = config.get("rope_scaling") or {}, config.get("rope_parameters") or {}
    if "rope_local_base_freq" not in config:
        return {"rope_parameters": gathered(older or newer, "rope_theta")}
    try:
        full, local = (newer.get(_GLOBAL) or {}) | older, newer.get(_LOCAL) or {}
    except (AttributeError, TypeError) as error:
        raise InputError(f"{path}: rope_parameters and rope_scaling must be objects") from error
    return {
        "rope_parameters": gathered(full, "rope_theta"),
        "local_rope_parameters": gathered(local, "rope_local_base_freq"),
    }


def config_values(family: Family, spec: Spec, biased_roles: frozenset[str]) -> dict[str, Any]:
    """The nearest that the family's keys come to `spec`. Read it back to learn whether that is the same."""

    def rope(rotary: Rotary) -> dict[str, Any]:
        return rope_config.rope_parameters(rotary, spec.head_size, spec.context_length)

    activation = {kind: name for name, kind in _ACTIVATIONS.items()}[spec.activation]
    values = {
        "vocab_size": spec.vocab_size,
        "hidden_size": spec.width,
        "intermediate_size": spec.ffn_width,
        "num_hidden_layers": spec.layers,
        "num_attention_heads": spec.heads,
        "num_key_value_heads": spec.kv_heads,
        "head_dim": spec.head_size,
        "max_position_embeddings": spec.context_length,
        "original_max_position_embeddings": spec.rotary.long_after or spec.context_length,
        "rms_norm_eps": spec.norm_epsilon,
        "tie_word_embeddings": spec.tied_head,
        "hidden_act": activation,
        "hidden_activation": activation,
        "attention_bias": bool(biased_roles - _FFN_ROLES),
        "mlp_bias": bool(biased_roles & _FFN_ROLES),
        "query_pre_attn_scalar": round(spec.attention_scale**-2),
        "attn_logit_softcapping": spec.score_cap,
        "final_logit_softcapping": spec.logit_cap,
        "use_sliding_window": bool(spec.window),
        # Gemma builds a windowed mask even where no block uses it.
        "sliding_window": spec.window or (spec.context_length if family.local_period else None),
        "layer_types": [_LOCAL if layer in spec.local_layers else _GLOBAL for layer in range(spec.layers)],
        "num_local_experts": spec.experts,
        "num_experts_per_tok": spec.experts_used,
        "moe_intermediate_size": spec.ffn_width,
        "norm_topk_prob": spec.routing_normalized,
    }
    nested = {_GLOBAL: rope(spec.rotary), _LOCAL: rope(spec.local_rotary or spec.rotary)}
    return {key: value for key, value in values.items() if key in _ALWAYS_READ or key in family.defaults} | {
        "model_type": family.model_type,
        "rope_parameters": nested if "rope_local_base_freq" in family.defaults else nested[_GLOBAL],
    }
