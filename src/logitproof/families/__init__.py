"""The families that have a native reference."""

from importlib import import_module

from logitproof.families.family import Family

_MODULES = (
    "llama",
    "qwen",
    "phi3",
    "gemma",
    "qwen35",
    "gemma4",
    "gpt_oss",
    "glm4_moe",
    "mistral3",
    "smollm3",
    "olmo",
    "deepseek2",
    "nemotron_h",
    "lfm2",
    "granite",
    "gpt2",
    "gpt_neox",
    "bert",
    "deepseek4",
    "qwen3_next",
    "qwen3_vl",
    "qwen4",
    "minimax",
    "deepseek32",
)
"""Each public class of these modules that has an architecture is a family."""

FAMILIES: tuple[type[Family], ...] = tuple(
    each
    for module in (import_module(f"{__name__}.{name}") for name in _MODULES)
    for name, each in vars(module).items()
    if hasattr(each, "architecture") and each.__module__ == module.__name__ and not name.startswith("_")
)
MODEL_TYPES = tuple(dict.fromkeys(family.model_type for family in FAMILIES))
WRAPPERS = {name: family for family in FAMILIES for name in vars(family).get("wrappers", ())}
"""Each of these multimodal models runs text through its `text_config` unchanged, by default with the given family."""
