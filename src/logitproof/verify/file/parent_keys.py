"""Compares a GGUF's keys with those of the GGUF it was made from, with no knowledge of the family."""

import re
import reprlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from logitproof.families.gguf_keys import cause_of, is_neutral
from logitproof.formats.gguf_reader import ARCHITECTURE, GGUFFile
from logitproof.results.causes import key_remedy
from logitproof.results.findings import Differences, finding

# These describe the file and not the model, or are compared elsewhere.
_APART = re.compile(r"(general|quantize|split|tokenizer)\..*|[^.]+\.(context_length|pooling_type)")
# llama.cpp reads keys under these names, besides those under the architecture's own.
_OTHER_SETTINGS = ("xielu.", "diffusion.", "clip.")
# For other keys, zero or false means the same as no key.
_ZERO_IS_A_SETTING = re.compile(
    r"rope\.|norm.*eps|pattern|softcapping|(key|value)_length|use_parallel_residual|interval|_step"
)


def compare_keys(parent: GGUFFile, file: GGUFFile) -> Differences:
    differences, wanted, found = Differences(), parent.metadata, file.metadata
    for key in differing_keys(parent, file):
        values = wanted.get(key), found.get(key)
        is_setting = key.startswith((f"{file.architecture}.", *_OTHER_SETTINGS))
        if _APART.fullmatch(key) or not (is_setting or key in wanted):
            continue
        difference = finding("file", cause_of(key), both_values(key, *values), remedy=key_remedy({key: values[0]}))
        if None not in values or not _is_default(key, found[key] if key in found else wanted[key], wanted):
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


def _is_default(key: str, value: Any, metadata: dict[str, Any]) -> bool:
    """Says whether llama.cpp takes this value for the key where it is absent."""
    name = key.removeprefix(prefix := f"{metadata[ARCHITECTURE]}.")
    is_scaled = metadata.get(prefix + "rope.scaling.factor") not in (None, 0, 1)
    defaults: dict[str, list[Any]] = {
        "attention.causal": [True],
        "attention.head_count_kv": [metadata.get(prefix + "attention.head_count")],
        "rope.freq_base": [10000.0],
        "rope.scaling.type": ["linear"] if is_scaled else ["linear", "none"],
        "rope.scaling.factor": [0.0, 1.0],
        "rope.scaling.attn_factor": [1.0],
        "vocab_size": [len(metadata.get("tokenizer.ggml.tokens", ()))],
    }
    return value in defaults[name] if name in defaults else is_neutral(value) and not _ZERO_IS_A_SETTING.search(name)


def _same(key: str, wanted: Any, found: Any) -> bool:
    """One value for all blocks is the same as a list that repeats it. A list of flags is not its period."""
    if isinstance(wanted, list) != isinstance(found, list) and not key.endswith("pattern"):
        listed, single = (wanted, found) if isinstance(wanted, list) else (found, wanted)
        return all(each == single for each in listed) if listed else single is None
    return bool(wanted == found or repr(wanted) == repr(found))
