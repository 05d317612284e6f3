"""Decides what to do with the keys of `config.json` that a family does not read."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from logitproof.errors import VariantError
from logitproof.families.family import Family

_NO_EFFECT_ON_LOGITS = re.compile(
    r"_.*|.*_token_id|.*_version|.*dropout|(torch_)?dtype|output_.*|architectures|model_type|use_cache"
    r"|initializer_range|pretraining_tp|is_llama_config|transformers\.js_config|attn_implementation"
    r"|return_dict|id2label|label2id|chunk_size_feed_forward|no_repeat_ngram_size|use_flash_att.*"
    r"|.*_pdrop|cache_implementation|router_aux_loss_coef|router_jitter_noise|quantization_config"
)
_SOUNDS_MATHEMATICAL = re.compile(
    r"rope|rotary|att(n|ention)|norm|scal|window|cap|clip|clamp|bias|expert|head|layer|_act|mult|quant|logit"
    r"|causal"
)
# transformers can read these for any family.
_VARIANT_KEYS = ("partial_rotary_factor", "per_layer_config", "layer_types")


def unread_keys(family: Family, extra: Mapping[str, Any], path: Path) -> tuple[str, ...]:
    """Of the `extra` keys, which the family does not read, those that are set and that transformers ignores too."""
    unread = [key for key, value in extra.items() if not (_NO_EFFECT_ON_LOGITS.fullmatch(key) or _neutral(key, value))]
    if variants := {*_VARIANT_KEYS, *family.variant_keys}.intersection(unread):
        raise VariantError(f"{path}: {min(variants)} is set, which the built-in reference does not implement")
    return tuple(sorted(set(unread) - set(family.inert_keys)))


def sounds_mathematical(key: str) -> bool:
    return bool(_SOUNDS_MATHEMATICAL.search(key))


def _neutral(key: str, value: Any) -> bool:
    if key == "layer_types" and isinstance(value, list):
        return all(kind == "full_attention" for kind in value)
    return not value or (key, value) == ("partial_rotary_factor", 1)
