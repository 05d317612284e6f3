"""Granite, which scales its embedding, its attention, what each sublayer adds, and its logits.

It may have experts, with a shared one or without. Its hybrid has Mamba-2 in most blocks, and usually no RoPE.
"""

from typing import Any, Literal

from logitproof.families.decoder import Hybrid
from logitproof.families.experts import SHARED_WIDTH, WithExperts, counts_experts
from logitproof.families.family import Family, usual_scale
from logitproof.families.gguf_keys import EXPERTS_USED, KV_HEADS, SCALE
from logitproof.families.limits import Count, CountOrZero, Positive, Size, SizeOrZero
from logitproof.families.llama import Llama
from logitproof.families.llama_like import LlamaLike
from logitproof.families.places import LLAMA_BLOCK, ROUTER, Places
from logitproof.families.recurrent import WithMamba
from logitproof.families.settings import config_key, key, override
from logitproof.families.tensor_map import Place
from logitproof.families.tiny import TinySizes
from logitproof.formats.gguf_writer import Plain
from logitproof.graph.builder import Builder, Tap
from logitproof.layers.recurrent import mamba2

_GATE_UP, _DOWN = (Place(f"block_sparse_moe.experts.{name}_proj", suffix=False) for name in ("gate_up", "down"))


class Granite(WithExperts, LlamaLike):
    """llama.cpp reads experts in each of these architectures."""

    architecture = model_type = "granite"
    defaults = {"max_position_embeddings": 2048, "num_local_experts": 8, "num_experts_per_tok": 2}
    variant_gguf_keys = ["deepstack_mapping"]
    expert_block = {
        "router": ("block_sparse_moe.router", ROUTER),
        **{role: (_GATE_UP, f"ffn_{role}_exps") for role in ("gate", "up")},
        **dict.fromkeys(("routed_out", "ffn_out"), (_DOWN, "ffn_down_exps")),
        **{f"shared_{role}": ("shared_mlp.input_linear", f"ffn_{role}_shexp") for role in ("gate", "up")},
        "shared_out": ("shared_mlp.output_linear", "ffn_down_shexp"),
    }
    renames = {
        r"(?<=block_sparse_moe\.)input_linear\.weight": "experts.gate_up_proj",
        r"(?<=block_sparse_moe\.)output_linear\.weight": "experts.down_proj",
        r"(?<=\.router\.)layer\.": "",
    }
    adjacent_rope, rope_tables = True, Llama.rope_tables
    llamacpp_labels = {"scan": "mamba2_y_add_d"}

    attention_bias = config_key(False)
    mlp_bias = config_key(False)
    attention_scale: Positive = key("attention_multiplier", SCALE, default=1.0, zero=usual_scale)
    embed_scale = key("embedding_multiplier", "embedding_scale", default=1.0, zero=1.0)
    residual_scale = key("residual_multiplier", "residual_scale", default=1.0, zero=1.0)
    logit_divisor = key("logits_scaling", "logit_scale", default=1.0, zero=1.0)
    # For these architectures, llama.cpp gives the key this other meaning.
    uses_rope: bool = key(gguf="rope.scaling.finetuned", default=True, absent=True)
    unrotated_layers = key(default=lambda model: frozenset(() if model.uses_rope else range(model.layers)))
    has_experts = key(default=False, absent=counts_experts)
    stated_experts_used: Size | None = key(gguf=EXPERTS_USED, zero=None, written=False)
    expert_width = override(hf="intermediate_size", read=lambda model: model.ffn_width)
    shared_width = key(
        gguf=SHARED_WIDTH, default=0, zero=0, write=lambda model: (model.has_experts and model.shared_width) or None
    )

    @staticmethod
    def tiny(sizes: TinySizes) -> dict[str, Any]:
        scales = {"embedding_multiplier": 3.0, "residual_multiplier": 0.6, "attention_multiplier": 0.2}
        return scales | {"logits_scaling": 2.0}


class GraniteMoe(Granite):
    architecture = model_type = "granitemoe"
    overriding_names = {"num_experts": "num_local_experts"}
    inert_keys = ["activation_function"]

    mlp_bias = False
    num_local_experts: CountOrZero | None = config_key()
    num_experts_per_tok: CountOrZero | None = config_key()
    has_experts = override(hf=lambda model: bool(model.num_local_experts and model.num_experts_per_tok))

    @staticmethod
    def tiny(sizes: TinySizes) -> dict[str, Any]:
        return Granite.tiny(sizes) | {"num_local_experts": 11, "num_experts_per_tok": sizes.experts_used}


class GraniteMoeShared(GraniteMoe):
    model_type = "granitemoeshared"

    shared_width: SizeOrZero = override(hf="shared_intermediate_size")

    @staticmethod
    def tiny(sizes: TinySizes) -> dict[str, Any]:
        return GraniteMoe.tiny(sizes) | {"shared_intermediate_size": sizes.expert_width}


class GraniteHybrid(WithMamba, GraniteMoeShared, Hybrid):
    architecture, model_type = "granitehybrid", "granitemoehybrid"
    defaults = {"shared_intermediate_size": 1024}
    inert_keys = ["mamba_d_head", "mamba_chunk_size", "normalization_function", "time_step_min", "time_step_max"]
    variant_keys = ["mamba_proj_bias"]
    block = {
        **LLAMA_BLOCK,
        **{role: ("shared_mlp.input_linear", f"ffn_{role}") for role in ("gate", "up")},
        "ffn_out": ("shared_mlp.output_linear", "ffn_down"),
    }

    # Without experts, the shared one is the whole FFN.
    ffn_width = override(hf=lambda model: model.expert_width or model.shared_width)
    position_embedding_type: str | None = config_key(None)
    uses_rope = override(hf=lambda model: model.position_embedding_type == "rope")
    block_types: list[Literal["mamba", "linear_attention", "attention", "full_attention"]] | None = key(
        "layer_types", default=None
    )
    convolution_length = override(hf="mamba_d_conv", default=4)
    state_size = override(hf="mamba_d_state", default=256)
    key_heads = override(hf="mamba_n_groups", default=1)
    recurrent_heads = override(hf="mamba_n_heads", default=128)
    mamba_expand: Count = config_key(2)
    recurrent_value_size = override(hf=lambda model: model.mamba_expand * model.width // model.recurrent_heads)
    mamba_conv_bias: bool = config_key(True)

    def config_attention_layers(self) -> frozenset[int]:
        return self.layers_of_type(self.block_types or ["mamba"] * self.layers, "attention", "full_attention")

    def config_biases(self) -> set[str]:
        return super().config_biases() | ({"conv"} if self.mamba_conv_bias else set())

    def check(self) -> None:
        super().check()
        if 0 in self.block_kv_heads and (self.activation not in ("silu", "swish") or self.attention_bias):
            raise self.variant("Mamba-2 has biases, or no SiLU")

    def other_layer(self, g: Builder, x: Tap) -> Tap:
        return mamba2(g, x, self.recurrent, self.norm)

    def other_places(self) -> Places:
        return self.mamba_places("mamba")

    def as_stored(self) -> Family:
        if 0 in self.block_kv_heads:
            return self
        return (_AttendingWithExperts if self.has_experts else _Attending).of(vars(self))

    @staticmethod
    def tiny(sizes: TinySizes) -> dict[str, Any]:
        layers = {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
        mamba = {
            "mamba_n_heads": sizes.width // 8,
            "mamba_n_groups": sizes.key_heads,
            "mamba_d_state": sizes.state_size,
        }
        return (
            GraniteMoeShared.tiny(sizes)
            | layers
            | mamba
            | {"mamba_chunk_size": 16, "intermediate_size": sizes.ffn_width}
        )


class _Attending(GraniteHybrid):
    """A hybrid's checkpoint with attention in every block is stored under one of the plain architectures."""

    architecture = Granite.architecture

    def gguf_keys(self) -> dict[str, Plain]:
        keys = {name: value for name, value in super().gguf_keys().items() if not name.startswith("ssm.")}
        return keys | {KV_HEADS: self.kv_heads}


class _AttendingWithExperts(_Attending):
    architecture = GraniteMoe.architecture
