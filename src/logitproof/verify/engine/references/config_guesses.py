"""Guesses why llama.cpp on a file differs from transformers on its checkpoint, as changes to the config."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from logitproof.families.gguf_keys import cause_of
from logitproof.formats.gguf_reader import GGUFFile
from logitproof.results.causes import key_remedy
from logitproof.results.findings import Finding, finding

# Most families name these settings alike. Each pair is GGUF's key and the key of transformers' config.
_SETTINGS = (
    ("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
    ("attention.layer_norm_epsilon", "layer_norm_eps"),
    ("attention.layer_norm_epsilon", "layer_norm_epsilon"),
    ("rope.freq_base", "rope_theta"),
    ("attention.scale", "attention_multiplier"),
    ("embedding_scale", "embedding_multiplier"),
    ("residual_scale", "residual_multiplier"),
    ("final_logit_softcapping", "final_logit_softcapping"),
    ("attention.sliding_window", "sliding_window"),
)


@dataclass(frozen=True)
class ConfigGuess:
    """A difference that may explain a wrong block."""

    finding: Finding
    config: Any
    """The source's config, changed to have that difference."""


def differing_settings(file: GGUFFile, config: Any) -> Iterator[ConfigGuess]:
    """Yields each setting that has another value in the file than in the config."""
    for key, name in _SETTINGS:
        changed, whole_key = copy.deepcopy(config), f"{file.architecture}.{key}"
        values = _rope_of(changed) if name == "rope_theta" else vars(changed.get_text_config())
        found, wanted = file.metadata.get(whole_key, 10000.0 if name == "rope_theta" else None), values.get(name)
        if type(found) in (int, float) and type(wanted) in (int, float) and np.float32(found) != np.float32(wanted):
            values[name] = found
            detail = f"{key} is {found:.7g} in the file and {wanted:.7g} in the source."
            remedy = key_remedy({whole_key: float(wanted or 0) if isinstance(found, float) else wanted})
            yield ConfigGuess(finding("file", cause_of(key), detail, remedy=remedy), changed)
    yield from _differing_scaling(file, copy.deepcopy(config))


def limits_of_llamacpp(config: Any) -> Iterator[ConfigGuess]:
    """Yields the config's settings that no GGUF can record."""
    rope = _rope_of(changed := copy.deepcopy(config))
    if rope.get("truncate") is False:
        rope["truncate"] = True
        detail = "llama.cpp rounds YaRN's bounds to whole dimensions, and the source does not."
        remedy = "No GGUF can change this. The engine must leave the bounds unrounded for this model."
        yield ConfigGuess(finding("engine", "rope_scaling", detail, remedy=remedy), changed)


def _differing_scaling(file: GGUFFile, changed: Any) -> Iterator[ConfigGuess]:
    """Compares the scaling of RoPE, which may slow only frequencies that take thousands of tokens to show."""
    settings, prefix = _rope_of(changed), f"{file.architecture}.rope.scaling."
    factor, original = (file.metadata.get(prefix + key) for key in ("factor", "original_context_length"))
    for rope in [each for each in settings.values() if isinstance(each, dict)] or [settings]:
        kind, differing = rope.get("rope_type"), {}
        if kind not in ("linear", "yarn", "llama3", "longrope") or rope.get("factor") == 1:
            continue
        if kind in ("llama3", "longrope"):
            is_lost = not any(name.startswith("rope_f") for name in file.tensors)
        else:
            is_lost = not factor or file.metadata.get(f"{prefix}type", "linear") != kind
            found = {"factor": factor, "original_max_position_embeddings": original}
            differing = {k: x for k, x in found.items() if x and rope.get(k) and np.float32(x) != np.float32(rope[k])}
        if is_lost or differing:
            how = "the file does not" if is_lost else f"the file has another {' and '.join(differing)}"
            rope |= {"rope_type": "default"} if is_lost else differing
            yield ConfigGuess(finding("file", "rope_scaling", f"the source scales RoPE by {kind}, and {how}."), changed)


def _rope_of(config: Any) -> dict[str, Any]:
    return getattr(config.get_text_config(), "rope_parameters", None) or {}
