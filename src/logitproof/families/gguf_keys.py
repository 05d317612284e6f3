"""Reads the keys under a GGUF's architecture, and remembers which were read."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from logitproof.errors import VariantError
from logitproof.formats.gguf_cursor import MalformedGGUF
from logitproof.formats.gguf_reader import ARCHITECTURE, GGUFFile
from logitproof.graph.graph import Extent

MAX_COUNT = 4096
"""Of blocks, of heads, of experts, and of a head's elements."""
ROPE_FACTORS = "rope_freqs.weight"
SHORT_FACTORS, LONG_FACTORS = "rope_factors_short.weight", "rope_factors_long.weight"
WINDOW, PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"
RMS_EPSILON = "attention.layer_norm_rms_epsilon"
LOCAL_BASE = "rope.freq_base_swa"
SCALE, SCORE_CAP, LOGIT_CAP = "attention.scale", "attn_logit_softcapping", "final_logit_softcapping"
EXPERT_WIDTH, EXPERT_NORM = "expert_feed_forward_length", "expert_weights_norm"
PER_BLOCK_KEYS = ("attention.head_count", "attention.head_count_kv", "feed_forward_length", "expert_used_count")
"""llama.cpp takes these as one value, or as an array with a value for each block."""


def is_neutral(value: Any) -> bool:
    """Converters write zero, false or nothing for a feature that is not used."""
    return not (any(value) if isinstance(value, list) else value)


def extent_keys(extent: Extent) -> dict[str, int]:
    return {
        "vocab_size": extent.vocab_size,
        "block_count": extent.layers,
        "context_length": extent.context_length,
        "embedding_length": extent.width,
    }


class ArchitectureKeys:
    def __init__(self, file: GGUFFile) -> None:
        self.file, self._metadata = file, file.metadata
        self._prefix = self._metadata[ARCHITECTURE] + "."
        self._read: set[str] = set()
        self._defaults: Mapping[str, float] = {}
        self._hidden: Collection[str] = ()

    def assume(self, defaults: Mapping[str, float], hidden: Collection[str]) -> None:
        """From now on, absent keys have these defaults, and the `hidden` keys are read as absent."""
        self._defaults, self._hidden = defaults, hidden

    def extent(self) -> dict[str, Any]:
        """The settings that every family has."""
        return {
            "width": self.size("embedding_length"),
            "layers": self.count("block_count"),
            "context_length": self.size("context_length"),
            "vocab_size": self.vocab_size(),
            "tied_head": "output.weight" not in self.file.tensors,
        }

    def error(self, key: str, problem: str) -> MalformedGGUF:
        return self.file.key_error(self._prefix + key, problem)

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

    def optional_size(self, key: str) -> int | None:
        """Converters write 0 for none."""
        return self.size(key) if self._get(key, int, 0) else None

    def optional_real(self, key: str) -> float | None:
        return self.real(key, 0.0, zero_allowed=True) or None

    def signed_real(self, key: str) -> float:
        """Zero if it is absent."""
        if not math.isfinite(value := self._get(key, float, 0.0)):
            raise self.error(key, f"{value} is not a finite number")
        return float(value)

    def text(self, key: str, default: str) -> str:
        return str(self._get(key, str, default))

    def flag(self, key: str, default: bool) -> bool:
        return bool(self._get(key, bool, default))

    def require(self, key: str, *supported: int, default: int | None = None) -> None:
        if (value := self._get(key, type(supported[0]), supported[0] if default is None else default)) not in supported:
            raise self.variant(f"{self._prefix}{key} is {value}")

    def require_head_size(self, size: int) -> None:
        for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            self.require(key, size)

    def require_no_experts(self) -> None:
        self.require("expert_count", 0)
        self.require("expert_used_count", 0)

    def require_plain(self, width: int) -> None:
        """llama.cpp reads these for every architecture."""
        self.require("nextn_predict_layers", 0)
        self.require("embedding_length_out", 0, width)

    def variant(self, what: str) -> VariantError:
        return VariantError(f"{self.file.paths[0]}: {what}, which the built-in reference does not implement")

    def vocab_size(self) -> int:
        tokens = self._metadata.get("tokenizer.ggml.tokens")
        listed = len(tokens) if isinstance(tokens, list) else None
        size = self.size("vocab_size", listed)
        if listed not in (None, size):
            raise self.error("vocab_size", f"{size} contradicts the vocabulary's {listed} tokens")
        return size

    def pattern(self, key: str, layers: int, default: int) -> int | frozenset[int]:
        """A period, or the blocks whose flag is set."""
        flags = self._metadata.get(self._prefix + key)
        if not isinstance(flags, list) or key in self._hidden:
            return int(self._get(key, int, default))
        self._read.add(self._prefix + key)
        if len(flags) != layers:
            raise self.error(key, f"{len(flags)} values for {layers} blocks")
        return frozenset(layer for layer, flag in enumerate(flags) if flag)

    def counts_by_block(self, key: str, default: int) -> tuple[int, ...]:
        """Each may be zero."""
        values, blocks = self._metadata.get(self._prefix + key), self.count("block_count")
        if not isinstance(values, list):
            return (self.count(key, default),) * blocks
        self._read.add(self._prefix + key)
        if len(values) != blocks or not all(type(value) is int and 0 <= value <= MAX_COUNT for value in values):
            raise self.error(key, f"expected a count for each of {blocks} blocks, found {len(values)} values")
        return tuple(values)

    def unread(self) -> dict[str, Any]:
        """Without the architecture's name, and without those that switch nothing on."""
        own = {key: value for key, value in self._metadata.items() if key.startswith(self._prefix)}
        unread = {key.removeprefix(self._prefix): value for key, value in own.items() if key not in self._read}
        # This one is on unless a file says otherwise.
        return {key: value for key, value in unread.items() if not is_neutral(value) or key == EXPERT_NORM}

    def _get(self, key: str, kind: type, default: object) -> Any:
        if key in self._hidden:
            return default
        self._read.add(self._prefix + key)
        value = self._metadata.get(self._prefix + key, self._defaults.get(key, default))
        if value is None:
            raise self.error(key, "missing")
        if isinstance(value, list) and key != "block_count":
            value = self._of_every_block(key, value)
        if type(value) is not kind:
            raise self.error(key, f"expected one {kind.__name__}, found a {type(value).__name__}")
        return value

    def _of_every_block(self, key: str, values: list[Any]) -> Any:
        if len(values) != (blocks := self.count("block_count")):
            raise self.error(key, f"{len(values)} values for {blocks} blocks")
        if any(value != values[0] for value in values):
            raise self.variant(f"{self._prefix}{key} differs from block to block")
        return values[0]
