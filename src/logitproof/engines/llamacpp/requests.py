"""Describes a job for llama.cpp's quantizer."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from logitproof.formats.stored import Array


@dataclass(frozen=True)
class Quantization:
    """Holds the options that `llama-quantize` would be given."""

    source: Path
    target: Path
    file_type: int
    importance: Mapping[str, Array] = field(default_factory=dict)
    """A weight for each column of each of a tensor's matrices, by the tensor's name."""
    types: Mapping[str, str] = field(default_factory=dict)
    """The type that a tensor gets instead of the preset's, by a pattern for its name."""
