"""The arithmetic of the PyTorch reference and of the sweep. It shares none with NumPy's, so a slip in either shows.

Every value may have leading axes, over which a sweep runs its branches and prompts.
"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from logitproof.formats.stored import Array
from logitproof.graph import operators as ops
from logitproof.graph import torch_compression, torch_ngrams, torch_scans, torch_streams
from logitproof.graph.rope import Rope
from logitproof.graph.runner import Call, Table

# Cached weights and the mapped bytes of a file are read-only, and nothing here writes to them.
warnings.filterwarnings("ignore", "The given NumPy array is not writable", module="logitproof")

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "gelu_erf": functional.gelu,
    "relu2": lambda x: x.relu().square(),
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
}
_GATINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": partial(torch.softmax, dim=-1),
    "sigmoid": torch.sigmoid,
    "sqrt_softplus": lambda x: functional.softplus(x).sqrt(),
}


class TorchWeights(Protocol):
    def product(self, name: str, x: Tensor) -> Tensor:
        """Multiplies by the named matrix, and adds no bias."""

    def values(self, name: str) -> Tensor | None:
        """Returns a small weight whole, or None if the model does not have it."""

    def rows(self, name: str, numbers: Array) -> Tensor: ...


TorchCall = Call[TorchWeights]


def embed(op: ops.Embed, call: TorchCall, token_ids: Array) -> Tensor:
    tap = call.step.tap
    rows = op.scale * call.weights.rows(tap, token_ids)
    if f"{tap}.types" in call.step.weights:
        rows = rows + call.weights.rows(f"{tap}.types", np.zeros(1, int))
    if f"{tap}.positions" in call.step.weights:
        rows = rows + call.weights.rows(f"{tap}.positions", call.positions)
    return rows


def norm(op: ops.Norm, call: TorchCall, x: Tensor) -> Tensor:
    gain, bias = call.weights.values(call.step.tap), _bias(call)
    size = op.size or (x if gain is None else gain).shape[-1]
    normalize = functional.layer_norm if isinstance(op, ops.LayerNorm) else functional.rms_norm
    rows = normalize(x.unflatten(-1, (-1, size)), (size,), eps=op.epsilon).flatten(-2) * op.scale
    rows = rows if gain is None else rows * gain.repeat(x.shape[-1] // len(gain))
    return rows if bias is None else rows + bias


def linear(op: ops.Linear, call: TorchCall, x: Tensor) -> Tensor:
    product, bias = call.weights.product(call.step.tap, x), _bias(call)
    return product if bias is None else product + bias


def _bias(call: TorchCall) -> Tensor | None:
    return call.weights.values(f"{call.step.tap}.bias")


def capped(x: Tensor, cap: float | None) -> Tensor:
    return x.div(cap).tanh_() * cap if cap else x


def head_product(op: ops.HeadProduct, call: TorchCall, x: Tensor) -> Tensor:
    names = call.step.weights
    return torch.cat(list(map(call.weights.product, names, x.chunk(len(names), dim=-1))), dim=-1)


def activate(op: ops.Activate, call: TorchCall, x: Tensor, up: Tensor | float = 1.0) -> Tensor:
    return ACTIVATIONS[op.function](x) * up


def clamped_glu(op: ops.ClampedGlu, _: object, x: Tensor, up: Tensor) -> Tensor:
    limit = op.limit or torch.inf
    gate = ACTIVATIONS[op.function](x.clamp(max=limit) * op.sharpness) / op.sharpness
    return gate * (up.clamp(-limit, limit) + op.offset)


def scale(op: ops.Scale, call: TorchCall, x: Tensor) -> Tensor:
    weight = call.weights.values(call.step.tap)
    return x * (op.factor if weight is None else op.factor * weight)


def pool(op: ops.Pool, _: object, x: Tensor) -> Tensor:
    return x.mean(dim=-2, keepdim=True) if op.kind == "mean" else x.narrow(-2, 0 if op.kind == "cls" else -1, 1)


def phases(op: Rope, positions: Tensor) -> Tensor:
    """Returns the complex numbers by which RoPE multiplies the pairs, as `[tokens, 1, pairs]`."""
    exponent = torch.arange(0, op.size, 2, dtype=torch.float64) / op.size
    period = op.base**exponent * torch.tensor(op.factors_for(int(positions[-1]) + 1), dtype=torch.float64)
    turn = -1j if op.backward else 1j
    return (op.magnitude * torch.exp(turn * (positions.double() - op.lag)[:, None, None] / period)).to(torch.complex64)


def rope(op: Rope, call: TorchCall, x: Tensor) -> Tensor:
    """Treats each pair as a complex number, and multiplies it by its phase."""
    if not op.applied:
        return x
    first = op.unrotated if op.trailing else 0
    before, moving, after = x.unflatten(-1, (-1, op.head_size)).tensor_split([first, first + op.size], dim=-1)
    shape, axis = ((-1, 2), -1) if op.adjacent else ((2, -1), -2)
    turns = phases(op, torch.from_numpy(call.positions)).to(x.device)
    turned = torch.complex(*moving.unflatten(-1, shape).unbind(axis)) * turns
    return torch.cat([before, torch.stack([turned.real, turned.imag], dim=axis).flatten(-2), after], dim=-1).flatten(-2)


def join_heads(op: ops.JoinHeads, call: TorchCall, *inputs: Tensor) -> Tensor:
    return torch.cat([x.unflatten(-1, (op.heads, -1)) for x in inputs], dim=-1).flatten(-2)


def cache(op: ops.Cache, call: TorchCall, rows: Tensor) -> tuple[Tensor, Tensor]:
    held = rows if call.state is None else torch.cat([call.state, rows], dim=-2)
    return held, held


def hidden_keys(op: ops.Scores, queries: Tensor, keys: Tensor) -> Tensor:
    """Takes the positions of the queries and the keys, and marks the keys that each query may not see."""
    age = queries[:, None] - keys
    return (age < 0) & op.causal | (age >= (op.window or 2**62))


def grown(op: ops.Scores, positions: Tensor) -> Tensor:
    """Returns the factor by which each query grows with its position."""
    return positions.div(op.growth_period, rounding_mode="floor").log1p() * op.growth + 1


def scores(op: ops.Scores, call: TorchCall, queries: Tensor, keys: Tensor, selection: Tensor | None = None) -> Tensor:
    if op.growth:
        queries = queries * grown(op, torch.from_numpy(call.positions).to(queries.device))[:, None]
    affinity = torch.einsum("...thd,...shd->...hts", queries.unflatten(-1, (-1, op.head_size)), _by_query(op, keys))
    position = torch.arange(keys.shape[-2], device=keys.device)
    hidden = hidden_keys(op, own := position[-queries.shape[-2] :], position)
    if op.selected and selection is not None:
        dropped = torch_compression.unselected(selection, len(position)) & (position <= own[:, None])
        hidden = hidden | dropped[..., None, :, :]
    return capped(affinity * op.scale, op.cap).masked_fill(hidden, -torch.inf)


def probabilities(op: ops.Softmax, call: TorchCall, scores: Tensor) -> Tensor:
    probs, sinks = scores.softmax(dim=-1), call.weights.values(call.step.tap)
    return probs if sinks is None else probs * (scores.logsumexp(dim=-1, keepdim=True) - sinks[:, None, None]).sigmoid()


def context(op: ops.WeightedSum, call: TorchCall, probs: Tensor, values: Tensor) -> Tensor:
    return torch.einsum("...hts,...shd->...thd", probs, _by_query(op, values)).flatten(-2)


def _by_query(op: ops.Attend, x: Tensor) -> Tensor:
    """Returns the key or value head of each query head."""
    heads = x.unflatten(-1, (-1, op.head_size))
    if heads.shape[-2] == 1:
        return heads
    return heads.index_select(-2, torch.tensor(op.head_map, device=x.device))


def causal_convolution(op: ops.CausalConvolution, call: TorchCall, x: Tensor) -> tuple[Tensor, Tensor]:
    kernel = call.weights.values(call.step.tap)
    assert kernel is not None
    tail = (kernel.shape[1] - 1) * op.dilation
    rows = functional.pad(x, (0, 0, tail, 0)) if call.state is None else torch.cat([call.state, x], dim=-2)
    sums, bias = torch.linalg.vecdot(rows.unfold(-2, tail + 1, 1)[..., :: op.dilation], kernel), _bias(call)
    return sums if bias is None else sums + bias, rows[..., x.shape[-2] :, :].clone()


def is_among_largest(values: Tensor, count: int) -> Tensor:
    return values.argsort(dim=-1, descending=True, stable=True).argsort(dim=-1) < count


def route(op: ops.Route, call: TorchCall, logits: Tensor, named: Tensor | None = None) -> Tensor:
    gates, bias = _GATINGS[op.gating](logits), _bias(call)
    merits = gates + bias if bias is not None else gates if op.groups > 1 else logits
    if op.groups > 1:
        grouped = merits.unflatten(-1, (op.groups, -1))
        allowed = is_among_largest(grouped.topk(op.group_leaders).values.sum(dim=-1), op.groups_used)
        merits = grouped.masked_fill(~allowed[..., None], -torch.inf).flatten(-2)
    if named is None:
        shares = gates * is_among_largest(merits, op.used)
    else:
        shares = gates * functional.one_hot(named.long().clamp(0, gates.shape[-1] - 1), gates.shape[-1]).sum(dim=-2)
    return op.scale * (functional.normalize(shares, p=1, dim=-1, eps=0) if op.normalized else shares)


def expert_uses(op: ops.Routed, routing: Tensor) -> Tensor:
    """Returns the chosen experts as a flat list, ordered by token and then by expert."""
    return is_among_largest(routing, op.used).nonzero()[:, -1]


def expert_product(op: ops.ExpertProduct, call: TorchCall, x: Tensor, routing: Tensor) -> Tensor:
    rows = x.flatten(0, -2).repeat_interleave(op.used, dim=0)
    return _by_expert(call, rows, expert_uses(op, routing)).view(*x.shape[:-1], -1)


def expert_sum(op: ops.ExpertSum, call: TorchCall, x: Tensor, *routings: Tensor) -> Tensor:
    return expert_terms(op, call, x, *routings).sum(dim=-2)


def expert_terms(op: ops.ExpertSum, call: TorchCall, x: Tensor, *routings: Tensor) -> Tensor:
    """Returns what each use of an expert adds to the sum, as `[..., tokens, used, width]`."""
    experts = expert_uses(op, routings[0])
    outputs = _by_expert(call, x.reshape(len(experts), -1), experts).view(*x.shape[:-1], op.used, -1)
    return outputs * routings[-1].gather(-1, experts.view(*x.shape[:-1], -1))[..., None]


def _by_expert(call: TorchCall, rows: Tensor, experts: Tensor) -> Tensor:
    uses = {int(each): (experts == each).nonzero().flatten() for each in experts.unique()}
    products = []
    for name, use in ((call.step.weights[each], use) for each, use in uses.items()):
        product, bias = call.weights.product(name, rows[use]), call.weights.values(f"{name}.bias")
        products.append(product if bias is None else product + bias)
    return torch.cat(products)[torch.cat(list(uses.values())).argsort()]


TABLE: Table = {
    **torch_scans.TABLE,
    **torch_streams.TABLE,
    **torch_compression.TABLE,
    **torch_ngrams.TABLE,
    ops.Lookup: lambda op, call, token_ids: call.weights.rows(call.step.tap, token_ids),
    ops.Embed: embed,
    ops.RmsNorm: norm,
    ops.LayerNorm: norm,
    ops.Linear: linear,
    ops.Unembed: lambda op, call, x: capped(linear(op, call, x).mul_(op.scale), op.cap),
    ops.HeadProduct: head_product,
    ops.Add: lambda op, call, x, y: torch.add(x, y, alpha=op.scale),
    ops.Scale: scale,
    ops.Columns: lambda op, call, x: x.index_select(-1, torch.tensor(op.chosen, device=x.device)),
    ops.Multiply: lambda op, call, x, y: torch.mul(x, y),
    ops.Activate: activate,
    ops.Gate: activate,
    ops.ClampedGlu: clamped_glu,
    Rope: rope,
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
