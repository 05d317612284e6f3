"""DeepSeek-V4's attention. All heads share one vector for each token, and for each group, as their key and value."""

from dataclasses import dataclass, replace

from logitproof.graph.builder import Builder, Tap
from logitproof.graph.compression import Compress, Select, SparseAttention
from logitproof.graph.operators import Cache, HeadProduct, Norm
from logitproof.graph.rope import Rope, single
from logitproof.layers.attention import head_problem
from logitproof.layers.residual import project

INDEXED_GROUP_SIZE = 4
"""Groups of this size overlap, and an indexer selects among them. A token sees all groups of any other size."""


@dataclass(frozen=True, kw_only=True)
class CompressedAttention:
    heads: int
    query_rank: int
    window: int
    output_groups: int
    output_rank: int
    index_heads: int
    index_size: int
    selected: int
    rope: Rope
    compressed_rope: Rope
    """A block with compressed keys uses this RoPE instead."""

    @property
    def problem(self) -> str | None:
        if self.heads % self.output_groups:
            return f"{self.heads} heads do not make {self.output_groups} groups"
        return head_problem(1, 1, self.index_size, self.rope.size)


def compressed_attention(g: Builder, x: Tap, layer: CompressedAttention, group_size: int, norm: Norm) -> Tap:
    """Adds the sublayer and returns its output. With a `group_size` of 0, a token sees only its window."""
    rope, heads = layer.compressed_rope if group_size else layer.rope, layer.heads
    size, low = rope.head_size, g.norm("q_low_norm", g.linear("q_low", x, layer.query_rank), norm)
    q = g.step("q_rope", rope, g.step("q_norm", replace(norm, size=size), g.linear("q", low, heads * size)))
    keys = [g.step("cache_k", Cache(), g.step("k_rope", rope, g.norm("k_norm", g.linear("k", x, size), norm)))]
    if group_size:
        keys.append(_compressed_keys(g, "group", x, group_size, rope, norm))
    if group_size == INDEXED_GROUP_SIZE:
        index_rope = replace(rope, unrotated=layer.index_size - rope.size)
        index_q = g.step("index_q_rope", index_rope, g.linear("index_q", low, layer.index_heads * layer.index_size))
        by_head = g.linear("index_weights", x, layer.index_heads)
        inputs = index_q, _compressed_keys(g, "index", x, group_size, index_rope, norm), by_head
        keys.append(g.step("selection", Select(group_size=group_size, count=layer.selected), *inputs))
    op = SparseAttention(
        head_size=size, head_map=(0,) * heads, scale=single(size**-0.5), window=layer.window, group_size=group_size
    )
    # The values were rotated as keys, so the sums are rotated back by the query's position.
    sums = g.step("rotated_context", op, q, *keys, weights={"": (heads,)})
    context = g.part("head", g.step("context", replace(rope, backward=True), sums), heads)
    shape = (layer.output_rank, heads * size // layer.output_groups)
    weights = {f".head{group}": shape for group in range(layer.output_groups)}
    return project(g, "attn", g.step("attn_low", HeadProduct(), context, weights=weights))


def _compressed_keys(g: Builder, prefix: str, x: Tap, group_size: int, rope: Rope, norm: Norm) -> Tap:
    op = Compress(group_size=group_size, overlaps=group_size == INDEXED_GROUP_SIZE)
    width = rope.head_size * (2 if op.overlaps else 1)
    values, logits = g.linear(f"{prefix}_values", x, width), g.linear(f"{prefix}_logits", x, width)
    keys = g.norm(
        f"{prefix}_k_norm", g.step(f"{prefix}_k", op, values, logits, weights={"": (group_size, width)}), norm
    )
    # A group has the position of its first token.
    return g.step(f"{prefix}_cache", Cache(), g.step(f"{prefix}_k_rope", replace(rope, lag=group_size - 1), keys))
