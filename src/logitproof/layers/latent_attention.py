"""DeepSeek's latent attention, in which all heads share one short vector for each token as their key and value.

Each head's key matrix is applied to its query instead, and its value matrix after the weighted sum. That computes the
same, and it is how llama.cpp runs the layer and how GGUF stores it.
"""

from collections.abc import Callable
from dataclasses import dataclass

from logitproof.graph.builder import Builder, Tap
from logitproof.graph.operators import HeadProduct, JoinHeads, Norm, Scores
from logitproof.graph.rope import Rope
from logitproof.layers.attention import attend


@dataclass(frozen=True, kw_only=True)
class LatentAttention:
    heads: int
    query_rank: int | None
    """It is None if the queries come from a single matrix."""
    latent_size: int
    unrotated_size: int
    """RoPE leaves this many elements of a query or key head alone."""
    value_size: int
    scale: float
    rope: Rope
    norm: Norm


def latent_attention(g: Builder, x: Tap, layer: LatentAttention, select: Callable[[Tap], Tap] | None = None) -> Tap:
    """Adds latent attention, and returns the heads' outputs before the output projection.

    `select` takes the low-rank queries, and returns an indexer's selection of the keys.
    """
    heads, rope, size = layer.heads, layer.rope, layer.latent_size

    def by_head(role: str, x: Tap, width: int) -> Tap:
        weights = {f".head{head}": (width, g.widths[x] // heads) for head in range(heads)}
        return g.step(role, HeadProduct(), x, weights=weights)

    low = g.norm("q_low_norm", g.linear("q_low", x, layer.query_rank), layer.norm) if layer.query_rank else x
    selection = select(low) if select else None
    q_nope, q = g.linear("q_nope", low, heads * layer.unrotated_size), g.linear("q", low, heads * rope.size)
    latent, k = g.linear("latent", x, size), g.linear("k", x, rope.size)
    latent = g.norm("latent_norm", latent, layer.norm)
    q, k = g.step("q_rope", rope, q), g.step("k_rope", rope, k)
    queries = g.step("queries", JoinHeads(heads=heads), by_head("q_latent", q_nope, size), q)
    keys = g.step("keys", JoinHeads(heads=1), latent, k)
    scores = Scores(
        head_size=size + rope.size,
        head_map=(0,) * heads,
        scale=layer.scale,
        selected=g.widths[selection] if selection else None,
    )
    sums = attend(g, "latent_context", scores, queries, keys, latent, size, selection=selection)
    return g.part("head", by_head("context", sums, layer.value_size), heads)
