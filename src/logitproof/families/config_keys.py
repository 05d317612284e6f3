"""Validates the keys of `config.json` that a family reads, and decides what to do with the others."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, ValidationError

from logitproof.errors import InputError, VariantError
from logitproof.families.gguf_keys import MAX_COUNT
from logitproof.formats.validation import Schema, first_problem
from logitproof.graph.operators import Function

# Within float32's range, which is what GGUF stores.
Positive = Annotated[float, Field(gt=1e-37, lt=1e38)]
Epsilon = Annotated[float, Field(ge=0, lt=1e38)]
Size = Annotated[int, Field(gt=0, lt=2**32)]
Count = Annotated[int, Field(gt=0, le=MAX_COUNT)]

PredictionLayers = Annotated[int, Field(ge=0, le=64)] | None
FUNCTIONS: dict[str, Function] = {
    **dict.fromkeys(("swish", "silu"), "silu"),
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh"), "gelu_tanh"),
    "gelu": "gelu_erf",
    "relu2": "relu2",
    "relu": "relu",
}

_NO_EFFECT_ON_LOGITS = re.compile(
    r"_.*|.*_token_id|.*_version|.*dropout(_prob)?|gradient_checkpointing|(torch_)?dtype|output_.*|architectures|model_type|use_cache"
    r"|initializer_range|pretraining_tp|is_llama_config|transformers\.js_config|attn_implementation"
    r"|return_dict|id2label|label2id|chunk_size_feed_forward|no_repeat_ngram_size|use_flash_att.*"
    r"|.*_pdrop|cache_implementation|router_aux_loss_coef|router_jitter_noise|quantization_config"
)
_SOUNDS_MATHEMATICAL = re.compile(
    r"rope|rotary|att(n|ention)|norm|scal|window|cap|clip|clamp|bias|expert|head|layer|_act|mult|quant|logit"
    r"|causal"
)
# transformers can read these for any family.
_VARIANT_KEYS = ("partial_rotary_factor", "per_layer_config", "layer_types", "is_causal")


def validated_keys(schema: type[Schema], values: Mapping[str, Any], path: Path) -> Schema:
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        # A choice or a RoPE setting that is not listed here may well be one that transformers has.
        # So may a null for a key that has a default.
        optional = {(name,) for name, field in schema.model_fields.items() if not field.is_required()}
        if all(
            each["type"] in ("literal_error", "extra_forbidden") or (each["input"] is None and each["loc"] in optional)
            for each in error.errors()
        ):
            name = next(part for part in reversed(error.errors()[0]["loc"]) if isinstance(part, str))
            raise VariantError(f"{path}: this value of {name} has no native reference") from error
        raise InputError(f"{path}: {first_problem(error)}") from error


def activation_function(name: str, path: Path) -> Function:
    if name not in FUNCTIONS:
        raise VariantError(f"{path}: the activation {name!r} has no native reference")
    return FUNCTIONS[name]


def require_no_problem(problem: str | None, path: Path) -> None:
    if problem:
        raise InputError(f"{path}: {problem}")


def layers_of_type(layer_types: Sequence[str], layers: int, path: Path, *kinds: str) -> frozenset[int]:
    if len(layer_types) != layers:
        raise InputError(f"{path}: layer_types has {len(layer_types)} entries for {layers} blocks")
    return frozenset(layer for layer, kind in enumerate(layer_types) if kind in kinds)


def unread_keys(
    values: Mapping[str, Any], path: Path, known: Collection[str], variants: Collection[str] = ()
) -> tuple[str, ...]:
    """The keys that are set, and that neither the family nor transformers reads.

    `known` are those that the family reads, and those that its published checkpoints carry to no effect. transformers
    reads the `variants` and the reference does not, so a model that sets one has no native reference.
    """
    extra = {key: value for key, value in values.items() if key not in known}
    unread = [key for key, value in extra.items() if not (_NO_EFFECT_ON_LOGITS.fullmatch(key) or _neutral(key, value))]
    if found := {*_VARIANT_KEYS, *variants}.intersection(unread):
        raise VariantError(f"{path}: {min(found)} is set, which the built-in reference does not implement")
    return tuple(sorted(unread))


def sounds_mathematical(key: str) -> bool:
    return bool(_SOUNDS_MATHEMATICAL.search(key))


def _neutral(key: str, value: Any) -> bool:
    if key == "layer_types" and isinstance(value, list):
        return all(kind == "full_attention" for kind in value)
    return value is True if key == "is_causal" else not value or (key, value) == ("partial_rotary_factor", 1)
