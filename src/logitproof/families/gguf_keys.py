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
RMS_EPSILON, LAYER_NORM_EPSILON = "attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"
HEADS, KV_HEADS, FFN_WIDTH = "attention.head_count", "attention.head_count_kv", "feed_forward_length"
PREDICTION_LAYERS = "nextn_predict_layers"
LOCAL_BASE = "rope.freq_base_swa"
SCALE, SCORE_CAP, LOGIT_CAP = "attention.scale", "attn_logit_softcapping", "final_logit_softcapping"
EXPERT_WIDTH, EXPERT_NORM = "expert_feed_forward_length", "expert_weights_norm"
PER_BLOCK_KEYS = (HEADS, KV_HEADS, FFN_WIDTH, "expert_used_count")
"""llama.cpp takes these as one value, or as an array with a value for each block."""


def is_neutral(value: Any) -> bool:
    """Converters write zero, false or nothing for a feature that is not used."""
    return not (any(value) if isinstance(value, list) else value)


def extent_keys(extent: Extent, prediction_layers: int = 0) -> dict[str, int]:
    return {
        "vocab_size": extent.vocab_size,
        "block_count": extent.layers + prediction_layers,
        "context_length": extent.context_length,
        "embedding_length": extent.width,
    } | ({PREDICTION_LAYERS: prediction_layers} if prediction_layers else {})


class ArchitectureKeys:
    def __init__(self, file: GGUFFile) -> None:
        self.file, self._metadata = file, file.metadata
        self._prefix = self._metadata[ARCHITECTURE] + "."
        self._read: set[str] = set()
        self._defaults: Mapping[str, float] = {}
        self._hidden: Collection[str] = ()
        self._sparse: set[str] = set()

    def assume(self, defaults: Mapping[str, float], hidden: Collection[str]) -> None:
        """From now on, absent keys have these defaults, and the `hidden` keys are read as absent."""
        self._defaults, self._hidden = defaults, hidden

    def extent(self) -> dict[str, Any]:
        """The settings that every family has."""
        blocks, predicting = self.count("block_count"), self.optional_size(PREDICTION_LAYERS) or 0
        if predicting >= blocks:
            raise self.variant("all of its blocks predict further tokens")
        return {
            "width": self.size("embedding_length"),
            "layers": blocks - predicting,
            "prediction_layers": predicting,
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

    def require_absent(self, key: str) -> None:
        if not is_neutral(self._metadata.get(self._prefix + key)):
            raise self.variant(f"{self._prefix}{key} is set")

    def skip(self, *keys: str) -> None:
        """For keys that converters write and that decide nothing for this architecture."""
        self._read |= {self._prefix + key for key in keys}

    def variant(self, what: str) -> VariantError:
        return VariantError(f"{self.file.paths[0]}: {what}, which the built-in reference does not implement")

    def vocab_size(self) -> int:
        tokens = self._metadata.get("tokenizer.ggml.tokens")
        listed = len(tokens) if isinstance(tokens, list) else None
        size = self.size("vocab_size", listed)
        if listed not in (None, size):
            raise self.error("vocab_size", f"{size} contradicts the vocabulary's {listed} tokens")
        return size

    def pattern(self, key: str, default: int) -> int | frozenset[int]:
        """A period, or the blocks whose flag is set."""
        if (flags := self.array(key)) is None:
            return int(self._get(key, int, default))
        return frozenset(layer for layer, flag in enumerate(self._by_block(key, flags)) if flag)

    def sizes_by_block(self, key: str, default: int | None = None, limit: int = 2**32 - 1) -> tuple[int, ...]:
        """In an array, each may be zero."""
        if (values := self.array(key)) is None:
            return (self.size(key, default, limit),) * self.count("block_count")
        if not all(type(value) is int and 0 <= value <= limit for value in values):
            raise self.error(key, f"expected whole numbers between 0 and {limit}")
        return tuple(self._by_block(key, values))

    def blocks_without(self, key: str) -> frozenset[int]:
        """Those for which an array has zero. From now on, the key is read as the value of the others."""
        self._sparse.add(key)
        values = self.array(key)
        return frozenset(
            layer for layer, value in enumerate(self._by_block(key, values) if values else ()) if not value
        )

    def array(self, key: str) -> list[Any] | None:
        """None if the key is absent or has a single value."""
        values = self._metadata.get(self._prefix + key)
        if not isinstance(values, list) or key in self._hidden:
            return None
        self.skip(key)
        return values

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
            value = self._of_every_block(key, value, default)
        if type(value) is not kind:
            raise self.error(key, f"expected one {kind.__name__}, found a {type(value).__name__}")
        return value

    def _by_block(self, key: str, values: list[Any]) -> list[Any]:
        if len(values) != (blocks := self.count("block_count")):
            raise self.error(key, f"{len(values)} values for {blocks} blocks")
        return values

    def _of_every_block(self, key: str, values: list[Any], default: object) -> Any:
        counted = [value for value in self._by_block(key, values) if value or key not in self._sparse]
        if any(value != counted[0] for value in counted):
            raise self.variant(f"{self._prefix}{key} differs from block to block")
        return counted[0] if counted else default
