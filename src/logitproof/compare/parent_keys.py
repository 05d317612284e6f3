"""Compares a GGUF's keys with those of the GGUF it was made from, with no knowledge of the family."""

import re
import reprlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from logitproof.compare.causes import key_remedy
from logitproof.compare.findings import Differences, finding
from logitproof.formats.gguf_reader import ARCHITECTURE, GGUFFile
from logitproof.model.gguf_keys import is_neutral

# These describe the file and not the model, or are compared elsewhere.
_APART = re.compile(r"(general|quantize|split|tokenizer)\..*|[^.]+\.(context_length|pooling_type)")
# llama.cpp reads keys under these names, besides those under the architecture's own.
_OTHER_SETTINGS = ("xielu.", "diffusion.", "clip.")
_CAUSES = {
    "rope_base": r"rope\.freq_base",
    "rope_scaling": r"rope\.scal",
    "rotary_dim": r"rope\.dimension",
    "norm_epsilon": r"norm.*eps",
    "attention_scale": r"attention\.(output_)?scale",
    "causal_mask": r"attention\.causal",
    "sliding_window": r"sliding_window",
    "gqa_mapping": r"head_count",
    "softcap": r"softcapping",
    "router": r"expert_(used|weights|gating|group)",
    "tensor_scaled": r"(embedding|residual|logit)_scale",
}


def compare_keys(parent: GGUFFile, file: GGUFFile) -> Differences:
    differences, wanted, found = Differences(), parent.metadata, file.metadata
    for key in differing_keys(parent, file):
        values = wanted.get(key), found.get(key)
        is_setting = key.startswith((f"{found[ARCHITECTURE]}.", *_OTHER_SETTINGS))
        if _APART.fullmatch(key) or not (is_setting or key in wanted):
            continue
        cause = next((cause for cause, pattern in _CAUSES.items() if re.search(pattern, key)), "metadata")
        difference = finding("file", cause, both_values(key, *values), remedy=key_remedy({key: values[0]}))
        # Zero or false is what an absent key means, except for the mask.
        says_nothing = all(map(is_neutral, values)) and cause != "causal_mask"
        if not says_nothing:
            (differences.fail if is_setting else differences.warn)(difference)
    if not differences.faults:
        count = sum(not _APART.fullmatch(key) for key in wanted)
        differences.summary.append(f"The source's {count} settings are the same in the file.")
    return differences


def differing_keys(parent: GGUFFile, file: GGUFFile) -> Iterator[str]:
    wanted, found = parent.metadata, file.metadata
    return (key for key in wanted | found if not _same(key, wanted.get(key), found.get(key)))


def both_values(name: str, wanted: object, found: object) -> str:
    def shown(value: object) -> str:
        return (
            "absent" if value is None else str(np.float32(value)) if isinstance(value, float) else reprlib.repr(value)
        )

    return f"{name} is {shown(found)} in the file and {shown(wanted)} in the source."


def _same(key: str, wanted: Any, found: Any) -> bool:
    """One value for all blocks is the same as a list that repeats it. A list of flags is not its period."""
    if isinstance(wanted, list) != isinstance(found, list) and not key.endswith("pattern"):
        listed, single = (wanted, found) if isinstance(wanted, list) else (found, wanted)
        return all(each == single for each in listed)
    return bool(wanted == found or repr(wanted) == repr(found))
