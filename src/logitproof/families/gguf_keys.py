"""Reads the keys under a GGUF's architecture, and remembers which were read."""

import re
from typing import Any, get_args

from pydantic import ValidationError

from logitproof.errors import VariantError
from logitproof.families.limits import NOT_GIVEN, Count, validator
from logitproof.formats.gguf_cursor import MalformedGGUF
from logitproof.formats.gguf_reader import GGUFFile
from logitproof.formats.validation import first_problem

ROPE_FACTORS = "rope_freqs.weight"
SHORT_FACTORS, LONG_FACTORS = "rope_factors_short.weight", "rope_factors_long.weight"
ROPE_BASE, LOCAL_BASE, ROTATED = "rope.freq_base", "rope.freq_base_swa", "rope.dimension_count"
WINDOW, PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"
RMS_EPSILON, LAYER_NORM_EPSILON = "attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"
HEADS, KV_HEADS, FFN_WIDTH = "attention.head_count", "attention.head_count_kv", "feed_forward_length"
KEY_LENGTH, VALUE_LENGTH, CAUSAL = "attention.key_length", "attention.value_length", "attention.causal"
PREDICTION_LAYERS = "nextn_predict_layers"
SCALE, LOGIT_CAP = "attention.scale", "final_logit_softcapping"
EXPERT_COUNT, EXPERTS_USED, EXPERT_NORM = "expert_count", "expert_used_count", "expert_weights_norm"
PER_BLOCK_KEYS = (HEADS, KV_HEADS, FFN_WIDTH, EXPERTS_USED)
"""llama.cpp takes these as one value, or as an array with a value for each block."""
_CAUSES = {
    "rope_base": r"rope\.freq_base|rope.*(theta|base)|rotary_emb_base",
    "rope_scaling": r"rope\.scal",
    "rotary_dim": r"rope\.dimension|rotary_(dim|pct|factor)|no_rope",
    "norm_epsilon": r"norm.*eps|_eps$",
    "attention_scale": r"attention\.(output_)?scale|attention_multiplier|pre_attn_scalar",
    "causal_mask": r"attention\.causal",
    "sliding_window": r"sliding_window|layer_types|attention_chunk",
    "gqa_mapping": r"head_count",
    "softcap": r"soft_?cap",
    "router": r"expert_(used|weights|gating|group)|experts_per_tok|top_?k_|routed_scal|scoring_func|moe_(top_)?k",
    "tensor_scaled": r"(embedding|residual|logit)s?_(scal|multiplier)",
    "activation": r"activation|_act$",
}


def cause_of(key: str) -> str:
    """Names the cause of a wrong key of a GGUF or a config where there are no steps to show it."""
    return next((cause for cause, pattern in _CAUSES.items() if re.search(pattern, key)), "metadata")


def is_neutral(value: Any) -> bool:
    """Converters write zero, false or nothing for a feature that is not used."""
    return not (any(value) if isinstance(value, list) else value)


class ArchitectureKeys:
    def __init__(self, file: GGUFFile) -> None:
        self.file, self._prefix = file, file.architecture + "."
        own = [key for key in file.metadata if key.startswith(self._prefix)]
        self.stated = {key.removeprefix(self._prefix): file.metadata[key] for key in own}
        self._read: set[str] = set()

    def get(self, key: str, kind: Any, absent: Any = NOT_GIVEN, zero: Any = NOT_GIVEN) -> Any:
        """Returns one value of the type `kind`. `zero` stands for a stored 0, and by default for an absent key."""
        self._read.add(key)
        value = self.stated.get(key, absent)
        if value is NOT_GIVEN or value is None:
            if zero is NOT_GIVEN:
                raise self.error(key, "missing")
            return zero
        if isinstance(value, list) and key != "block_count":
            value = self.same_in_all(key, self.each_block(key, value))
        return self._checked(key, value, kind, zero)

    def by_block(self, key: str, kind: Any, absent: Any = NOT_GIVEN) -> tuple[int, ...]:
        """Returns a value for each block. An array may have 0 for a block that lacks the layer."""
        if (values := self.array(key)) is None:
            return (self.get(key, kind, absent),) * int(self.get("block_count", Count))
        return tuple(self._checked(key, value, kind, zero=0) for value in self.each_block(key, values))

    def flagged_blocks(self, key: str) -> frozenset[int] | None:
        """Returns the blocks whose flag is set, or None if the key is no array."""
        if (flags := self.array(key)) is None:
            return None
        return frozenset(layer for layer, flag in enumerate(self.each_block(key, flags)) if flag)

    def array(self, key: str) -> list[Any] | None:
        """Returns None if the key is absent or has a single value."""
        if not isinstance(values := self.stated.get(key), list):
            return None
        self._read.add(key)
        return values

    def each_block(self, key: str, values: list[Any]) -> list[Any]:
        if len(values) != (blocks := self.get("block_count", Count)):
            raise self.error(key, f"{len(values)} values for {blocks} blocks")
        return values

    def same_in_all(self, key: str, values: list[Any]) -> Any:
        if any(value != values[0] for value in values):
            raise self.variant(f"{self._prefix}{key} differs from block to block")
        return values[0]

    def require(self, key: str, *supported: Any, absent: Any = NOT_GIVEN) -> Any:
        """Refuses any other value. An absent key stands for the first one, unless `absent` says otherwise."""
        value = self.get(key, type(supported[0]), supported[0] if absent is NOT_GIVEN else absent)
        if value not in supported:
            raise self.variant(f"{self._prefix}{key} is {value}")
        return value

    def error(self, key: str, problem: str) -> MalformedGGUF:
        return self.file.key_error(self._prefix + key, problem)

    def variant(self, what: str) -> VariantError:
        return VariantError(f"{self.file.paths[0]}: {what}, which the built-in reference does not implement")

    def unread(self) -> dict[str, Any]:
        """Returns the keys that were not read and that switch something on."""
        unread = {key: value for key, value in self.stated.items() if key not in self._read}
        # This one is on unless a file says otherwise.
        return {key: value for key, value in unread.items() if not is_neutral(value) or key == EXPERT_NORM}

    def _checked(self, key: str, value: Any, kind: Any, zero: Any) -> Any:
        stored_type = kind
        while parts := get_args(stored_type):
            stored_type = parts[0]
        if type(value) is not stored_type:
            raise self.error(key, f"expected one {stored_type.__name__}, found a {type(value).__name__}")
        if zero is not NOT_GIVEN and not value:
            return zero
        try:
            return validator(kind).validate_python(value)
        except ValidationError as error:
            raise self.error(key, first_problem(error)) from error
