"""Granite, which scales its embedding, its attention, what each sublayer adds, and its logits.

It may have experts, with a shared one or without. Its hybrid has Mamba-2 in most blocks, and usually no RoPE.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel

from logitproof.errors import VariantError
from logitproof.families import llama
from logitproof.families.config_keys import Count, Positive, Size, layers_of_type, require_no_problem, validated_keys
from logitproof.families.decoder.family import DecoderFamily
from logitproof.families.decoder.gguf import read_keys
from logitproof.families.decoder.settings import Decoder
from logitproof.families.experts import SHARED_WIDTH, read_experts
from logitproof.families.family import Places
from logitproof.families.gguf_keys import KV_HEADS, SCALE, ArchitectureKeys
from logitproof.families.places import ROUTER
from logitproof.families.recurrent import mamba_places, read_recurrent, recurrent_keys, require_unlimited_time_step
from logitproof.families.tensor_map import Place
from logitproof.formats.gguf_writer import Plain
from logitproof.graph.builder import Builder, Tap
from logitproof.graph.rope import single
from logitproof.layers.recurrent import Recurrent, mamba2
from logitproof.layers.residual import project

_USES_ROPE = "rope.scaling.finetuned"
"""For these architectures, llama.cpp gives the key this other meaning."""


class _GraniteConfig(BaseModel):
    embedding_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0
    shared_intermediate_size: Size | Literal[0] = 0


class _HybridConfig(BaseModel):
    shared_intermediate_size: Size = 1024
    position_embedding_type: str | None = None
    layer_types: list[Literal["mamba", "linear_attention", "attention", "full_attention"]] | None = None
    mamba_n_heads: Count = 128
    mamba_n_groups: Count = 1
    mamba_d_state: Count = 256
    mamba_d_conv: Count = 4
    mamba_expand: Count = 2
    mamba_conv_bias: bool = True
    mamba_proj_bias: Literal[False] = False


class GraniteFamily(DecoderFamily):
    def read_config(self, values: Mapping[str, Any], path: Path) -> tuple[Decoder, tuple[str, ...]]:
        (settings, unread), own = super().read_config(values, path), validated_keys(_GraniteConfig, values, path)
        shared_units = own.shared_intermediate_size if "shared_intermediate_size" in self.own_keys else 0
        return replace(
            settings,
            embed_scale=single(own.embedding_multiplier),
            attention_scale=single(own.attention_multiplier),
            residual_scale=single(own.residual_multiplier),
            logit_divisor=single(own.logits_scaling),
            experts=settings.experts and replace(settings.experts, shared_units=shared_units),
        ), unread

    def read_keys(self, keys: ArchitectureKeys) -> Decoder:
        keys.require_absent("deepstack_mapping")
        settings = read_keys(self, keys, self.ignored_keys)
        shared_units, experts = keys.optional_size(SHARED_WIDTH) or 0, None
        if keys.optional_size("expert_count"):
            experts = replace(read_experts(keys, settings.ffn_width), shared_units=shared_units)
        keys.optional_size("expert_used_count")
        return replace(
            settings,
            embed_scale=keys.optional_real("embedding_scale") or 1.0,
            residual_scale=keys.optional_real("residual_scale") or 1.0,
            logit_divisor=keys.optional_real("logit_scale") or 1.0,
            unrotated_layers=frozenset(() if keys.flag(_USES_ROPE, True) else range(settings.layers)),
            experts=experts,
        )

    def own_gguf_keys(self, settings: Decoder) -> dict[str, Plain]:
        keys: dict[str, Plain] = {
            SCALE: settings.attention_scale,
            "embedding_scale": settings.embed_scale,
            "residual_scale": settings.residual_scale,
            "logit_scale": settings.logit_divisor,
            _USES_ROPE: not settings.unrotated_layers,
        }
        if settings.experts and settings.experts.shared_units:
            keys[SHARED_WIDTH] = settings.experts.shared_units
        if settings.recurrent:
            kv_heads = [settings.kv_heads * (not is_mamba) for is_mamba in settings.flags(settings.recurrent_layers)]
            keys |= {KV_HEADS: kv_heads, **recurrent_keys(settings.recurrent)}
        return keys

    def mix(self, g: Builder, x: Tap, settings: Decoder, layer: int) -> Tap:
        if settings.recurrent and layer in settings.recurrent_layers:
            return project(g, "attn", mamba2(g, x, settings.recurrent, settings.norm))
        return super().mix(g, x, settings, layer)

    def block_places(self, settings: Decoder, layer: int) -> Places:
        places = dict(self.block)
        if settings.experts:
            gate_up, down = (Place(f"block_sparse_moe.experts.{x}_proj", suffix=False) for x in ("gate_up", "down"))
            places |= {
                "router": ("block_sparse_moe.router", ROUTER),
                **{role: (gate_up, f"ffn_{role}_exps") for role in ("gate", "up")},
                "routed_out" if settings.experts.shared_units else "ffn_out": (down, "ffn_down_exps"),
                **{f"shared_{role}": ("shared_mlp.input_linear", f"ffn_{role}_shexp") for role in ("gate", "up")},
                "shared_out": ("shared_mlp.output_linear", "ffn_down_shexp"),
            }
        if settings.recurrent and layer in settings.recurrent_layers:
            places |= mamba_places("mamba", settings.recurrent)
        return places


class GraniteHybridFamily(GraniteFamily):
    def read_config(self, values: Mapping[str, Any], path: Path) -> tuple[Decoder, tuple[str, ...]]:
        own = validated_keys(_HybridConfig, values, path)
        settings, unread = super().read_config(
            {**values, "shared_intermediate_size": own.shared_intermediate_size}, path
        )
        require_unlimited_time_step(values, path)
        kinds = own.layer_types or ["mamba"] * settings.layers
        layers, width = layers_of_type(kinds, settings.layers, path, "mamba", "linear_attention"), settings.width
        recurrent = Recurrent(
            heads=own.mamba_n_heads,
            value_size=own.mamba_expand * width // own.mamba_n_heads,
            key_heads=own.mamba_n_groups,
            key_size=own.mamba_d_state,
            convolution_length=own.mamba_d_conv,
        )
        if layers:
            require_no_problem(recurrent.problem, path)
            if settings.activation != "silu" or (settings.biased - {"conv"}):
                raise VariantError(f"{path}: Mamba-2 with biases, or without SiLU, has no native reference")
        return replace(
            settings,
            # Without experts, the shared one is the whole FFN.
            ffn_width=settings.ffn_width if settings.experts else own.shared_intermediate_size,
            unrotated_layers=frozenset(() if own.position_embedding_type == "rope" else range(settings.layers)),
            recurrent=recurrent if layers else None,
            recurrent_layers=layers,
            biased=settings.biased | ({"conv"} if own.mamba_conv_bias else set()),
        ), unread

    def read_keys(self, keys: ArchitectureKeys) -> Decoder:
        layers = keys.blocks_without(KV_HEADS)
        return replace(super().read_keys(keys), recurrent=read_recurrent(keys), recurrent_layers=layers)

    def for_settings(self, settings: Decoder) -> Self:
        without_mamba = GRANITE_MOE if settings.experts else GRANITE
        return self if settings.recurrent else replace(self, architecture=without_mamba.architecture)


GRANITE = GraniteFamily(
    architecture="granite",
    model_type="granite",
    block=llama.BLOCK,
    defaults=llama.LLAMA.defaults,
    own_keys=("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"),
    adjacent_rope=True,
    renames={
        r"(?<=block_sparse_moe\.)input_linear\.weight": "experts.gate_up_proj",
        r"(?<=block_sparse_moe\.)output_linear\.weight": "experts.down_proj",
        r"(?<=\.router\.)layer\.": "",
    },
    llamacpp_keys=frozenset({SCALE}),
    rope_tables=llama.LLAMA.rope_tables,
    llamacpp_labels={"scan": "mamba2_y_add_d"},
)
GRANITE_MOE = replace(
    GRANITE,
    architecture="granitemoe",
    model_type="granitemoe",
    defaults={
        **llama.DEFAULTS,
        **{"max_position_embeddings": 2048, "attention_bias": False, "num_local_experts": 8, "num_experts_per_tok": 2},
    },
    inert_keys=("activation_function",),
)
GRANITE_MOE_SHARED = replace(GRANITE_MOE, model_type="granitemoeshared", own_keys=tuple(_GraniteConfig.model_fields))
GRANITE_HYBRID = replace(
    GraniteHybridFamily(**vars(GRANITE_MOE)),
    architecture="granitehybrid",
    model_type="granitemoehybrid",
    block={
        **llama.BLOCK,
        **{role: ("shared_mlp.input_linear", f"ffn_{role}") for role in ("gate", "up")},
        "ffn_out": ("shared_mlp.output_linear", "ffn_down"),
    },
    own_keys=(*_GraniteConfig.model_fields, *_HybridConfig.model_fields, "time_step_limit"),
    inert_keys=("mamba_d_head", "mamba_chunk_size", "normalization_function", "time_step_min", "time_step_max"),
)
