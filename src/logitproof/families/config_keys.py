"""Validates the keys of `config.json` that a family reads, and decides what to do with the others."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from logitproof.errors import InputError, VariantError
from logitproof.families.limits import validator
from logitproof.formats.validation import first_problem

_NO_EFFECT_ON_LOGITS = (
    r"_.*|.*_token_id|.*_version|.*dropout(_prob)?|gradient_checkpointing|(torch_)?dtype|output_.*|architectures|model_type|use_cache"
    r"|initializer_range|pretraining_tp|is_llama_config|transformers\.js_config|attn_implementation"
    r"|return_dict|id2label|label2id|chunk_size_feed_forward|no_repeat_ngram_size|use_flash_att.*"
    r"|.*_pdrop|cache_implementation|router_aux_loss_coef|router_jitter_noise|quantization(_config)?"
)
_SOUNDS_MATHEMATICAL = re.compile(
    r"rope|rotary|att(n|ention)|norm|scal|window|cap|clip|clamp|bias|expert|head|layer|_act|mult|quant|logit"
    r"|causal"
)
# transformers can read these for any family.
_VARIANT_KEYS = ("partial_rotary_factor", "per_layer_config", "layer_types", "is_causal")


@dataclass(frozen=True)
class Config:
    path: Path
    values: Mapping[str, Any]
    """These are the keys that the family reads, with its defaults filled in."""

    def checked(self, name: str, value: Any, kind: Any) -> Any:
        """Returns the value of the key `name` as the type `kind`, or refuses it."""
        try:
            return validator(kind).validate_python(value)
        except ValidationError as error:
            # A null, or a choice that is not listed here, may well be something that transformers can run.
            if value is None or all(each["type"] in ("literal_error", "extra_forbidden") for each in error.errors()):
                inner = [part for part in error.errors()[0]["loc"] if isinstance(part, str)]
                raise self.variant(f"{inner[-1] if inner else name} is {error.errors()[0]['input']!r}") from error
            raise InputError(f"{self.path}: {name}: {first_problem(error)}") from error

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.path}: {problem}")

    def variant(self, what: str) -> VariantError:
        return VariantError(f"{self.path}: {what}, which the built-in reference does not implement")

    def unused(self, given: Mapping[str, Any], inert: Collection[str], variants: Collection[str]) -> tuple[str, ...]:
        """Returns the keys that are set and that nothing reads. It refuses the `variants`, which transformers reads."""
        unread = {key for key, value in given.items() if key not in self.values and not _is_neutral(key, value)}
        ignored = {key for key in unread if any(re.fullmatch(each, key) for each in (_NO_EFFECT_ON_LOGITS, *inert))}
        if found := unread & {*variants, *(key for key in _VARIANT_KEYS if key not in ignored)}:
            raise self.variant(f"{min(found)} is set")
        return tuple(sorted(unread - ignored))


def has_no_effect(key: str) -> bool:
    return bool(re.fullmatch(_NO_EFFECT_ON_LOGITS, key))


def sounds_mathematical(key: str) -> bool:
    return bool(_SOUNDS_MATHEMATICAL.search(key))


def _is_neutral(key: str, value: Any) -> bool:
    if key == "layer_types" and isinstance(value, list):
        return all(kind == "full_attention" for kind in value)
    return value is True if key == "is_causal" else not value or (key, value) == ("partial_rotary_factor", 1)
