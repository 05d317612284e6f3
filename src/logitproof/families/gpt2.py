"""GPT-2: LayerNorm, learned positions, an ungated FFN, and biases everywhere."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from logitproof.errors import InputError
from logitproof.families.config_keys import Count, Epsilon, Size, activation_function, unread_keys, validated_keys
from logitproof.families.family import Family, GGUFValues, Hyperparameters, Places
from logitproof.families.gguf_keys import ArchitectureKeys, extent_keys
from logitproof.families.tensor_map import Place
from logitproof.graph.builder import Builder
from logitproof.graph.graph import Graph
from logitproof.graph.operators import Function, LayerNorm, Scores
from logitproof.graph.rope import single
from logitproof.layers.attention import attention
from logitproof.layers.ffn import plain_ffn
from logitproof.layers.residual import project, write

_EPSILON = "attention.layer_norm_epsilon"
_OTHER_NAMES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}
_INERT_KEYS = (
    *("n_ctx", "reorder_and_upcast_attn", "task_specific_params"),
    *("summary_type", "summary_use_proj", "summary_activation", "summary_proj_to_labels"),
)


class _Gpt2Config(BaseModel):
    vocab_size: Size = 50257
    n_positions: Size = 1024
    n_embd: Size = 768
    n_layer: Count = 12
    n_head: Count = 12
    n_inner: Size | None = None
    activation_function: str = "gelu_new"
    layer_norm_epsilon: Epsilon = 1e-5
    tie_word_embeddings: bool = True
    scale_attn_weights: Literal[True] = True
    scale_attn_by_inverse_layer_idx: Literal[False] = False
    add_cross_attention: Literal[False] = False


@dataclass(frozen=True, kw_only=True)
class Gpt2(Hyperparameters):
    heads: int
    ffn_width: int
    norm_epsilon: float
    activation: Function = "gelu_tanh"
    causal: bool = True


class Gpt2Family(Family[Gpt2]):
    def read_config(self, values: Mapping[str, Any], path: Path) -> tuple[Gpt2, tuple[str, ...]]:
        renamed = {new: values[old] for old, new in _OTHER_NAMES.items() if old in values}
        config = validated_keys(_Gpt2Config, {**values, **renamed}, path)
        if config.n_embd % config.n_head:
            raise InputError(f"{path}: a width of {config.n_embd} does not divide among {config.n_head} heads")
        settings = Gpt2(
            vocab_size=config.vocab_size,
            width=config.n_embd,
            layers=config.n_layer,
            context_length=config.n_positions,
            tied_head=config.tie_word_embeddings,
            biased=frozenset({"q", "k", "v", "attn_out", "up", "ffn_out"}),
            heads=config.n_head,
            ffn_width=config.n_inner or 4 * config.n_embd,
            norm_epsilon=single(config.layer_norm_epsilon),
            activation=activation_function(config.activation_function, path),
        )
        return settings, unread_keys(values, path, {*_Gpt2Config.model_fields, *_OTHER_NAMES, *_INERT_KEYS})

    def read_keys(self, keys: ArchitectureKeys) -> Gpt2:
        extent, heads = keys.extent(), keys.count("attention.head_count")
        if extent["width"] % heads:
            raise keys.error("attention.head_count", f"{heads} heads do not divide a width of {extent['width']}")
        keys.require("attention.head_count_kv", heads)
        keys.require_head_size(extent["width"] // heads)
        keys.require_no_experts()
        return Gpt2(
            **extent,
            heads=heads,
            ffn_width=keys.size("feed_forward_length"),
            norm_epsilon=keys.real(_EPSILON, zero_allowed=True),
            causal=keys.flag("attention.causal", True),
        )

    def gguf_values(self, settings: Gpt2) -> GGUFValues:
        sizes = {"feed_forward_length": settings.ffn_width, "attention.head_count": settings.heads}
        return {**extent_keys(settings), **sizes, _EPSILON: settings.norm_epsilon}, {}

    def build(self, g: Builder, settings: Gpt2) -> Graph:
        norm, size = LayerNorm(epsilon=settings.norm_epsilon), settings.width // settings.heads
        head_map = tuple(range(settings.heads))
        scores = Scores(head_size=size, head_map=head_map, scale=single(size**-0.5), causal=settings.causal)
        stream = g.embed(learned_positions=True)
        for _ in g.blocks():
            heads = attention(g, g.norm("attn_norm", stream, norm), scores, rope=None)
            stream = write(g, "attn", stream, project(g, "attn", heads))
            act = plain_ffn(g, g.norm("ffn_norm", stream, norm), settings.ffn_width, settings.activation)
            stream = write(g, "ffn", stream, project(g, "ffn", act))
        return g.finish(stream, norm)

    def places(self, settings: Gpt2, layer: int | None) -> Places:
        if layer is None:
            return {
                "embed": ("transformer.wte", "token_embd"),
                "embed.positions": ("transformer.wpe", Place("position_embd", float32=True)),
                "final_norm": ("transformer.ln_f", "output_norm"),
                "logits": ("lm_head", "output"),
            }
        return {
            "attn_norm": ("ln_1", "attn_norm"),
            **dict.fromkeys("qkv", (Place("attn.c_attn", by_column=True), "attn_qkv")),
            "attn_out": (Place("attn.c_proj", by_column=True), "attn_output"),
            "ffn_norm": ("ln_2", "ffn_norm"),
            "up": (Place("mlp.c_fc", by_column=True), "ffn_up"),
            "ffn_out": (Place("mlp.c_proj", by_column=True), "ffn_down"),
        }


GPT2 = Gpt2Family(
    architecture="gpt2",
    model_type="gpt2",
    blocks="transformer.h",
    buffers=r".*\.attn\.(masked_)?bias",
    llamacpp_labels={"embed": "inpL"},
)
