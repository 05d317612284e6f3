"""Compares the defaults for sampling that a GGUF gives llama.cpp's programs with those of its source."""

from typing import Any

import numpy as np

from logitproof.formats.thresholds import threshold
from logitproof.model.model import ModelFiles
from logitproof.model.tokenizer import model_json
from logitproof.results.causes import key_remedy
from logitproof.results.findings import Differences, finding
from logitproof.verify.file.parent_keys import both_values

_PREFIX = "general.sampling."
# Every other setting has the same name in generation_config.json.
_GGUF_NAMES = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}


def compare_sampling(source: ModelFiles, file: ModelFiles) -> Differences:
    """Warns of each default that the source does not have. A file may leave the source's out, as older ones all do."""
    differences, wanted = Differences(), _defaults(source)
    found = {key: value for key, value in file.header.metadata.items() if key.startswith(_PREFIX)}
    if changes := {key: wanted.get(key) for key, value in found.items() if not _same(wanted.get(key), value)}:
        values = " ".join(both_values(key, value, found[key]) for key, value in changes.items())
        detail = f"{values} llama.cpp's programs sample by the file's values unless the user sets others."
        differences.warn(finding("file", "sampling", detail, remedy=key_remedy(changes)))
    return differences


def _defaults(source: ModelFiles) -> dict[str, Any]:
    if source.gguf:
        return source.gguf.metadata
    config = model_json(source.path, "generation_config.json")
    return {_PREFIX + _GGUF_NAMES.get(name, name): value for name, value in config.items()}


def _same(wanted: object, found: object) -> bool:
    """Says whether two defaults are equal, given that a GGUF stores a fraction in float32."""
    if isinstance(wanted, int | float) and isinstance(found, int | float):
        return bool(np.isclose(wanted, found, rtol=threshold("file.sampling_rounding"), atol=0))
    return wanted == found
