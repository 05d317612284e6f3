"""Reads the keys under a GGUF's architecture, and remembers which were read."""

import math
from typing import Any

import numpy as np

from logitproof.formats.gguf_cursor import MalformedGGUF
from logitproof.formats.gguf_reader import ARCHITECTURE, GGUFFile

MAX_COUNT = 4096
"""Of blocks, of heads, and of a head's elements."""
ROPE_FACTORS = "rope_freqs.weight"

# These matter only to YaRN, which is refused by its type.
_UNUSED = ("rope.scaling.finetuned", "rope.scaling.original_context_length")


class ArchitectureKeys:
    def __init__(self, file: GGUFFile) -> None:
        self._file = file
        self._metadata = file.metadata
        self._prefix = self._metadata[ARCHITECTURE] + "."
        self._read = {self._prefix + key for key in _UNUSED}

    def error(self, key: str, problem: str) -> MalformedGGUF:
        return self._file.key_error(self._prefix + key, problem)

    def size(self, key: str, default: int | None = None, limit: int = 2**32 - 1) -> int:
        value: int = self._get(key, int, default)
        if not 0 < value <= limit:
            raise self.error(key, f"{value} is not between 1 and {limit}")
        return value

    def count(self, key: str, default: int | None = None) -> int:
        return self.size(key, default, MAX_COUNT)

    def real(self, key: str, default: float | None = None, zero_allowed: bool = False) -> float:
        value: float = self._get(key, float, default)
        if not math.isfinite(value) or value < 0 or (value == 0 and not zero_allowed):
            raise self.error(key, f"{value} is not a positive, finite number")
        return value

    def flag(self, key: str, default: bool) -> bool:
        return bool(self._get(key, bool, default))

    def require(self, key: str, supported: int, default: int) -> None:
        if (value := self._get(key, int, default)) != supported:
            raise self._file.unsupported(f"{self._prefix}{key} is {value}, and only {supported} is supported")

    def vocab_size(self) -> int:
        tokens = self._metadata.get("tokenizer.ggml.tokens")
        listed = len(tokens) if isinstance(tokens, list) else None
        size = self.size("vocab_size", listed)
        if listed not in (None, size):
            raise self.error("vocab_size", f"{size} contradicts the vocabulary's {listed} tokens")
        return size

    def rope_factors(self, pairs: int) -> tuple[float, ...]:
        kind = self._get("rope.scaling.type", str, "linear")
        if kind not in ("linear", "none"):
            raise self._file.unsupported(f"RoPE scaling {kind!r} is not supported; linear and Llama 3's are")
        older_key = self.real("rope.scale_linear", 0.0, zero_allowed=True)
        linear = self.real("rope.scaling.factor", older_key, zero_allowed=True) or 1.0
        factors = np.full(pairs, linear if kind == "linear" else 1.0)
        if table := self._file.tensors.get(ROPE_FACTORS):
            if table.shape != (pairs,) or table.type != "F32" or not (table.rows() > 0).all():
                raise self._file.tensor_error(ROPE_FACTORS, f"expected {pairs} positive F32 values")
            factors *= table.rows()[0]
        return tuple(factors.tolist())

    def refuse_unread(self) -> None:
        for key in self._metadata:
            if key.startswith(self._prefix) and key not in self._read:
                raise self._file.unsupported(f"{key!r} may change what the model computes, and is not supported")

    def _get(self, key: str, kind: type, default: object) -> Any:
        self._read.add(self._prefix + key)
        value = self._metadata.get(self._prefix + key, default)
        if value is None:
            raise self.error(key, "missing")
        if isinstance(value, list):
            raise self._file.unsupported(f"{self._prefix}{key} has a value for each block, which is not supported")
        if type(value) is not kind:
            raise self.error(key, f"expected one {kind.__name__}, found a {type(value).__name__}")
        return value
