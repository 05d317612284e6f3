"""GLM-4.5 and its successors: DeepSeek-V3's experts with ordinary attention, half of each head rotated."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import NonNegativeInt

from logitproof.families import llama
from logitproof.families.config_keys import Count, PredictionLayers, Size, validated_keys
from logitproof.families.decoder.family import DecoderFamily
from logitproof.families.decoder.settings import Decoder
from logitproof.families.experts import GroupedExpertsConfig, grouped_expert_keys, read_grouped_experts
from logitproof.families.family import Places
from logitproof.families.gguf_keys import EXPERT_NORM, EXPERT_WIDTH, ArchitectureKeys
from logitproof.families.places import ATTENTION, FFN, HEAD_NORMS, LATER_NORMS, expert_places, shared_expert_places
from logitproof.formats.gguf_writer import Plain
from logitproof.layers.ffn import Experts


class _GlmConfig(GroupedExpertsConfig):
    n_routed_experts: Count = 128
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Size = 1408
    first_k_dense_replace: NonNegativeInt = 1
    use_qk_norm: bool = False
    num_nextn_predict_layers: PredictionLayers = 1


class Glm4MoeFamily(DecoderFamily):
    def read_config(self, values: Mapping[str, Any], path: Path) -> tuple[Decoder, tuple[str, ...]]:
        (settings, unread), own = super().read_config(values, path), validated_keys(_GlmConfig, values, path)
        return replace(
            settings,
            # The output projection has no bias, whatever the others have.
            biased=settings.biased - {"attn_out"} | {"routing"},
            experts=own.experts(path),
            head_norms=own.use_qk_norm,
            prediction_layers=own.num_nextn_predict_layers or 0,
        ), unread

    def read_keys(self, keys: ArchitectureKeys) -> Decoder:
        keys.require_absent("rope.dimension_sections")
        return replace(super().read_keys(keys), head_norms="blk.0.attn_q_norm.weight" in keys.file.tensors)

    def read_experts(self, keys: ArchitectureKeys, settings: Decoder) -> Experts:
        return read_grouped_experts(keys, usual_gating="sigmoid")

    def own_gguf_keys(self, settings: Decoder) -> dict[str, Plain]:
        return grouped_expert_keys(settings.experts) if settings.experts else {}

    def block_places(self, settings: Decoder, layer: int) -> Places:
        return self.block if settings.experts_in(layer) else {**self.block, **FFN}


GLM4_MOE = Glm4MoeFamily(
    architecture="glm4moe",
    model_type="glm4_moe",
    block={
        **{**LATER_NORMS, **ATTENTION, **HEAD_NORMS},
        **{**expert_places("routed_out"), **shared_expert_places("mlp.shared_experts")},
    },
    defaults={
        **llama.DEFAULTS,
        **{"num_key_value_heads": 8, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5},
        **{"attention_bias": False, "partial_rotary_factor": 0.5},
    },
    own_keys=tuple(_GlmConfig.model_fields),
    inert_keys=("num_mtp_layers", "scoring_func", "topk_method"),
    llamacpp_keys=frozenset({EXPERT_WIDTH, EXPERT_NORM}),
    prediction_blocks="kept",
)
