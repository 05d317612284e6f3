"""Nemotron-H and Nemotron 3. Each block is one sublayer: Mamba-2, attention without RoPE, an FFN, or experts."""

from typing import Annotated, Any, Literal

from pydantic import Field

from logitproof.families import gguf_keys as gguf
from logitproof.families.experts import GATING, SHARED_COUNT, SHARED_WIDTH, GroupedExperts, counts_experts, expert_key
from logitproof.families.family import Family
from logitproof.families.limits import MAX_COUNT, Count, CountOrZero, Positive, Size
from logitproof.families.places import (
    LATER_NORMS,
    OUTSIDE,
    QKV,
    Places,
    expert_places,
    shared_expert_places,
    with_paired_neighbours,
)
from logitproof.families.recurrent import WithMamba
from logitproof.families.settings import config_key, key, override
from logitproof.families.tensor_map import Place
from logitproof.families.tiny import TinySizes
from logitproof.graph.builder import Builder, Tap
from logitproof.graph.graph import Graph
from logitproof.layers.attention import attention
from logitproof.layers.ffn import ffn, routed_experts, routing, shared_expert
from logitproof.layers.recurrent import mamba2
from logitproof.layers.residual import project, write

_KINDS = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}
_KINDS |= {"linear_attention": "mamba", "full_attention": "attention"}
_BlockType = Literal["mamba", "attention", "mlp", "moe", "linear_attention", "full_attention"]


def _config_kinds(model: "NemotronH") -> tuple[str, ...]:
    return tuple(_KINDS.get(name, name) for name in model.layers_block_type or model.hybrid_override_pattern)


def _gguf_kinds(model: "NemotronH") -> tuple[str, ...]:
    """A GGUF gives a block no key heads, or no FFN width, where it lacks that layer."""
    kv_heads, widths = (
        model.keys.by_block(gguf.KV_HEADS, Count, model.heads),
        model.keys.by_block(gguf.FFN_WIDTH, Size, 1),
    )
    feed = "moe" if model.has_experts else "mlp"
    return tuple(feed if widths[x] else "attention" if kv_heads[x] else "mamba" for x in range(model.layers))


def _read_unless_zero(model: "NemotronH", name: str, kind: Any, absent: int) -> int:
    values = [value for value in model.keys.by_block(name, kind, absent) if value]
    return int(model.keys.same_in_all(name, values or [absent]))


def _write_unless_zero(model: "NemotronH", value: int, *kinds: str) -> list[int]:
    return [value if set(kinds) & set(model.sublayers(layer)) else 0 for layer in range(model.stored_layers)]


class NemotronH(GroupedExperts, WithMamba):
    architecture = model_type = "nemotron_h"
    defaults = {"vocab_size": 131072, "hidden_size": 4096, "intermediate_size": 21504, "max_position_embeddings": 4096}
    defaults |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    defaults |= {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 7688}
    overriding_names = {"mamba_n_groups": "n_groups", "mamba_d_conv": "conv_kernel", "mamba_conv_bias": "use_conv_bias"}
    overriding_names |= {"mamba_dt_limit": "time_step_limit", "layer_types": "layers_block_type"}
    inert_keys = [
        *("num_hidden_layers", "auto_map", "chunk_size", "expand", "mamba_ssm_cache_dtype", "num_logits_to_keep"),
        *("moe_shared_expert_overlap", "mtp_hybrid_override_pattern", "mtp_layers_block_type", "use_mamba_kernels"),
        *("time_step_(floor|max|min|rank)", "residual_in_fp32", "rescale_prenorm_residual", "n_shared_experts"),
        *("norm_eps", "rms_norm_eps", "attention_head_dim", "rope_theta"),
    ]
    variant_keys = ["attention_bias", "mlp_bias", "use_bias", "sliding_window"]
    outside = {**OUTSIDE, "embed": ("model.embeddings", "token_embd"), "final_norm": ("model.norm_f", "output_norm")}
    buffers = r"mtp\..*"
    renames = {
        r"^backbone\.": "model.",
        # A GGUF holds the two sublayers that predict the next token as one block.
        r"^mtp\.layers\.1\.norm\.": "model.layers.{layers}.post_attention_layernorm.",
        r"^mtp\.layers\.1\.final_layernorm\.": "model.layers.{layers}.shared_head.norm.",
        r"^mtp\.layers\.[01]\.": "model.layers.{layers}.",
    }
    prediction_blocks = "kept"
    llamacpp_labels = {"scan": "mamba2_y_add_d", "resid_post": "nemotron_h_block_out"}

    layers_block_type: Annotated[list[_BlockType], Field(min_length=1, max_length=MAX_COUNT)] | None = config_key(None)
    hybrid_override_pattern: Annotated[str, Field(pattern=r"^[ME*-]+$", max_length=MAX_COUNT)] = config_key("ME*-")
    kinds: tuple[str, ...] = key(_config_kinds, absent=_gguf_kinds)
    layers = override(hf=lambda model: len(model.kinds))
    num_nextn_predict_layers: CountOrZero | None = config_key(0)
    prediction_layers = override(hf=lambda model: 1 if model.num_nextn_predict_layers and model.has_experts else 0)
    ffn_width = override(
        read=lambda model: _read_unless_zero(model, gguf.FFN_WIDTH, Size, absent=1),
        write=lambda model: _write_unless_zero(model, model.expert_width or model.ffn_width, "mlp", "moe"),
    )
    kv_heads = override(
        read=lambda model: _read_unless_zero(model, gguf.KV_HEADS, Count, absent=model.heads),
        write=lambda model: _write_unless_zero(model, model.kv_heads, "attention"),
    )
    older_epsilon: Positive | None = key(gguf=gguf.LAYER_NORM_EPSILON, zero=None, write=lambda model: model.epsilon)
    epsilon = override(hf="layer_norm_epsilon", default=1e-5, absent=lambda model: model.older_epsilon)
    activation = key("mlp_hidden_act", default="relu2")
    convolution_length = override(hf="conv_kernel", default=4)
    state_size = override(hf="ssm_state_size", default=128)
    key_heads = override(hf="n_groups", default=8)
    recurrent_heads = override(hf="mamba_num_heads", default=128)
    recurrent_value_size = override(hf="mamba_head_dim", default=64)
    mamba_hidden_act: Literal["silu"] = config_key("silu")
    use_conv_bias: bool = config_key(True)
    has_experts = key(lambda model: "moe" in model.kinds, absent=counts_experts)
    expert_width = override(zero=lambda model: model.ffn_width // model.experts_used)
    gating = override(read=lambda _: "sigmoid")
    dense_layers = override(gguf=None)
    shared_width: Size = expert_key("moe_shared_expert_intermediate_size", SHARED_WIDTH, default=7688)
    latent_width: Size | None = key("moe_latent_size", "moe_latent_size", default=None, zero=None)
    """If this is set, the routed experts work on a narrower copy of their input."""
    # These keys decide nothing here, but llama.cpp refuses a file in which one has another type.
    shared_count: Size = key(gguf=SHARED_COUNT, zero=0, written=False)
    stated_gating: Size = key(gguf=GATING, zero=0, written=False)
    rotated_size: Size = key(gguf=gguf.ROTATED, zero=0, written=False)
    rope_base: Positive = key(gguf=gguf.ROPE_BASE, zero=0, written=False)
    rope_finetuned: bool = key(gguf="rope.scaling.finetuned", absent=False, written=False)

    def config_biases(self) -> set[str]:
        return {"routing", "conv"} if self.use_conv_bias else {"routing"}

    def as_stored(self) -> Family:
        return NemotronHMoe.of(vars(self)) if self.has_experts else self

    def sublayers(self, layer: int) -> tuple[str, ...]:
        """A block that predicts further tokens has attention, and then experts."""
        return self.kinds[layer : layer + 1] or ("attention", "moe")

    def build(self, g: Builder) -> Graph:
        stream = g.embed()
        for layer in g.blocks():
            for kind in (kinds := self.sublayers(layer)):
                role = "resid_post" if kind == kinds[-1] else ""
                if kind in ("mlp", "moe"):
                    stream = write(
                        g, "ffn", stream, self.feed(g, g.norm("ffn_norm", stream, self.norm), kind), role=role
                    )
                else:
                    output = self.mix(g, g.norm("attn_norm", stream, self.norm), layer, kind)
                    stream = write(g, "attn", stream, project(g, "attn", output), role=role)
        return g.finish(stream, self.norm)

    def mix(self, g: Builder, x: Tap, layer: int, kind: str) -> Tap:
        if kind == "mamba":
            return mamba2(g, x, self.recurrent, self.norm)
        return attention(g, x, self.scores_in(layer), self.rope_in(layer))

    def feed(self, g: Builder, x: Tap, kind: str) -> Tap:
        if kind == "mlp" or not self.has_experts:
            return project(g, "ffn", ffn(g, x, self.ffn_width, self.activate, gated=False))
        chosen = routing(g, x, self.experts)
        if self.latent_width:
            narrow = g.linear("latent_in", x, self.latent_width)
            narrow = routed_experts(g, "latent_out", narrow, chosen, self.experts, self.activate, gated=False)
            routed = g.linear("routed_out", narrow, self.width)
        else:
            routed = routed_experts(g, "routed_out", x, chosen, self.experts, self.activate, gated=False)
        return g.add("ffn_out", routed, shared_expert(g, x, self.shared_width, self.activate, gated=False))

    def block_places(self, layer: int) -> Places:
        kinds, norms = self.sublayers(layer), dict.fromkeys(("attn_norm", "ffn_norm"), ("norm", "attn_norm"))
        if kinds == ("mamba",):
            return {**norms, **self.mamba_places("mixer")}
        if kinds == ("mlp",):
            return {**norms, "up": ("mixer.up_proj", "ffn_up"), "ffn_out": ("mixer.down_proj", "ffn_down")}
        up = Place("mixer.experts.{}.up_proj", otherwise=Place("mixer.experts.up_proj", suffix=False))
        attending = {role: (f"mixer.{role}_proj", QKV[role][1]) for role in "qkv"}
        return {
            **norms,
            **({"ffn_norm": LATER_NORMS["ffn_norm"]} if len(kinds) > 1 else {}),
            **with_paired_neighbours(attending, self.heads, self.kv_heads),
            "attn_out": ("mixer.o_proj", "attn_output"),
            "latent_in": ("mixer.fc1_latent_proj", "ffn_latent_down"),
            "routed_out": ("mixer.fc2_latent_proj", "ffn_latent_up"),
            **expert_places("latent_out" if self.latent_width else "routed_out", "mixer"),
            "up": (up, "ffn_up_exps"),
            **shared_expert_places("mixer.shared_experts"),
        }

    @staticmethod
    def tiny(sizes: TinySizes) -> dict[str, Any]:
        kinds = ["linear_attention", "moe", "full_attention", "moe", "linear_attention"][: sizes.more_layers]
        return {
            **sizes.grouped_experts,
            **{"layers_block_type": kinds, "num_hidden_layers": len(kinds), "head_dim": sizes.head_size},
            **{"mamba_num_heads": 8, "mamba_head_dim": 16, "chunk_size": 16},
            **{"n_groups": sizes.key_heads, "ssm_state_size": sizes.state_size},
            **{"moe_shared_expert_intermediate_size": 96, "moe_latent_size": 32 if sizes.experts_used == 3 else None},
        }


class NemotronHMoe(NemotronH):
    architecture = "nemotron_h_moe"
