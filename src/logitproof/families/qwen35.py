"""Qwen3.5, with and without experts. Most blocks have a gated delta net, and the others gated attention."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from logitproof.families import llama
from logitproof.families.approximations import has_near_epsilon
from logitproof.families.config_keys import Count, Size, layers_of_type, require_no_problem, validated_keys
from logitproof.families.decoder.family import DecoderFamily
from logitproof.families.decoder.settings import Decoder, local_layers
from logitproof.families.experts import SHARED_WIDTH
from logitproof.families.family import Places
from logitproof.families.gguf_keys import EXPERT_WIDTH, FFN_WIDTH, ArchitectureKeys
from logitproof.families.places import ATTENTION, FFN, HEAD_NORMS, LATER_NORMS, expert_places, shared_expert_places
from logitproof.families.recurrent import kernel_place, read_recurrent, recurrent_keys
from logitproof.families.rope_config import split_rope_keys
from logitproof.families.tensor_map import Place
from logitproof.families.transforms import ColumnsByKeyHead, HeadsInTurns, LogarithmOfSize
from logitproof.formats.gguf_writer import Plain
from logitproof.graph.builder import Builder, Tap
from logitproof.graph.operators import Gate
from logitproof.graph.rope import STILL, Rope, single
from logitproof.graph.scans import DeltaRule
from logitproof.graph.step import Op
from logitproof.graph.taps import tap_name
from logitproof.layers.ffn import Experts, ffn, routed_experts, routing
from logitproof.layers.recurrent import Recurrent, delta_net
from logitproof.layers.residual import project

_SECTIONS, _RECURRENT, _INTERVAL = "rope.dimension_sections", "attention.recurrent_layers", "full_attention_interval"


class _DeltaNetConfig(BaseModel):
    linear_conv_kernel_dim: Count = 4
    linear_key_head_dim: Count = 128
    linear_value_head_dim: Count = 128
    linear_num_key_heads: Count = 16
    linear_num_value_heads: Count = 32
    layer_types: list[Literal["linear_attention", "full_attention"]] | None = None
    full_attention_interval: Count = 4
    shared_expert_intermediate_size: Size = 512


class _SectionsConfig(BaseModel):
    mrope_section: Annotated[list[Count | Literal[0]], Field(max_length=4)] = [11, 11, 10]


class Qwen35Family(DecoderFamily):
    def read_config(self, values: Mapping[str, Any], path: Path) -> tuple[Decoder, tuple[str, ...]]:
        rest, rope = split_rope_keys(values, "mrope_section", "mrope_interleaved")
        (settings, unread), own = super().read_config(rest, path), validated_keys(_DeltaNetConfig, values, path)
        recurrent = Recurrent(
            heads=own.linear_num_value_heads,
            value_size=own.linear_value_head_dim,
            key_heads=own.linear_num_key_heads,
            key_size=own.linear_key_head_dim,
            convolution_length=own.linear_conv_kernel_dim,
            # transformers does not take this one from the config.
            length_epsilon=single(1e-6),
        )
        require_no_problem(recurrent.problem, path)
        layers = local_layers(settings.layers, own.full_attention_interval)
        if own.layer_types is not None:
            layers = layers_of_type(own.layer_types, settings.layers, path, "linear_attention")
        return replace(
            settings,
            recurrent=recurrent,
            recurrent_layers=layers,
            rope_sections=(*validated_keys(_SectionsConfig, rope, path).mrope_section, 0, 0, 0, 0)[:4],
            experts=settings.experts and replace(settings.experts, shared_units=own.shared_expert_intermediate_size),
            # transformers' delta net has no biases, though its output projection shares a role with attention's.
            biased=settings.biased and frozenset(_attention_taps(settings.layers + 1, layers)),
            prediction_layers=1,
        ), unread

    def read_keys(self, keys: ArchitectureKeys) -> Decoder:
        settings, sections = super().read_keys(keys), tuple(keys.array(_SECTIONS) or ())
        if len(sections) != 4 or not all(type(each) is int and each >= 0 for each in sections) or not any(sections[:3]):
            raise keys.error(_SECTIONS, "expected four counts, of which one of the first three is positive")
        flags, periodic = keys.pattern(_RECURRENT, 0), local_layers(settings.layers, keys.count(_INTERVAL, 4))
        still = _still_pairs(sections, settings.rope)
        factors = tuple(STILL if pair in still else each for pair, each in enumerate(settings.rope.factors))
        return replace(
            settings,
            rope=replace(settings.rope, factors=factors),
            rope_sections=sections,
            recurrent=replace(read_recurrent(keys), length_epsilon=settings.norm_epsilon),
            recurrent_layers=periodic if isinstance(flags, int) else flags,
        )

    def read_experts(self, keys: ArchitectureKeys, settings: Decoder) -> Experts:
        shared_units = keys.optional_size(SHARED_WIDTH) or settings.ffn_width
        return replace(super().read_experts(keys, settings), shared_units=shared_units)

    def own_gguf_keys(self, settings: Decoder) -> dict[str, Plain]:
        assert settings.recurrent
        sections, attending = settings.rope_sections, set(range(settings.layers)) - settings.recurrent_layers
        is_usable = 0 < sum(sections) <= settings.head_size and not _still_pairs(sections, settings.rope)
        return {
            **recurrent_keys(settings.recurrent),
            **({SHARED_WIDTH: settings.experts.shared_units} if settings.experts else {}),
            _SECTIONS: list(sections) if is_usable else [1, 0, 0, 0],
            _RECURRENT: settings.flags(settings.recurrent_layers),
            # Older builds of llama.cpp read only this key.
            _INTERVAL: min(attending, default=settings.layers) + 1,
        }

    def approximates(self, wanted: Op, found: Op) -> bool:
        return isinstance(wanted, DeltaRule) and has_near_epsilon(wanted, found)

    def mix(self, g: Builder, x: Tap, settings: Decoder, layer: int) -> Tap:
        if settings.recurrent and layer in settings.recurrent_layers:
            return project(g, "attn", delta_net(g, x, settings.recurrent, settings.norm))
        return super().mix(g, x, settings, layer)

    def feed(self, g: Builder, x: Tap, settings: Decoder, layer: int) -> Tap:
        if not (experts := settings.experts):
            return super().feed(g, x, settings, layer)
        routed = routed_experts(g, "routed_out", x, routing(g, x, experts), experts, settings.activate)
        shared = g.linear("shared_proj", ffn(g, x, experts.shared_units, settings.activate, "shared_"), settings.width)
        gated = g.step("shared_out", Gate(function="sigmoid"), g.linear("shared_logit", x, 1), shared)
        return g.add("ffn_out", routed, g.part("shared", gated))

    def block_places(self, settings: Decoder, layer: int) -> Places:
        if not (net := settings.recurrent) or layer not in settings.recurrent_layers:
            # Each head has its query, and then its gate.
            both = Place("self_attn.q_proj", groups=settings.heads), Place("attn_q", groups=settings.heads)
            return {**self.block, "q": both, "attn_gate": both}
        by_head, by_value = HeadsInTurns(net, 1), HeadsInTurns(net, net.value_size)
        rate = Place("linear_attn.A_log", LogarithmOfSize(), suffix=False)
        return {
            **self.block,
            "conv_in": ("linear_attn.in_proj_qkv", Place("attn_qkv", by_value)),
            "scan_gate": ("linear_attn.in_proj_z", Place("attn_gate", by_value)),
            "write_logit": ("linear_attn.in_proj_b", Place("ssm_beta", by_head)),
            "step_logit": ("linear_attn.in_proj_a", Place("ssm_alpha", by_head)),
            "decay": (rate, Place("ssm_a", by_head, suffix=False)),
            "decay.bias": (Place("linear_attn.dt_bias", suffix=False), Place("ssm_dt", by_head)),
            "conv": (kernel_place("linear_attn", net), Place("ssm_conv1d", by_value, float32=True)),
            # Unlike the other gains, this one is stored as it is used.
            "scan_norm": (Place("linear_attn.norm"), "ssm_norm"),
            "attn_out": (Place("linear_attn.out_proj", ColumnsByKeyHead(net)), "ssm_out"),
        }


def _attention_taps(layers: int, recurrent_layers: frozenset[int]) -> Iterator[str]:
    for layer in set(range(layers)) - recurrent_layers:
        yield from (tap_name(layer, role) for role in ("q", "attn_gate", "k", "v", "attn_out"))


def _still_pairs(sections: Sequence[int], rope: Rope) -> set[int]:
    """llama.cpp deals the pairs out to three axes in turn. One that is left over has position 0 throughout a text."""
    places = {pair: pair % sum(sections) for pair in range(rope.size // 2)}
    return {pair for pair, place in places.items() if place >= 3 * sections[place % 3]}


_ATTENTION: Places = {
    **{**LATER_NORMS, **ATTENTION, **HEAD_NORMS},
    # llama.cpp's name for Q, K and V in one tensor is that of the delta net's input.
    **{role: (f"self_attn.{role}_proj", f"attn_{role}") for role in "kv"},
    "attn_gate": ("self_attn.q_proj", "attn_q"),
}
QWEN35 = Qwen35Family(
    architecture="qwen35",
    model_type="qwen3_5_text",
    block={**_ATTENTION, **FFN},
    defaults={
        **llama.DEFAULTS,
        **{"num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 32768},
        **{"attention_bias": False, "partial_rotary_factor": 0.25},
    },
    own_keys=tuple(_DeltaNetConfig.model_fields),
    inert_keys=("attn_output_gate", "mamba_ssm_dtype", "mtp_num_hidden_layers", "mlp_only_layers"),
    norm_offset=1.0,
    buffers=r".*\.rotary_emb\.inv_freq|mtp\..*",
    renames={
        r"^model\.mtp\.": "mtp.",
        r"^mtp\.layers\.0\.": "model.layers.{layers}.",
        r"^mtp\.fc\.": "model.layers.{layers}.eh_proj.",
        r"^mtp\.pre_fc_norm_embedding\.": "model.layers.{layers}.enorm.",
        r"^mtp\.pre_fc_norm_hidden\.": "model.layers.{layers}.hnorm.",
        r"^mtp\.norm\.": "model.layers.{layers}.shared_head.norm.",
    },
    prediction_blocks="kept",
    llamacpp_labels={"embed": "model.input_embed", "decay": "gate", "scan": "attn_output"},
)
QWEN35_MOE = replace(
    QWEN35,
    architecture="qwen35moe",
    model_type="qwen3_5_moe_text",
    block={
        **{**_ATTENTION, **expert_places("routed_out"), **shared_expert_places("mlp.shared_expert", "shared_proj")},
        "shared_logit": ("mlp.shared_expert_gate", Place("ffn_gate_inp_shexp", float32=True)),
    },
    defaults={
        **QWEN35.defaults,
        **{"num_key_value_heads": 2, "intermediate_size": 512, "moe_intermediate_size": 512},
        **{"num_local_experts": 256, "num_experts_per_tok": 8},
    },
    # The published files have no width for an FFN that is not an expert.
    gguf_defaults={FFN_WIDTH: 512},
    llamacpp_keys=frozenset({EXPERT_WIDTH}),
    llamacpp_labels={**QWEN35.llamacpp_labels, "ffn_out": "ffn_out"},
)
