"""Attention with grouped key and value heads."""

from logitproof.graph.builder import Builder, Tap
from logitproof.graph.operators import Cache, Norm, Scores, Softmax, WeightedSum
from logitproof.graph.rope import Rope


def attention(g: Builder, x: Tap, scores: Scores, rope: Rope | None, head_norm: Norm | None = None) -> Tap:
    """Gives the heads' outputs, before the output projection."""
    size, heads, kv_heads = scores.head_size, len(scores.head_map), max(scores.head_map) + 1
    q, k, v = (g.linear(role, x, count * size) for role, count in (("q", heads), ("k", kv_heads), ("v", kv_heads)))
    if head_norm:
        q, k = g.norm("q_norm", q, head_norm, size), g.norm("k_norm", k, head_norm, size)
    if rope:
        q, k = g.step("q_rope", rope, q), g.step("k_rope", rope, k)
    return g.part("head", attend(g, "context", scores, q, k, v, size), heads)


def attend(g: Builder, role: str, scores: Scores, q: Tap, k: Tap, v: Tap, value_size: int) -> Tap:
    keys, values = g.step("cache_k", Cache(), k), g.step("cache_v", Cache(), v)
    probs = g.step("probs", Softmax(), g.step("scores", scores, q, keys))
    return g.step(role, WeightedSum(head_size=value_size, head_map=scores.head_map), probs, values)


def grouped_heads(heads: int, kv_heads: int) -> tuple[int, ...]:
    """Neighbouring query heads share a key and value head."""
    return tuple(head * kv_heads // heads for head in range(heads))


def head_problem(heads: int, kv_heads: int, head_size: int, rotated: int) -> str | None:
    if heads % kv_heads:
        return f"{heads} query heads do not divide among {kv_heads} key and value heads"
    if not 2 <= rotated <= head_size or rotated % 2:
        return f"{rotated} elements of a head of size {head_size} cannot be rotated in pairs"
    return None
