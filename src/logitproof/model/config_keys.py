"""Decides what to do with the keys of `config.json` that a family does not read."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from logitproof.errors import UnsupportedError

_NO_EFFECT_ON_LOGITS = re.compile(
    r"_.*|.*_token_id|.*_version|.*dropout|(torch_)?dtype|output_.*|architectures|model_type|use_cache"
    r"|initializer_range|pretraining_tp|is_llama_config|transformers\.js_config|attn_implementation"
    r"|return_dict|id2label|label2id|chunk_size_feed_forward|no_repeat_ngram_size|use_flash_att.*"
    r"|.*_pdrop|cache_implementation|router_aux_loss_coef|router_jitter_noise"
)
_SOUNDS_MATHEMATICAL = re.compile(
    r"rope|rotary|att(n|ention)|norm|scal|window|cap|clip|clamp|bias|expert|head|layer|_act|mult|quant|logit"
    r"|causal"
)


def unread_keys(extra: Mapping[str, Any], path: Path) -> tuple[str, ...]:
    """The keys to report as not checked. One that is set and may change the mathematics is refused."""
    unread = [key for key, value in extra.items() if not (_NO_EFFECT_ON_LOGITS.fullmatch(key) or _neutral(key, value))]
    for key in unread:
        if _SOUNDS_MATHEMATICAL.search(key):
            raise UnsupportedError(f"{path}: {key!r} may change what the model computes, and is not supported")
    return tuple(sorted(unread))


def _neutral(key: str, value: Any) -> bool:
    if key == "layer_types" and isinstance(value, list):
        return all(kind == "full_attention" for kind in value)
    return value is None or value is False or value in ({}, []) or (key, value) == ("partial_rotary_factor", 1)
