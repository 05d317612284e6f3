"""The settings of Llama and its close kin, and the steps that they make."""

from dataclasses import dataclass

from logitproof.families.family import Hyperparameters
from logitproof.graph.builder import Builder
from logitproof.graph.graph import Graph
from logitproof.graph.operators import Function, RmsNorm, Route, Scores
from logitproof.graph.rope import Rope
from logitproof.layers.attention import attention, grouped_heads
from logitproof.layers.ffn import experts, gated_ffn
from logitproof.layers.residual import project, write


@dataclass(frozen=True, kw_only=True)
class Decoder(Hyperparameters):
    ffn_width: int
    """Of one expert, where there are experts."""
    heads: int
    kv_heads: int
    head_size: int
    norm_epsilon: float
    rope: Rope
    attention_scale: float
    causal: bool = True
    window: int | None = None
    local_layers: frozenset[int] = frozenset()
    """The blocks that have the window."""
    local_rope: Rope | None = None
    score_cap: float | None = None
    logit_cap: float | None = None
    activation: Function = "silu"
    experts: int = 0
    experts_used: int = 0
    routing_normalized: bool = True


def decoder_graph(g: Builder, model: Decoder, embed_scale: float, head_norms: bool, post_norms: bool) -> Graph:
    norm = RmsNorm(epsilon=model.norm_epsilon)
    head_norm, post_norm = norm if head_norms else None, norm if post_norms else None
    stream = g.embed(embed_scale)
    for layer in g.blocks():
        is_local = layer in model.local_layers
        scores = Scores(
            head_size=model.head_size,
            head_map=grouped_heads(model.heads, model.kv_heads),
            scale=model.attention_scale,
            cap=model.score_cap,
            causal=model.causal,
            window=model.window if is_local else None,
        )
        rope = (model.local_rope if is_local else None) or model.rope
        heads = attention(g, g.norm("attn_norm", stream, norm), scores, rope, head_norm)
        stream = write(g, "attn", stream, project(g, "attn", heads, post_norm))
        x = g.norm("ffn_norm", stream, norm)
        if model.experts:
            route = Route(used=model.experts_used, normalized=model.routing_normalized)
            output = experts(g, "ffn_out", x, model.experts, model.ffn_width, model.activation, route)
        else:
            output = project(g, "ffn", gated_ffn(g, x, model.ffn_width, model.activation), post_norm)
        stream = write(g, "ffn", stream, output)
    return g.finish(stream, norm, model.logit_cap)


def local_layers(layers: int, period: int) -> frozenset[int]:
    """Each `period`th block sees all keys. With a period of 0, none does."""
    return frozenset(layer for layer in range(layers) if not period or (layer + 1) % period)
