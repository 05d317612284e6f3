"""The recurrent operators of the PyTorch reference. They take a chunk of tokens at a time, as products of matrices."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from logitproof.graph.runner import Call, Table
from logitproof.graph.scans import Decay, DeltaRule, Scan, StateSpace

CHUNK = 32


def decay(op: Decay, call: Call[Any], x: Tensor) -> Tensor:
    return _time_steps(call, x) * call.weights.values(call.step.tap)


def _time_steps(call: Call[Any], x: Tensor) -> Tensor:
    bias = call.weights.values(f"{call.step.tap}.bias")
    return functional.softplus(x if bias is None else x + bias)


def delta_rule(op: DeltaRule, call: Call[Any], x: Tensor, log_decay: Tensor, strength: Tensor) -> tuple[Tensor, Tensor]:
    *sides, values = x.split([op.key_width, op.key_width, op.value_width], dim=-1)
    queries, keys = (each * each.square().sum(-1, keepdim=True).add(op.epsilon).rsqrt() for each in _heads(op, *sides))
    values = values.unflatten(-1, (-1, op.value_size))
    return _in_chunks(call.state, queries * op.scale, keys, values, log_decay, strength.sigmoid(), corrects=True)


def state_space(op: StateSpace, call: Call[Any], x: Tensor, step_logit: Tensor) -> tuple[Tensor, Tensor]:
    values, keys, queries = x.split([op.value_width, op.key_width, op.key_width], dim=-1)
    heads, steps, tap = values.unflatten(-1, (-1, op.value_size)), _time_steps(call, step_logit), call.step.tap
    read, state = _in_chunks(call.state, *_heads(op, queries, keys), heads, steps * call.weights.values(tap), steps)
    return read + values * call.weights.values(f"{tap}.skip").repeat_interleave(op.value_size), state


def _heads(op: Scan, queries: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the query and the key that each value head uses."""
    chosen = torch.tensor(op.key_heads, device=keys.device)
    first, second = (each.unflatten(-1, (-1, op.key_size)).index_select(-2, chosen) for each in (queries, keys))
    return first, second


def _in_chunks(
    state: Tensor | None,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    log_decay: Tensor,
    strength: Tensor,
    *,
    corrects: bool = False,
) -> tuple[Tensor, Tensor]:
    """Runs a scan on queries, keys and values of shape `[..., tokens, heads, size]`.

    With `corrects`, it follows the delta rule: a write first subtracts what the state holds for its key.
    """
    if state is None:
        state = keys.new_zeros((*keys.shape[:-3], *keys.shape[-2:], values.shape[-1]))
    outputs, whole = [], (queries, keys, values, log_decay[..., None], strength[..., None])
    for q, k, v, logs, weight in zip(*(each.transpose(-3, -2).split(CHUNK, dim=-2) for each in whole), strict=True):
        # A difference of two long sums would cancel in float32.
        total = logs.double().cumsum(dim=-2)
        from_start, between = total.exp().float(), (total - total.mT).tril().exp().tril().float()
        written = weight * v
        if corrects:
            # Each write depends on the chunk's earlier ones, which makes a triangular system.
            overlap, unknown = weight * between * (k @ k.mT), written - weight * from_start * (k @ state)
            written = torch.linalg.solve_triangular(overlap, unknown, upper=False, unitriangular=True)
        outputs.append(from_start * (q @ state) + (between * (q @ k.mT)) @ written)
        state = from_start[..., -1:, :] * state + (k * between[..., -1, :, None]).mT @ written
    return torch.cat(outputs, dim=-2).transpose(-3, -2).flatten(-2), state


TABLE: Table = {Decay: decay, DeltaRule: delta_rule, StateSpace: state_space}
