"""Adds to a config that transformers 5 saved the keys by which publishers state the same settings."""

from typing import Any

from logitproof.families.rope_config import GLOBAL, LOCAL

_BESIDE_THE_SCALING = ("rope_theta", "partial_rotary_factor")


def with_older_keys(config: dict[str, Any]) -> dict[str, Any]:
    """Many engines read only these keys, and take a default where one is absent."""
    if "text_config" in config:
        return config | {"text_config": with_older_keys(config["text_config"])}
    return {"torch_dtype": config.get("dtype"), **_older_rope(config)} | config


def _older_rope(config: dict[str, Any]) -> dict[str, Any]:
    rope, older = config.get("rope_parameters"), {}
    # Gemma 4 was published with transformers 5's keys alone.
    if not rope or config["model_type"].startswith("gemma4"):
        return {}
    if GLOBAL in rope:
        if config["model_type"].startswith("gemma3"):
            older["rope_local_base_freq"] = rope[LOCAL]["rope_theta"]
        rope = rope[GLOBAL]
    older |= {key: rope[key] for key in _BESIDE_THE_SCALING if key in rope}
    scaling = {key: value for key, value in rope.items() if key not in _BESIDE_THE_SCALING}
    if scaling.keys() - {"rope_type", "type"}:
        older["rope_scaling"] = {"type": scaling["rope_type"], **scaling}
    return older
