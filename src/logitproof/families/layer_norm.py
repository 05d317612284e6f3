"""What the older families with LayerNorm share: heads that divide the width, and an FFN with GELU."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from logitproof.errors import InputError
from logitproof.families.approximations import is_gelu_by_tanh
from logitproof.families.config_keys import Count, Epsilon, Size, activation_function
from logitproof.families.family import Family, GGUFValues, Hyperparameters
from logitproof.families.gguf_keys import FFN_WIDTH, HEADS, KV_HEADS, LAYER_NORM_EPSILON, ArchitectureKeys, extent_keys
from logitproof.families.rope_keys import read_rope, rope_values
from logitproof.formats.gguf_writer import Plain
from logitproof.graph.builder import Builder
from logitproof.graph.graph import Graph
from logitproof.graph.operators import Activate, Function, LayerNorm, Scores
from logitproof.graph.rope import Rope, single
from logitproof.graph.step import Op
from logitproof.layers.attention import attention, head_problem
from logitproof.layers.ffn import ffn
from logitproof.layers.residual import project, write


@dataclass(frozen=True, kw_only=True)
class LayerNormed(Hyperparameters):
    heads: int
    ffn_width: int
    norm_epsilon: float
    activation: Function = "gelu_tanh"
    causal: bool = True
    rope: Rope | None = None
    parallel: bool = False
    """Whether attention and the FFN read the same residual stream."""
    token_types: int = 0

    @property
    def norm(self) -> LayerNorm:
        return LayerNorm(epsilon=self.norm_epsilon)

    @property
    def scores(self) -> Scores:
        size, head_map = self.width // self.heads, tuple(range(self.heads))
        return Scores(head_size=size, head_map=head_map, scale=single(size**-0.5), causal=self.causal)


class LayerNormedConfig(BaseModel):
    """Each family has its own defaults."""

    vocab_size: Size
    hidden_size: Size
    num_hidden_layers: Count
    num_attention_heads: Count
    intermediate_size: Size | None
    hidden_act: str
    max_position_embeddings: Size
    layer_norm_eps: Epsilon
    tie_word_embeddings: bool
    add_cross_attention: Literal[False] = False

    def settings(self, path: Path, **own: Any) -> LayerNormed:
        if self.hidden_size % (heads := self.num_attention_heads):
            raise InputError(f"{path}: a width of {self.hidden_size} does not divide among {heads} heads")
        return LayerNormed(
            vocab_size=self.vocab_size,
            width=self.hidden_size,
            layers=self.num_hidden_layers,
            context_length=self.max_position_embeddings,
            tied_head=self.tie_word_embeddings,
            heads=heads,
            ffn_width=self.intermediate_size or 4 * self.hidden_size,
            norm_epsilon=single(self.layer_norm_eps),
            activation=activation_function(self.hidden_act, path),
            **{"biased": frozenset({"q", "k", "v", "attn_out", "up", "ffn_out"}), **own},
        )


class LayerNormedFamily(Family[LayerNormed]):
    def read_keys(self, keys: ArchitectureKeys) -> LayerNormed:
        extent, heads = keys.extent(), keys.count(HEADS)
        if extent["width"] % heads:
            raise keys.error(HEADS, f"{heads} heads do not divide a width of {extent['width']}")
        keys.require(KV_HEADS, heads)
        for key in ("attention.key_length", "attention.value_length"):
            keys.require(key, extent["width"] // heads)
        keys.require_no_experts()
        return LayerNormed(
            **extent,
            heads=heads,
            ffn_width=keys.size(FFN_WIDTH),
            norm_epsilon=keys.real(LAYER_NORM_EPSILON, zero_allowed=True),
            causal=keys.flag("attention.causal", True),
        )

    def gguf_values(self, settings: LayerNormed) -> GGUFValues:
        return {
            **extent_keys(settings),
            FFN_WIDTH: settings.ffn_width,
            HEADS: settings.heads,
            LAYER_NORM_EPSILON: settings.norm_epsilon,
            **({} if settings.causal else {"attention.causal": False}),
            **(rope_values(settings.rope)[0] if settings.rope else {}),
        }, {}

    def implied_keys(self, settings: LayerNormed) -> dict[str, Plain]:
        return {"rope.dimension_count": settings.width // settings.heads} | super().implied_keys(settings)

    def approximates(self, wanted: Op, found: Op) -> bool:
        return is_gelu_by_tanh(wanted, found)

    def build(self, g: Builder, settings: LayerNormed) -> Graph:
        norm, activation = settings.norm, Activate(function=settings.activation)
        stream = g.embed(learned_positions=settings.rope is None)
        for _ in g.blocks():
            mixed = project(g, "attn", attention(g, g.norm("attn_norm", stream, norm), settings.scores, settings.rope))
            stream = stream if settings.parallel else write(g, "attn", stream, mixed)
            fed = project(
                g, "ffn", ffn(g, g.norm("ffn_norm", stream, norm), settings.ffn_width, activation, gated=False)
            )
            if settings.parallel:
                stream = g.add("resid_post", stream, g.add("block_out", g.part("attn", mixed), g.part("ffn", fed)))
            else:
                stream = write(g, "ffn", stream, fed)
        return g.finish(stream, norm)


def with_rope(settings: LayerNormed, keys: ArchitectureKeys) -> LayerNormed:
    size = settings.width // settings.heads
    if problem := head_problem(1, 1, size, rotated := keys.count("rope.dimension_count", size)):
        raise keys.error("rope.dimension_count", problem)
    return replace(settings, rope=replace(read_rope(keys, rotated, settings.context_length), unrotated=size - rotated))
