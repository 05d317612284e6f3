"""An indexer scores the earlier tokens with small heads of its own, and attention sees only the best of them."""

from dataclasses import dataclass, replace

from logitproof.graph.builder import Builder, Tap
from logitproof.graph.compression import Compress, SelectTokens
from logitproof.graph.operators import Cache, Norm
from logitproof.graph.rope import Rope


@dataclass(frozen=True, kw_only=True)
class Indexer:
    heads: int
    head_size: int
    selected: int
    """A query sees this many earlier tokens."""


def token_indexer(g: Builder, x: Tap, low: Tap, layer: Indexer, rope: Rope, norm: Norm) -> Tap:
    """Adds DeepSeek-V3.2's indexer, and returns its selection. `low` holds attention's low-rank queries."""
    rope = replace(rope, unrotated=layer.head_size - rope.size)
    q = g.step("index_q_rope", rope, g.linear("index_q", low, layer.heads * layer.head_size))
    k = g.step("index_k_rope", rope, g.norm("index_k_norm", g.linear("index_k", x, layer.head_size), norm))
    keys, by_head = g.step("index_cache", Cache(), k), g.linear("index_weights", x, layer.heads)
    return g.step("selection", SelectTokens(group_size=1, count=layer.selected), q, keys, by_head)


def group_indexer(g: Builder, x: Tap, layer: Indexer, group_size: int, rope: Rope, norm: Norm) -> Tap:
    """Adds Qwen4-exp's indexer, which scores the mean key of each group of tokens, and returns its selection."""
    rope = replace(rope, unrotated=layer.head_size - rope.size)
    q, values = g.linear("index_q", x, layer.heads * layer.head_size), g.linear("index_values", x, layer.head_size)
    q = g.step("index_q_rope", rope, g.norm("index_q_norm", q, norm, layer.head_size))
    k = g.norm("index_k_norm", g.step("index_k", Compress(group_size=group_size, overlaps=False), values), norm)
    # A group has the position of its first token.
    keys = g.step("index_cache", Cache(), g.step("index_k_rope", replace(rope, lag=group_size - 1), k))
    return g.step("selection", SelectTokens(group_size=group_size, count=layer.selected // group_size), q, keys)
