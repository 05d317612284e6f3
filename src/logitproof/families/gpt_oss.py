"""gpt-oss: attention with sinks, a window in every other block, and experts with biases and a clamped activation."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from logitproof.families import llama
from logitproof.families.config_keys import Positive, validated_keys
from logitproof.families.decoder.family import DecoderFamily
from logitproof.families.decoder.settings import Decoder
from logitproof.families.family import Places
from logitproof.families.gguf_keys import EXPERT_WIDTH, LOCAL_BASE, PATTERN, WINDOW, ArchitectureKeys
from logitproof.families.places import ATTENTION, LATER_NORMS, ROUTER
from logitproof.families.rope_config import given_rope
from logitproof.families.tensor_map import Place
from logitproof.formats.gguf_writer import Plain
from logitproof.graph.operators import ClampedGlu
from logitproof.graph.rope import single

_USUAL_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class _ClampConfig(BaseModel):
    swiglu_alpha: Positive = 1.702
    swiglu_limit: Positive = 7.0

    def clamp(self) -> ClampedGlu:
        limit, sharpness = single(self.swiglu_limit), single(self.swiglu_alpha)
        return ClampedGlu(function="silu", limit=limit, sharpness=sharpness, offset=1.0)


class GptOssFamily(DecoderFamily):
    def read_config(self, values: Mapping[str, Any], path: Path) -> tuple[Decoder, tuple[str, ...]]:
        values = values if given_rope(values) else {**values, "rope_parameters": _USUAL_ROPE}
        settings, unread = super().read_config(values, path)
        return replace(settings, clamp=validated_keys(_ClampConfig, values, path).clamp()), unread

    def read_keys(self, keys: ArchitectureKeys) -> Decoder:
        # llama.cpp has the published values built in.
        return replace(super().read_keys(keys), clamp=_ClampConfig().clamp())

    def own_gguf_keys(self, settings: Decoder) -> dict[str, Plain]:
        return {}

    def block_places(self, settings: Decoder, layer: int) -> Places:
        # The rows of the gate and of the up projection alternate.
        units = settings.experts.units if settings.experts else 1
        return {
            **self.block,
            **_expert_places("gate", "gate_up_proj", "ffn_gate_exps", groups=units),
            **_expert_places("up", "gate_up_proj", "ffn_up_exps", groups=units),
            **_expert_places("ffn_out", "down_proj", "ffn_down_exps"),
        }


def _expert_places(role: str, source: str, stored: str, groups: int = 1) -> Places:
    """Float experts have a column for each output, and MXFP4 ones a row."""
    name = f"mlp.experts.{source}"
    packed = Place(f"{name}_blocks", groups=groups, suffix=False)
    return {
        role: (Place(name, groups=groups, by_column=True, suffix=False, otherwise=packed), stored),
        f"{role}.bias": (Place(f"{name}_bias", groups=groups, suffix=False), stored),
    }


GPT_OSS = GptOssFamily(
    architecture="gpt-oss",
    model_type="gpt_oss",
    block={
        **LATER_NORMS,
        **ATTENTION,
        "probs": (Place("self_attn.sinks", suffix=False), "attn_sinks"),
        "router": ("mlp.router", ROUTER),
    },
    defaults={
        **llama.DEFAULTS,
        **{"num_key_value_heads": 8, "head_dim": 64, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5},
        **{"rope_theta": 150000.0, "attention_bias": True, "sliding_window": 128, "layer_types": None},
        **{"num_local_experts": 128, "num_experts_per_tok": 4},
    },
    own_keys=tuple(_ClampConfig.model_fields),
    inert_keys=("experts_per_token", "initial_context_length"),
    always_biased=frozenset({"router", "gate", "up", "ffn_out"}),
    local_period=2,
    llamacpp_keys=frozenset({WINDOW, PATTERN, LOCAL_BASE, EXPERT_WIDTH}),
    needs_own_head=True,
    needed_keys=(EXPERT_WIDTH,),
    # llama.cpp rounds YaRN's bounds, and the published models do not.
    usual_limits=frozenset({"rope_scaling"}),
    llamacpp_labels={"routing": "ffn_moe_weights_softmax"},
)
