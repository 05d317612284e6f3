"""Attention with grouped key and value heads."""

from logitproof.graph.builder import Builder, Tap
from logitproof.graph.operators import Cache, Gate, Norm, Scores, Softmax, WeightedSum
from logitproof.graph.rope import Rope


def attention(
    g: Builder,
    x: Tap,
    scores: Scores,
    rope: Rope | None,
    head_norm: Norm | None = None,
    *,
    norms_span_heads: bool = False,
    gated: bool = False,
    sinks: bool = False,
    selection: Tap | None = None,
) -> Tap:
    """Adds attention, and returns the heads' outputs before the output projection."""
    size, heads, kv_heads = scores.head_size, len(scores.head_map), max(scores.head_map) + 1
    q = g.linear("q", x, heads * size)
    gate = g.linear("attn_gate", x, heads * size) if gated else None
    k, v = (g.linear(role, x, kv_heads * size) for role in "kv")
    if head_norm:
        span = None if norms_span_heads else size
        q, k = g.norm("q_norm", q, head_norm, span), g.norm("k_norm", k, head_norm, span)
    if rope:
        q, k = g.step("q_rope", rope, q), g.step("k_rope", rope, k)
    role = "ungated_context" if gate else "context"
    context = attend(g, role, scores, q, k, v, size, sinks=sinks, selection=selection)
    return g.part("head", g.step("context", Gate(function="sigmoid"), gate, context) if gate else context, heads)


def attend(
    g: Builder,
    role: str,
    scores: Scores,
    q: Tap,
    k: Tap,
    v: Tap,
    value_size: int,
    *,
    sinks: bool = False,
    selection: Tap | None = None,
) -> Tap:
    """Adds the KV cache, the scores, the softmax and the weighted sum, which gets `role`."""
    keys, values = g.step("cache_k", Cache(), k), g.step("cache_v", Cache(), v)
    weights = {"": (len(scores.head_map),)} if sinks else {}
    inputs = (q, keys, selection) if selection else (q, keys)
    probs = g.step("probs", Softmax(), g.step("scores", scores, *inputs), weights=weights)
    return g.step(role, WeightedSum(head_size=value_size, head_map=scores.head_map), probs, values)


def grouped_heads(heads: int, kv_heads: int) -> tuple[int, ...]:
    """Returns the key and value head of each query head. Neighbouring query heads share one."""
    return tuple(head * kv_heads // heads for head in range(heads))


def head_problem(heads: int, kv_heads: int, head_size: int, rotated: int) -> str | None:
    if heads % kv_heads:
        return f"{heads} query heads do not divide among {kv_heads} key and value heads"
    if not 2 <= rotated <= head_size or rotated % 2:
        return f"{rotated} elements of a head of size {head_size} cannot be rotated in pairs"
    return None
