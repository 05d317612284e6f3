"""The NumPy reference's arithmetic for compressed keys and indexers, one token at a time."""

import numpy as np

from logitproof.formats.stored import Array
from logitproof.graph.compression import Compress, Select, SelectTokens, SparseAttention
from logitproof.graph.runner import Call, Table
from logitproof.graph.weights import Weights


def compress(op: Compress, call: Call[Weights], values: Array, logits: Array | None = None) -> tuple[Array, Array]:
    size, group = op.width([values.shape[1]], []), op.group_size
    logits = np.zeros_like(values) if logits is None else logits + call.weights[call.step.tap][call.positions % group]
    rows = np.stack([values, logits], axis=1)
    rows = rows if call.state is None else np.concatenate([call.state, rows])
    keys = np.zeros((len(values), size), values.dtype)
    for token in np.flatnonzero(call.positions % group == group - 1):
        first = len(rows) - len(values) + token + 1 - group
        members = rows[first : first + group, :, -size:]
        if op.overlaps and call.positions[token] >= group:
            members = np.concatenate([rows[first - group : first, :, :size], members])
        powers = np.exp(members[:, 1] - members[:, 1].max(axis=0))
        keys[token] = (members[:, 0] * powers).sum(axis=0) / powers.sum(axis=0)
    return keys, rows[-2 * group :]


def select(op: Select, call: Call[Weights], *inputs: Array) -> Array:
    return choose_groups(op, call.positions, *inputs)[0]


def select_tokens(op: SelectTokens, call: Call[Weights], *inputs: Array) -> Array:
    size, width = op.group_size, op.width([], [])
    selection = np.full((len(call.positions), width), -1, inputs[0].dtype)
    for token, (seen, groups) in enumerate(zip(call.positions + 1, select(op, call, *inputs), strict=True)):
        members = groups[groups >= 0, None] * size + np.arange(size)
        chosen = np.concatenate([members.ravel(), np.arange(seen - seen % size, seen)])
        selection[token, width - len(chosen) :] = chosen
    return selection


def choose_groups(
    op: Select,
    positions: Array,
    queries: Array,
    keys: Array,
    weights: Array | None = None,
    *,
    favoured: Array | None = None,
    tie: float = 0,
) -> tuple[Array, Array]:
    """Returns each token's groups, and roughly how far its query must move to change that choice.

    A token's `favoured` groups win wherever a move of `tie` would let them.
    """
    if weights is None:
        weights = np.ones((len(queries), queries.shape[1] // keys.shape[1]), queries.dtype)
    chosen, margins = np.full((len(queries), op.count), -1, queries.dtype), np.full(len(queries), np.inf)
    for token, (position, query) in enumerate(zip(positions, queries, strict=True)):
        products = _ended_groups(keys, op.group_size, position) @ query.reshape(-1, keys.shape[1]).T
        scores = np.maximum(products, 0) @ weights[token]
        best = np.argsort(-scores, kind="stable")
        if len(best) > op.count:
            usual = np.sqrt(np.square(products * weights[token]).sum(axis=1).mean())
            margins[token] = (scores[best[op.count - 1]] - scores[best[op.count]]) / usual * query.std() / 2
            if favoured is not None:
                is_favoured, lead = np.isin(np.arange(len(scores)), favoured[token]), 2 * tie * usual / query.std()
                best = np.lexsort((~is_favoured, -scores - np.where(is_favoured, np.nan_to_num(lead), 0)))
        chosen[token, max(op.count - len(best), 0) :] = np.sort(best[: op.count])
    return chosen, np.nan_to_num(margins, nan=0, posinf=np.inf)


def sparse_attention(op: SparseAttention, call: Call[Weights], queries: Array, keys: Array, *others: Array) -> Array:
    sinks, outputs = call.weights[call.step.tap][:, None] if call.step.tap in call.weights else -np.inf, []
    for token, position in enumerate(call.positions):
        seen = keys[max(position + 1 - op.window, 0) : position + 1]
        if others:
            groups = _ended_groups(others[0], op.group_size, position)
            groups = groups[np.isin(np.arange(len(groups)), others[1][token])] if len(others) > 1 else groups
            seen = np.concatenate([seen, groups])
        scores = queries[token].reshape(-1, op.head_size) @ seen.T * op.scale
        powers = np.exp(scores - (peaks := scores.max(axis=1, keepdims=True)))
        outputs.append((powers / (powers.sum(axis=1, keepdims=True) + np.exp(sinks - peaks)) @ seen).ravel())
    return np.stack(outputs)


def _ended_groups(keys: Array, group_size: int, position: int) -> Array:
    return keys[group_size - 1 : position + 1 : group_size]


TABLE: Table = {Compress: compress, Select: select, SelectTokens: select_tokens, SparseAttention: sparse_attention}
