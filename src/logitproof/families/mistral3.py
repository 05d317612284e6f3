"""Ministral 3, whose attention sharpens each time that the position passes another original context."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from logitproof.families import llama
from logitproof.families.config_keys import Epsilon, Size, validated_keys
from logitproof.families.decoder.family import DecoderFamily
from logitproof.families.decoder.settings import Decoder
from logitproof.families.gguf_keys import WINDOW, ArchitectureKeys
from logitproof.families.rope_config import given_rope, split_rope_keys
from logitproof.formats.gguf_writer import Plain
from logitproof.graph.rope import single

_GROWTH, _ORIGINAL_CONTEXT = "attention.temperature_scale", "rope.scaling.original_context_length"
_USUAL_ROPE = {
    **{"type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16384},
    **{"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1},
}


class _GrowthConfig(BaseModel):
    llama_4_scaling_beta: Epsilon
    original_max_position_embeddings: Size


class Mistral3Family(DecoderFamily):
    def read_config(self, values: Mapping[str, Any], path: Path) -> tuple[Decoder, tuple[str, ...]]:
        values = values if given_rope(values) else {**values, "rope_parameters": _USUAL_ROPE}
        rest, rope = split_rope_keys(values, "llama_4_scaling_beta", "max_position_embeddings")
        settings, unread = super().read_config(rest, path)
        own = validated_keys(_GrowthConfig, rope, path)
        return _growing(settings, single(own.llama_4_scaling_beta), own.original_max_position_embeddings), unread

    def config_values(self, settings: Decoder) -> None:
        return None

    def read_keys(self, keys: ArchitectureKeys) -> Decoder:
        settings = super().read_keys(keys)
        rope, share = settings.rope, keys.signed_real("rope.scaling.yarn_log_multiplier")
        if rope.yarn:
            rope = replace(rope, magnitude=rope.magnitude / (1 + share * (rope.yarn.magnitude - 1)))
        period = keys.optional_size(_ORIGINAL_CONTEXT) or settings.context_length
        return _growing(replace(settings, rope=rope), keys.optional_real(_GROWTH) or 0.0, period)

    def own_gguf_keys(self, settings: Decoder) -> dict[str, Plain]:
        if not settings.score_growth:
            return {}
        return {_GROWTH: settings.score_growth, _ORIGINAL_CONTEXT: settings.score_growth_period}


def _growing(settings: Decoder, growth: float, period: int) -> Decoder:
    return replace(settings, score_growth=growth, score_growth_period=period) if growth else settings


MINISTRAL3 = Mistral3Family(
    architecture="mistral3",
    model_type="ministral3",
    block=llama.BLOCK,
    defaults={
        **llama.MISTRAL.defaults,
        **{"max_position_embeddings": 262144, "head_dim": 128, "rms_norm_eps": 1e-5, "sliding_window": None},
    },
    adjacent_rope=True,
    ignored_keys=frozenset({WINDOW}),
    rope_tables=llama.LLAMA.rope_tables,
    reads_yarn_betas=True,
)
