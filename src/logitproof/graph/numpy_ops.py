"""The arithmetic of the NumPy reference, written to be read beside the equations.

Each function keeps the float type of its input.
"""

import math
from collections.abc import Callable

import numpy as np

from logitproof.formats.stored import Array
from logitproof.graph import numpy_compression, numpy_ngrams, numpy_scans, numpy_streams
from logitproof.graph import operators as ops
from logitproof.graph.rope import Rope
from logitproof.graph.runner import Call, Table
from logitproof.graph.weights import Weights

NumpyCall = Call[Weights]
Normalize = Callable[[Array, Array, float], Array]
"""Takes the rows, the gain and the epsilon."""


def embed(op: ops.Embed, call: NumpyCall, token_ids: Array) -> Array:
    tap, tables = call.step.tap, call.weights.lazy
    rows = tables[tap].rows(token_ids) * op.scale
    for name, numbers in ((f"{tap}.types", slice(0, 1)), (f"{tap}.positions", call.positions)):
        if name in call.step.weights:
            rows = rows + tables[name].rows(numbers)
    return rows


def norm(op: ops.Norm, call: NumpyCall, x: Array, normalize: Normalize | None = None) -> Array:
    """Applies the norm. A planted fault passes `normalize` to replace the usual arithmetic."""
    gain = call.weights[call.step.tap] if call.step.weights else np.ones(op.size or x.shape[1], x.dtype)
    gain = gain.reshape(-1, op.size or len(gain))
    rows = x.reshape(-1, *gain.shape)
    rows = rows - rows.mean(axis=-1, keepdims=True) if isinstance(op, ops.LayerNorm) else rows
    normalized = (normalize or rms_norm)(rows, gain * op.scale, op.epsilon)
    return _biased(normalized.reshape(-1, gain.size), call).reshape(x.shape)


def rms_norm(x: Array, weight: Array, epsilon: float) -> Array:
    result: Array = x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + epsilon) * weight
    return result


def product(x: Array, weight: Array) -> Array:
    """Multiplies by a matrix of shape `[outputs, inputs]`."""
    weight = weight.astype(x.dtype, copy=False)
    # With a large matrix and few rows, OpenBLAS is a quarter faster this way round.
    if weight.size >= 2**21 and x.ndim == 2 and len(x) <= 256:
        return np.ascontiguousarray((weight @ x.T).T)
    result: Array = x @ weight.T
    return result


def multiplied(x: Array, weights: Weights, name: str) -> Array:
    if name in weights.products:
        return weights.products[name]
    parts = [product(x, slab) for slab in weights.slabs(name)]
    return parts[0] if len(parts) == 1 else np.hstack(parts)


def linear(op: ops.Linear, call: NumpyCall, x: Array) -> Array:
    return _biased(multiplied(x, call.weights, call.step.tap), call)


def _biased(x: Array, call: NumpyCall) -> Array:
    name = f"{call.step.tap}.bias"
    return x + call.weights[name] if name in call.weights else x


def _times(x: Array, factor: float) -> Array:
    return x if factor == 1 else x * factor


def head_product(op: ops.HeadProduct, call: NumpyCall, x: Array) -> Array:
    heads = zip(np.hsplit(x, len(call.step.weights)), call.step.weights, strict=True)
    return np.hstack([multiplied(head, call.weights, name) for head, name in heads])


def activate(op: ops.Activate, call: NumpyCall, x: Array, up: Array | float = 1.0) -> Array:
    result: Array = _FUNCTIONS[op.function](x) * up
    return result


def clamped_glu(op: ops.ClampedGlu, call: NumpyCall, x: Array, up: Array) -> Array:
    if op.limit:
        x, up = np.minimum(x, op.limit), up.clip(-op.limit, op.limit)
    return activate(op, call, x * op.sharpness, (up + op.offset) / op.sharpness)


def scale(op: ops.Scale, call: NumpyCall, x: Array) -> Array:
    return x * op.factor * (call.weights[call.step.tap] if call.step.weights else 1)


def pool(op: ops.Pool, call: NumpyCall, x: Array) -> Array:
    rows = {"mean": x, "cls": x[:1], "last": x[-1:]}[op.kind]
    return np.asarray(rows.mean(axis=0, keepdims=True, dtype=np.float64), x.dtype)


def rope_angles(positions: Array, base: float, factors: tuple[float, ...]) -> Array:
    """Returns `[tokens, pairs]` angles in float64, so that the reference stays accurate at late positions."""
    pairs = len(factors)
    return np.outer(positions, base ** (-np.arange(pairs) / pairs) / np.array(factors))


def rope(op: Rope, x: Array, positions: Array, length: int) -> Array:
    """Applies RoPE. `length` counts the sequence's tokens so far, by which LongRoPE chooses its table."""
    return turned(op, x, rope_angles(positions - op.lag, op.base, op.factors_for(length))) if op.applied else x


def turned(op: Rope, x: Array, angles: Array) -> Array:
    angles = -angles if op.backward else angles
    cos, sin = ((op.magnitude * wave(angles)).astype(x.dtype)[:, None] for wave in (np.cos, np.sin))
    heads, (first, second) = x.reshape(len(x), -1, op.head_size), op.partners
    result = heads.copy()
    result[..., first] = heads[..., first] * cos - heads[..., second] * sin
    result[..., second] = heads[..., second] * cos + heads[..., first] * sin
    return result.reshape(x.shape)


def join_heads(op: ops.JoinHeads, call: NumpyCall, *inputs: Array) -> Array:
    return np.concatenate([x.reshape(len(x), op.heads, -1) for x in inputs], axis=2).reshape(len(inputs[0]), -1)


def cache(op: ops.Cache, call: NumpyCall, rows: Array) -> tuple[Array, Array]:
    held = rows if call.state is None else np.concatenate([call.state, rows])
    return held, held


def scores(op: ops.Scores, call: NumpyCall, queries: Array, keys: Array, selection: Array | None = None) -> Array:
    keys = split_heads(keys, op.head_size)[list(op.head_map)]
    if op.growth:
        queries = queries * (1 + op.growth * np.log(1 + call.positions // op.growth_period))[:, None].astype(keys.dtype)
    values = soft_cap(split_heads(queries, op.head_size) @ keys.transpose(0, 2, 1) * op.scale, op.cap)
    values = mask_distant(values, op.window) if op.window else values
    if op.selected and selection is not None:
        values = mask_unselected(values, selection)
    return mask_future(values) if op.causal else values


def probabilities(op: ops.Softmax, call: NumpyCall, scores: Array) -> Array:
    if call.step.tap not in call.weights:
        return softmax(scores)
    sinks = np.broadcast_to(call.weights[call.step.tap][:, None, None], (*scores.shape[:2], 1))
    return softmax(np.concatenate([scores, sinks], axis=2))[..., :-1]


def context(op: ops.WeightedSum, call: NumpyCall, probs: Array, values: Array) -> Array:
    sums: Array = probs @ split_heads(values, op.head_size)[list(op.head_map)]
    return sums.transpose(1, 0, 2).reshape(sums.shape[1], -1)


def split_heads(x: Array, head_size: int) -> Array:
    """Reshapes `[tokens, heads * size]` to `[heads, tokens, size]`."""
    return x.reshape(len(x), -1, head_size).transpose(1, 0, 2)


def causal_convolution(op: ops.CausalConvolution, call: NumpyCall, x: Array) -> tuple[Array, Array]:
    kernel = call.weights[call.step.tap].T
    reach = (len(kernel) - 1) * op.dilation
    earlier = np.zeros((reach, x.shape[1]), x.dtype) if call.state is None else call.state
    rows = np.concatenate([earlier, x])
    sums = [(rows[token : token + reach + 1 : op.dilation] * kernel).sum(axis=0) for token in range(len(x))]
    return _biased(np.stack(sums), call), rows[len(x) :]


def route(op: ops.Route, call: NumpyCall, *inputs: Array) -> Array:
    return shares(op, inputs[0], choose_experts(op, call, *inputs)[0])


def choose_experts(op: ops.Route, call: NumpyCall, logits: Array, named: Array | None = None) -> tuple[Array, Array]:
    """Returns each token's experts, and the least change in its logits that would alter that choice."""
    if named is not None:
        return named.astype(int).clip(0, logits.shape[1] - 1), np.full(len(logits), np.inf)
    if op.groups == 1 and f"{call.step.tap}.bias" not in call.weights:
        return largest(logits, op.used), _lead(logits, op.used)
    merits, margin = _biased(gates(op, logits), call), np.full(len(logits), np.inf)
    if op.groups > 1:
        grouped = merits.reshape(len(merits), op.groups, -1)
        by_group = np.sort(grouped, axis=2)[..., -op.group_leaders :].sum(axis=2)
        allowed = np.zeros(by_group.shape, bool)
        np.put_along_axis(allowed, largest(by_group, op.groups_used), True, axis=1)
        merits = np.where(allowed[..., None], grouped, -np.inf).reshape(merits.shape)
        margin = _lead(by_group, op.groups_used) / op.group_leaders
    # These are the largest slopes of each gating function.
    slope = {"sigmoid": 1 / 4, "sqrt_softplus": 1 / 3}.get(op.gating) or gates(op, logits).max(axis=1)
    return largest(merits, op.used), np.minimum(_lead(merits, op.used), margin) / slope


def shares(op: ops.Route, logits: Array, chosen: Array) -> Array:
    routing = np.zeros_like(logits)
    # A table may name an expert twice.
    np.add.at(routing, (np.arange(len(logits))[:, None], chosen), np.take_along_axis(gates(op, logits), chosen, axis=1))
    return routing / (routing.sum(axis=1, keepdims=True) if op.normalized else 1) * op.scale


def gates(op: ops.Route, logits: Array) -> Array:
    if op.gating == "sqrt_softplus":
        return np.asarray(np.sqrt(np.logaddexp(logits, 0)))
    return softmax(logits) if op.gating == "softmax" else sigmoid(logits)


def _lead(x: Array, count: int) -> Array:
    """Returns each row's gap between its `count`th largest value and the next."""
    ranked = np.sort(x, axis=1)
    return ranked[:, -count] - ranked[:, -count - 1] if count < x.shape[1] else np.full(len(x), np.inf)


def expert_product(op: ops.ExpertProduct, call: NumpyCall, x: Array, routing: Array) -> Array:
    chosen = largest(routing, op.used)
    return _through_experts(call, np.broadcast_to(x[:, None], (*chosen.shape, x.shape[1])), chosen).reshape(len(x), -1)


def expert_sum(op: ops.ExpertSum, call: NumpyCall, x: Array, *routings: Array) -> Array:
    chosen = largest(routings[0], op.used)
    outputs = _through_experts(call, x.reshape(*chosen.shape, -1), chosen)
    return np.asarray((outputs * np.take_along_axis(routings[-1], chosen, axis=1)[..., None]).sum(axis=1))


def _through_experts(call: NumpyCall, rows: Array, chosen: Array) -> Array:
    """Multiplies each row by its expert's matrix. `rows` and the result are `[tokens, chosen experts, width]`."""
    names = call.step.weights
    result = np.empty((*chosen.shape, call.weights.lazy[names[0]].shape[0]), rows.dtype)
    for expert in np.unique(chosen):
        name, uses = names[expert], chosen == expert
        result[uses] = multiplied(rows[uses], call.weights, name) + call.weights.bias_of(name)
    return result


def mask_future(scores: Array) -> Array:
    """Applies the causal mask. The queries belong to the last keys, since a cache may hold earlier ones."""
    queries, keys = scores.shape[-2:]
    return np.where(np.arange(keys) > np.arange(keys - queries, keys)[:, None], -np.inf, scores)


def mask_distant(scores: Array, window: int) -> Array:
    queries, keys = scores.shape[-2:]
    return np.where(np.arange(keys) <= np.arange(keys - queries, keys)[:, None] - window, -np.inf, scores)


def mask_unselected(scores: Array, selection: Array) -> Array:
    """Masks the earlier keys that a query's selection does not name. Later keys are left to the causal mask."""
    queries, keys = scores.shape[-2:]
    seen = np.arange(keys) > np.arange(keys - queries, keys)[:, None]
    rows, slots = np.nonzero((selection >= 0) & (selection < keys))
    seen[rows, selection[rows, slots].astype(int)] = True
    return np.where(seen, scores, -np.inf)


def soft_cap(x: Array, cap: float | None) -> Array:
    return x if cap is None else cap * np.tanh(x / cap)


def softmax(x: Array) -> Array:
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    result: Array = powers / powers.sum(axis=-1, keepdims=True)
    return result


def silu(x: Array) -> Array:
    # exp overflows to infinity for a very negative x, which rightly gives zero.
    result: Array = x / (1 + np.exp(-x))
    return result


def sigmoid(x: Array) -> Array:
    result: Array = 1 / (1 + np.exp(-x))
    return result


def gelu_tanh(x: Array) -> Array:
    result: Array = x * sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))
    return result


def gelu_erf(x: Array) -> Array:
    result: Array = x * np.vectorize(math.erfc, [x.dtype])(-x / math.sqrt(2)) / 2
    return result


def largest(x: Array, count: int) -> Array:
    """Returns the columns of each row's largest values, in ascending order. The lowest column wins a tie."""
    return np.sort(np.argsort(-x, axis=1, kind="stable")[:, :count], axis=1)


_FUNCTIONS: dict[ops.Function, Callable[[Array], Array]] = {
    "silu": silu,
    "gelu_tanh": gelu_tanh,
    "gelu_erf": gelu_erf,
    "relu2": lambda x: np.square(np.maximum(x, 0)),
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": sigmoid,
}
TABLE: Table = {
    **numpy_scans.TABLE,
    **numpy_streams.TABLE,
    **numpy_compression.TABLE,
    **numpy_ngrams.TABLE,
    ops.Lookup: lambda op, call, token_ids: call.weights.lazy[call.step.tap].rows(token_ids),
    ops.Embed: embed,
    ops.RmsNorm: norm,
    ops.LayerNorm: norm,
    ops.Linear: linear,
    ops.Unembed: lambda op, call, x: soft_cap(_times(linear(op, call, x), op.scale), op.cap),
    ops.HeadProduct: head_product,
    ops.Add: lambda op, call, x, y: x + _times(y, op.scale),
    ops.Scale: scale,
    ops.Columns: lambda op, call, x: x[:, list(op.chosen)],
    ops.Multiply: lambda op, call, x, y: x * y,
    ops.Activate: activate,
    ops.Gate: activate,
    ops.ClampedGlu: clamped_glu,
    Rope: lambda op, call, x: rope(op, x, call.positions, call.positions[-1] + 1),
    ops.JoinHeads: join_heads,
    ops.Cache: cache,
    ops.Scores: scores,
    ops.Softmax: probabilities,
    ops.WeightedSum: context,
    ops.CausalConvolution: causal_convolution,
    ops.Route: route,
    ops.ExpertProduct: expert_product,
    ops.ExpertSum: expert_sum,
    ops.Pool: pool,
}
