"""A small config of each native family, with sizes drawn from a seed."""

from random import Random
from typing import Any

from logitproof.families import FAMILIES
from logitproof.families.rope import WithRope
from logitproof.families.tiny import TinySizes

_COMMON_SIZES = ("vocab_size", "width", "ffn_width", "layers", "heads", "kv_heads", "context_length", "epsilon")


def random_config(model_type: str, random: Random, wide: bool = False) -> dict[str, Any]:
    """`wide` makes every row a multiple of 256, which K-quants need."""
    return config_with(TinySizes(random, wide=wide), model_type)


def config_with(sizes: TinySizes, model_type: str) -> dict[str, Any]:
    family = next(each for each in FAMILIES if each.model_type == model_type)
    config: dict[str, Any] = {
        "model_type": model_type,
        "pad_token_id": None,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    for name in _COMMON_SIZES:
        if isinstance(key := family.declarations[name].hf, str):
            config[key] = getattr(sizes, name)
    if issubclass(family, WithRope):
        config["rope_parameters"] = sizes.rope
    return config | family.tiny(sizes)
