"""SmolLM3, in which every fourth block has no RoPE."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from logitproof.errors import InputError
from logitproof.families import llama
from logitproof.families.config_keys import Count, validated_keys
from logitproof.families.decoder.family import DecoderFamily
from logitproof.families.decoder.settings import Decoder
from logitproof.families.gguf_keys import PATTERN, WINDOW, ArchitectureKeys

_LLAMACPP_PERIOD = 4


class _NoRopeConfig(BaseModel):
    no_rope_layers: list[int] | None = None
    """Despite the name, 1 marks a block with RoPE."""
    no_rope_layer_interval: Count = 4


class SmolLm3Family(DecoderFamily):
    def read_config(self, values: Mapping[str, Any], path: Path) -> tuple[Decoder, tuple[str, ...]]:
        (settings, unread), own = super().read_config(values, path), validated_keys(_NoRopeConfig, values, path)
        unrotated = _every(own.no_rope_layer_interval, settings.layers)
        if own.no_rope_layers is not None:
            if len(own.no_rope_layers) < settings.layers:
                raise InputError(f"{path}: no_rope_layers has too few entries for {settings.layers} blocks")
            unrotated = frozenset(layer for layer in range(settings.layers) if not own.no_rope_layers[layer])
        if settings.window and not values.get("layer_types"):
            settings = replace(settings, local_layers=unrotated)
        return replace(settings, unrotated_layers=unrotated), unread

    def read_keys(self, keys: ArchitectureKeys) -> Decoder:
        settings = super().read_keys(keys)
        return replace(settings, unrotated_layers=_every(_LLAMACPP_PERIOD, settings.layers))


def _every(period: int, layers: int) -> frozenset[int]:
    return frozenset(range(period - 1, layers, period))


SMOLLM3 = SmolLm3Family(
    architecture="smollm3",
    model_type="smollm3",
    block=llama.BLOCK,
    defaults={
        **llama.LLAMA.defaults,
        **{"num_key_value_heads": 4, "max_position_embeddings": 32768, "rope_theta": 2e6, "tie_word_embeddings": True},
        **{"use_sliding_window": False, "sliding_window": None, "layer_types": None},
    },
    own_keys=tuple(_NoRopeConfig.model_fields),
    inert_keys=("max_window_layers",),
    adjacent_rope=True,
    ignored_keys=frozenset({WINDOW, PATTERN}),
)
