"""The usual block, in which one sublayer mixes the tokens and an FFN or experts follow it."""

from abc import abstractmethod
from dataclasses import replace
from typing import ClassVar

from logitproof.families.family import width_per_head
from logitproof.families.gguf_keys import KV_HEADS, VALUE_LENGTH
from logitproof.families.limits import Count, Positive
from logitproof.families.places import LLAMA_BLOCK, Places, with_paired_neighbours
from logitproof.families.rope import WithRope
from logitproof.families.settings import fixed, key, override
from logitproof.families.tensor_map import transformed
from logitproof.families.transforms import Shift
from logitproof.graph.builder import Builder, Tap
from logitproof.graph.graph import Graph
from logitproof.graph.operators import Unembed
from logitproof.graph.rope import Rope, single
from logitproof.layers.attention import attention
from logitproof.layers.ffn import experts, ffn
from logitproof.layers.residual import project, write


class Decoder(WithRope):
    """The roles in `block` decide which norms there are, and whether attention has a gate or sinks."""

    block = LLAMA_BLOCK
    adjacent_rope: ClassVar[bool] = False
    """If this is set, GGUF stores Q and K for rotating neighbours, where the source rotates a head's two halves."""
    norms_span_heads: ClassVar[bool] = False
    """If this is set, the norms of Q and K take all heads as one row."""

    value_size = fixed(VALUE_LENGTH, lambda model: model.rope.head_size, absent=width_per_head)
    head_norms: bool = key(default=lambda model: "q_norm" in model.block)
    unrotated_layers: frozenset[int] = frozenset()
    embed_scale: Positive = 1.0
    residual_scale: Positive = 1.0
    logit_divisor: Positive = 1.0
    logit_cap: Positive | None = None

    def build(self, g: Builder) -> Graph:
        stream = g.embed(self.embed_scale)
        for layer in g.blocks():
            x = g.norm("attn_norm", stream, self.norm) if "attn_norm" in self.block else stream
            stream = write(g, "attn", stream, self.mix(g, x, layer), self.residual_scale)
            x = g.norm("ffn_norm", stream, self.norm) if "ffn_norm" in self.block else stream
            stream = write(g, "ffn", stream, self.feed(g, x, layer), self.residual_scale)
        return g.finish(stream, self.norm, Unembed(cap=self.logit_cap, scale=single(1 / self.logit_divisor)))

    def mix(self, g: Builder, x: Tap, layer: int) -> Tap:
        """Returns the output of a block's first sublayer."""
        heads = attention(
            g,
            x,
            self.scores_in(layer),
            self.rope_in(layer),
            self.norm if self.head_norms else None,
            norms_span_heads=self.norms_span_heads,
            gated="attn_gate" in self.block,
            sinks="probs" in self.block,
        )
        return project(g, "attn", heads, self.norm if "attn_proj" in self.block else None)

    def feed(self, g: Builder, x: Tap, layer: int) -> Tap:
        """Returns the output of a block's second sublayer."""
        if routed := self.experts_in(layer):
            return experts(g, x, routed, self.activate)
        activations = ffn(g, x, self.ffn_width, self.activate)
        return project(g, "ffn", activations, self.norm if "ffn_proj" in self.block else None)

    def rope_in(self, layer: int) -> Rope:
        return replace(self.rope, applied=False) if layer in self.unrotated_layers else self.rope

    def places(self, layer: int | None) -> Places:
        places = dict(super().places(layer))
        for role, (source, stored) in places.items():
            if self.norm_offset and isinstance(source, str) and source.endswith("norm"):
                places[role] = transformed(source, Shift(-self.norm_offset)), stored
        if self.adjacent_rope and layer is not None and self.kv_heads_in(layer):
            return with_paired_neighbours(places, self.heads, self.kv_heads_in(layer))
        return places


def _config_kv_heads(model: "Hybrid") -> tuple[int, ...]:
    attending = model.config_attention_layers()
    return tuple(model.kv_heads if layer in attending else 0 for layer in range(model.layers))


class Hybrid(Decoder):
    """Some blocks have another layer in place of attention. A GGUF marks them by giving them no key heads."""

    kv_heads = override(gguf=None)
    block_kv_heads: tuple[Count, ...] = key(_config_kv_heads, KV_HEADS, absent=lambda model: model.heads)

    @abstractmethod
    def config_attention_layers(self) -> frozenset[int]: ...

    @abstractmethod
    def other_layer(self, g: Builder, x: Tap) -> Tap:
        """Returns that layer's result, before the output projection."""

    @abstractmethod
    def other_places(self) -> Places: ...

    def mix(self, g: Builder, x: Tap, layer: int) -> Tap:
        return super().mix(g, x, layer) if self.kv_heads_in(layer) else project(g, "attn", self.other_layer(g, x))

    def block_places(self, layer: int) -> Places:
        return {**super().block_places(layer), **({} if self.kv_heads_in(layer) else self.other_places())}

    def kv_heads_in(self, layer: int) -> int:
        return self.block_kv_heads[layer]
