"""Compares the keys that most families name alike with the config. This needs no prompt to reach their effect."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from logitproof.families.gguf_keys import LONG_FACTORS, SHORT_FACTORS, cause_of
from logitproof.formats.stored import StoredTensor
from logitproof.formats.thresholds import threshold

Keys = Mapping[str, bool | int | float | str]
"""Values for a file's keys, whose names omit the architecture."""

_ORIGINAL = "rope.scaling.original_context_length"
# Each pair is GGUF's key and the key of transformers' config.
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
class DeclaredDifference:
    cause: str
    detail: str
    keys: Keys
    """What the keys would be if they were as in the config. There are none if the file lacks a tensor instead."""


def differing_settings(
    stated: Mapping[str, Any], config: Any, tensors: Mapping[str, StoredTensor]
) -> Iterator[DeclaredDifference]:
    """Yields each setting that has another value among the file's `stated` keys than in the config."""
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    for key, name in _SETTINGS:
        found = stated.get(key, 10000.0 if name == "rope_theta" else None)
        wanted = (rope if name == "rope_theta" else vars(text)).get(name)
        if type(found) in (int, float) and type(wanted) in (int, float) and np.float32(found) != np.float32(wanted):
            detail = f"{key} is {found:.7g} in the file and {wanted:.7g} in the source."
            yield DeclaredDifference(cause_of(key), detail, {key: type(found)(wanted)})
    for each in [x for x in rope.values() if isinstance(x, dict)] or [rope]:
        yield from _differing_scaling(stated, each, tensors)


def _differing_scaling(
    stated: Mapping[str, Any], rope: Mapping[str, Any], tensors: Mapping[str, StoredTensor]
) -> Iterator[DeclaredDifference]:
    """Compares the scaling of RoPE, which may slow only frequencies that take thousands of tokens to show."""
    kind = rope.get("rope_type")
    if kind not in ("linear", "yarn", "llama3", "longrope") or (rope.get("factor") == 1 and kind != "longrope"):
        return
    lost = f"The source scales RoPE by {kind}, and the file does not."
    if kind in ("llama3", "longrope"):
        if not any(name.startswith("rope_f") for name in tensors):
            yield DeclaredDifference("rope_scaling", lost, {})
        for name, key in ((LONG_FACTORS, "long_factor"), (SHORT_FACTORS, "short_factor")):
            if name in tensors and rope.get(key) and not _is_table(tensors[name], rope[key]):
                yield DeclaredDifference("rope_scaling", f"{name} is not the source's {key}.", {})
        wanted, found = rope.get("original_max_position_embeddings"), stated.get(_ORIGINAL)
        if kind == "longrope" and wanted and found not in (None, wanted):
            detail = f"{_ORIGINAL} is {found} in the file and {wanted} in the source."
            yield DeclaredDifference("rope_scaling", detail, {_ORIGINAL: wanted})
        return
    keys: dict[str, bool | int | float | str] = {"rope.scaling.type": kind}
    if rope.get("factor"):
        keys["rope.scaling.factor"] = float(rope["factor"])
    if original := rope.get("original_max_position_embeddings"):
        keys[_ORIGINAL] = original
    numbers = {key: x for key, x in keys.items() if not isinstance(x, str) and stated.get(key)}
    if not stated.get("rope.scaling.factor") or stated.get("rope.scaling.type", "linear") != kind:
        yield DeclaredDifference("rope_scaling", lost, keys)
    elif others := {key: x for key, x in numbers.items() if np.float32(x) != np.float32(stated[key])}:
        detail = f"The source scales RoPE by {kind}, and the file has another {' and '.join(others)}."
        yield DeclaredDifference("rope_scaling", detail, dict(others))


def _is_table(stored: StoredTensor, wanted: list[float]) -> bool:
    found = stored.rows().ravel()
    return len(found) == len(wanted) and bool(np.allclose(found, wanted, threshold("file.table_relative"), 0))
