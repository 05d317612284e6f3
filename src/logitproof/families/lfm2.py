"""LFM2: most blocks mix the tokens by a short convolution, and a few by attention. It may have experts."""

from typing import Any, Literal

from logitproof.families import gguf_keys as gguf
from logitproof.families.decoder import Hybrid
from logitproof.families.experts import DENSE_LAYERS, GATING, WithExperts
from logitproof.families.family import WholeHeads, width_per_head
from logitproof.families.limits import Count, Positive, Size
from logitproof.families.places import OUTSIDE, QKV, Places, expert_places
from logitproof.families.settings import config_key, fixed, key, override
from logitproof.families.tensor_map import Place
from logitproof.families.tiny import TinySizes
from logitproof.graph.builder import Builder, Tap
from logitproof.layers.short_convolution import short_convolution


def _config_ffn_width(model: "Lfm2") -> int:
    if not model.block_auto_adjust_ff_dim:
        return model.intermediate_size
    units = int(model.block_ffn_dim_multiplier * int(2 * model.intermediate_size / 3))
    return units + -units % model.block_multiple_of


class Lfm2(WholeHeads, Hybrid):
    architecture = model_type = "lfm2"
    defaults = {"vocab_size": 65536, "hidden_size": 2560, "num_hidden_layers": 32, "num_attention_heads": 32}
    defaults |= {"num_key_value_heads": 8, "max_position_embeddings": 128000, "rope_theta": 1e6}
    overriding_names = {"tie_embedding": "tie_word_embeddings", "block_ff_dim": "intermediate_size"}
    inert_keys, variant_keys = ["block_.*", "conv_.*", "num_heads", "use_pos_enc"], ["head_dim", "conv_bias"]
    outside = {**OUTSIDE, "final_norm": ("model.embedding_norm", "token_embd_norm")}
    block = {
        "attn_norm": ("operator_norm", "attn_norm"),
        **QKV,
        **{f"{side}_norm": (f"self_attn.{side}_layernorm", f"attn_{side}_norm") for side in "qk"},
        "attn_out": ("self_attn.out_proj", "attn_output"),
        "ffn_norm": ("ffn_norm", "ffn_norm"),
        "gate": ("feed_forward.w1", "ffn_gate"),
        "up": ("feed_forward.w3", "ffn_up"),
        "ffn_out": ("feed_forward.w2", "ffn_down"),
    }
    llamacpp_labels = {"embed": "model.embed_tokens"}

    tied_head = override(default=True)
    epsilon = override(hf="norm_eps", default=1e-5)
    activation = "silu"
    convolution_length: Count = key("conv_L_cache", "shortconv.l_cache", default=3)
    window = key(gguf=gguf.WINDOW, zero=None)
    rotated_size: int = fixed(gguf.ROTATED, width_per_head)
    causal = fixed(gguf.CAUSAL, True, written=False)  # Without the mask, the convolution would look ahead as well.
    intermediate_size: Size = config_key(12288)
    block_auto_adjust_ff_dim: bool = config_key(True)
    block_ffn_dim_multiplier: Positive = config_key(1.0)
    block_multiple_of: Size = config_key(256)
    ffn_width = override(hf=_config_ffn_width)
    layer_types: list[Literal["conv", "full_attention"]] | None = config_key(None)
    full_attn_idxs: list[int] | None = config_key(None)

    def config_attention_layers(self) -> frozenset[int]:
        if self.layer_types:
            return self.layers_of_type(self.layer_types, "full_attention")
        return frozenset(range(self.layers) if self.full_attn_idxs is None else self.full_attn_idxs)

    def other_layer(self, g: Builder, x: Tap) -> Tap:
        return short_convolution(g, x, self.convolution_length)

    def other_places(self) -> Places:
        kernel = Place("conv.conv", shape=(self.width, 1, self.convolution_length))
        return {
            **dict.fromkeys(("conv_gate_in", "conv_gate_out", "conv_values"), ("conv.in_proj", "shortconv.in_proj")),
            "conv": (kernel, Place("shortconv.conv", float32=True)),
            "attn_out": ("conv.out_proj", "shortconv.out_proj"),
        }

    @staticmethod
    def tiny(sizes: TinySizes) -> dict[str, Any]:
        own = {"intermediate_size": sizes.ffn_width, "conv_L_cache": 3 + sizes.heads % 4, "block_multiple_of": 32}
        return own | {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}


class Lfm2Moe(WithExperts, Lfm2):
    architecture, model_type = "lfm2moe", "lfm2_moe"
    defaults = {"hidden_size": 2048, "intermediate_size": 7168, "moe_intermediate_size": 1792, "num_experts_per_tok": 4}
    expert_block = expert_places("ffn_out", "feed_forward", ("w1", "w3", "w2"), bias="expert_bias")
    always_biased, usual_gating, window = ["routing"], "sigmoid", None

    ffn_width = override(hf="intermediate_size")
    use_expert_bias: Literal[True] = config_key(True)
    expert_count = override(hf="num_experts", default=32)
    dense_layers = override(hf="num_dense_layers", gguf=DENSE_LAYERS, default=2)
    gating = override(gguf=GATING, needed=True)
    expert_scale = override(hf="routed_scaling_factor")
    normalized = override(hf="norm_topk_prob")

    @staticmethod
    def tiny(sizes: TinySizes) -> dict[str, Any]:
        layers = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
        return sizes.experts | layers | {"num_experts": 11, "num_dense_layers": 1}
