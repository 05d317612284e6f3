"""Qwen3.5, with and without experts. Most blocks have a gated delta net, and the others gated attention."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from logitproof.families.approximations import has_near_epsilon
from logitproof.families.experts import SHARED_WIDTH, WithExperts, expert_key, width_per_used_expert
from logitproof.families.family import PredictionBlocks
from logitproof.families.limits import Count, CountOrZero, Size
from logitproof.families.llama_like import LlamaLike
from logitproof.families.places import HEAD_NORMS, LATER_NORMS, LLAMA_BLOCK, Places, expert_places, shared_expert_places
from logitproof.families.recurrent import WithRecurrence
from logitproof.families.settings import config_key, key, override
from logitproof.families.tensor_map import Place
from logitproof.families.tiny import TinySizes
from logitproof.families.transforms import ColumnsByKeyHead, HeadsInTurns, LogarithmOfSize
from logitproof.graph.builder import Builder, Tap
from logitproof.graph.operators import Gate
from logitproof.graph.rope import STILL, Rope
from logitproof.graph.scans import DeltaRule
from logitproof.graph.step import Op
from logitproof.graph.taps import tap_name
from logitproof.layers.ffn import ffn, routed_experts, routing
from logitproof.layers.recurrent import delta_net
from logitproof.layers.residual import project

_SECTIONS, _RECURRENT, _INTERVAL = "rope.dimension_sections", "attention.recurrent_layers", "full_attention_interval"
_Sections = Annotated[list[CountOrZero], Field(max_length=4)]


def _read_sections(model: "WithRopeSections") -> tuple[int, ...]:
    sections = tuple(model.keys.array(_SECTIONS) or ())
    if len(sections) != 4 or not all(type(each) is int and each >= 0 for each in sections) or not any(sections[:3]):
        raise model.keys.error(_SECTIONS, "expected four counts, of which one of the first three is positive")
    return sections


def _write_sections(model: "WithRopeSections") -> tuple[int, ...]:
    is_usable = 0 < sum(model.sections) <= model.head_size and not model.still_pairs(model.rope)
    return model.sections if is_usable else (1, 0, 0, 0)


class WithRopeSections(LlamaLike):
    """A mixin for RoPE whose pairs follow an image's axes in turn. In a text, every axis has the token's position."""

    own_rope_keys = ["mrope_section", "mrope_interleaved"]
    usual_sections = (11, 11, 10)

    sections: tuple[int, ...] = key(
        lambda model: (*model.rope_parameter("mrope_section", _Sections, model.usual_sections), 0, 0, 0, 0)[:4],
        _SECTIONS,
        read=_read_sections,
        write=_write_sections,
    )

    def still_pairs(self, rope: Rope) -> set[int]:
        """llama.cpp deals the pairs out to three axes in turn. One that is left over has position 0 in a text."""
        places = {pair: pair % sum(self.sections) for pair in range(rope.size // 2)}
        return {pair for pair, place in places.items() if place >= 3 * self.sections[place % 3]}

    def gguf_rope(self) -> Rope:
        still = self.still_pairs(rope := super().gguf_rope())
        return replace(rope, factors=tuple(STILL if pair in still else each for pair, each in enumerate(rope.factors)))


def _config_recurrent_layers(model: "Qwen35") -> frozenset[int]:
    if model.block_types is None:
        return model.all_but_every(model.attention_interval)
    return model.layers_of_type(model.block_types, "linear_attention")


def _read_recurrent_layers(model: "Qwen35") -> frozenset[int]:
    if (flagged := model.keys.flagged_blocks(_RECURRENT)) is not None:
        return flagged
    model.keys.get(_RECURRENT, int, absent=0)
    return model.all_but_every(model.attention_interval)


def _write_interval(model: "Qwen35") -> int:
    """Older builds of llama.cpp read only this key."""
    return min(set(range(model.layers)) - model.recurrent_layers, default=model.layers) + 1


class Qwen35(WithRecurrence, WithRopeSections):
    architecture, model_type, wrappers = "qwen35", "qwen3_5_text", ["qwen3_5"]
    defaults = {"num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 32768}
    defaults |= {"partial_rotary_factor": 0.25}
    inert_keys = ["attn_output_gate", "mamba_ssm_dtype", "mtp_num_hidden_layers", "mlp_only_layers"]
    block = {
        **LLAMA_BLOCK,
        **LATER_NORMS,
        **HEAD_NORMS,
        # llama.cpp's name for Q, K and V in one tensor is that of the delta net's input.
        **{role: (f"self_attn.{role}_proj", f"attn_{role}") for role in "kv"},
        "attn_gate": ("self_attn.q_proj", "attn_q"),
    }
    buffers = r".*\.rotary_emb\.inv_freq|mtp\..*"
    renames = {
        r"^model\.mtp\.": "mtp.",
        r"^mtp\.layers\.0\.": "model.layers.{layers}.",
        r"^mtp\.fc\.": "model.layers.{layers}.eh_proj.",
        r"^mtp\.pre_fc_norm_embedding\.": "model.layers.{layers}.enorm.",
        r"^mtp\.pre_fc_norm_hidden\.": "model.layers.{layers}.hnorm.",
        r"^mtp\.norm\.": "model.layers.{layers}.shared_head.norm.",
    }
    norm_offset = 1.0
    prediction_blocks: ClassVar[PredictionBlocks] = "kept"
    llamacpp_labels = {"embed": "model.input_embed", "decay": "gate", "scan": "attn_output"}

    attention_bias = config_key(False)
    prediction_layers = override(default=1)
    convolution_length = override(hf="linear_conv_kernel_dim", default=4)
    state_size = override(hf="linear_key_head_dim", default=128)
    key_heads = override(hf="linear_num_key_heads", default=16)
    recurrent_heads = override(hf="linear_num_value_heads", default=32)
    recurrent_value_size = override(hf="linear_value_head_dim", default=128)
    length_epsilon = key(default=1e-6, absent=lambda model: model.epsilon)
    block_types: list[Literal["linear_attention", "full_attention"]] | None = key("layer_types", default=None)
    recurrent_layers: frozenset[int] = key(
        _config_recurrent_layers,
        _RECURRENT,
        read=_read_recurrent_layers,
        write=lambda model: model.flags(model.recurrent_layers),
    )
    attention_interval: Count = key("full_attention_interval", _INTERVAL, default=4, absent=4, write=_write_interval)

    def config_biases(self) -> set[str]:
        # transformers' delta net has no biases, though its output projection shares a role with attention's.
        attending = set(range(self.stored_layers)) - self.recurrent_layers if self.attention_bias else set()
        return {tap_name(layer, role) for layer in attending for role in ("q", "attn_gate", "k", "v", "attn_out")}

    @staticmethod
    def approximates(wanted: Op, found: Op) -> bool:
        return isinstance(wanted, DeltaRule) and has_near_epsilon(wanted, found)

    def mix(self, g: Builder, x: Tap, layer: int) -> Tap:
        if layer in self.recurrent_layers:
            return project(g, "attn", delta_net(g, x, self.recurrent, self.norm))
        return super().mix(g, x, layer)

    def block_places(self, layer: int) -> Places:
        if layer not in self.recurrent_layers:
            # Each head has its query, and then its gate.
            both = Place("self_attn.q_proj", groups=self.heads), Place("attn_q", groups=self.heads)
            return {**self.block, "q": both, "attn_gate": both}
        by_head, by_value = HeadsInTurns(self.recurrent, 1), HeadsInTurns(self.recurrent, self.recurrent_value_size)
        rate = Place("linear_attn.A_log", LogarithmOfSize(), suffix=False)
        return {
            **self.block,
            "conv_in": ("linear_attn.in_proj_qkv", Place("attn_qkv", by_value)),
            "scan_gate": ("linear_attn.in_proj_z", Place("attn_gate", by_value)),
            "write_logit": ("linear_attn.in_proj_b", Place("ssm_beta", by_head)),
            "step_logit": ("linear_attn.in_proj_a", Place("ssm_alpha", by_head)),
            "decay": (rate, Place("ssm_a", by_head, suffix=False)),
            "decay.bias": (Place("linear_attn.dt_bias", suffix=False), Place("ssm_dt", by_head)),
            "conv": (self.kernel_place("linear_attn"), Place("ssm_conv1d", by_value, float32=True)),
            # Unlike the other gains, this one is stored as it is used.
            "scan_norm": (Place("linear_attn.norm"), "ssm_norm"),
            "attn_out": (Place("linear_attn.out_proj", ColumnsByKeyHead(self.recurrent)), "ssm_out"),
        }

    @staticmethod
    def tiny(sizes: TinySizes) -> dict[str, Any]:
        sections = {"partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2], "mrope_interleaved": True}
        return {
            "linear_num_key_heads": max(sizes.key_heads, 2),
            "linear_num_value_heads": max(sizes.key_heads, 2) * sizes.experts_used,
            "linear_key_head_dim": sizes.state_size,
            "linear_value_head_dim": sizes.state_size,
            "linear_conv_kernel_dim": sizes.convolution_length,
            "num_hidden_layers": sizes.more_layers,
            "head_dim": 32,
            "rms_norm_eps": 1e-6,
            "rope_parameters": sizes.rope | sections,
        }


class Qwen35Moe(WithExperts, Qwen35):
    architecture, model_type, wrappers = "qwen35moe", "qwen3_5_moe_text", ["qwen3_5_moe"]
    defaults = {"num_key_value_heads": 2, "moe_intermediate_size": 512, "num_local_experts": 256}
    overriding_names = {"num_experts": "num_local_experts"}
    inert_keys = [*Qwen35.inert_keys, "intermediate_size"]
    expert_block = {
        **expert_places("routed_out"),
        **shared_expert_places("mlp.shared_expert", "shared_proj"),
        "shared_logit": ("mlp.shared_expert_gate", Place("ffn_gate_inp_shexp", float32=True)),
    }
    llamacpp_labels = {**Qwen35.llamacpp_labels, "ffn_out": "ffn_out"}

    # The published files have no width for an FFN that is not an expert.
    ffn_width = override(hf="moe_intermediate_size", absent=512)
    experts_used = override(default=8)
    expert_width = override(zero=width_per_used_expert)
    shared_width: Size = expert_key(
        "shared_expert_intermediate_size", SHARED_WIDTH, default=512, zero=lambda model: model.ffn_width
    )

    def feed(self, g: Builder, x: Tap, layer: int) -> Tap:
        routed = routed_experts(g, "routed_out", x, routing(g, x, self.experts), self.experts, self.activate)
        shared = g.linear("shared_proj", ffn(g, x, self.shared_width, self.activate, "shared_"), self.width)
        gated = g.step("shared_out", Gate(function="sigmoid"), g.linear("shared_logit", x, 1), shared)
        return g.add("ffn_out", routed, g.part("shared", gated))

    @staticmethod
    def tiny(sizes: TinySizes) -> dict[str, Any]:
        own = {"num_experts": 11, "shared_expert_intermediate_size": 96, "intermediate_size": sizes.ffn_width}
        return Qwen35.tiny(sizes) | sizes.experts | own
