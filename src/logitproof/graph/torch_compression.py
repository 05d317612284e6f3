"""The PyTorch reference's arithmetic for compressed keys and indexers, all tokens at once under masks."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from logitproof.graph.compression import Compress, Select, SelectTokens, SparseAttention
from logitproof.graph.runner import Call, Table


def compress(op: Compress, call: Call[Any], values: Tensor, logits: Tensor | None = None) -> tuple[Tensor, Tensor]:
    group, tokens, span = op.group_size, values.shape[-2], op.group_size * (2 if op.overlaps else 1)
    biased = 0 * values if logits is None else logits + call.weights.rows(call.step.tap, call.positions % group)
    rows, earlier = torch.cat([values, biased], dim=-1), call.state
    if earlier is None:
        earlier = rows.new_zeros((*rows.shape[:-2], span - 1, rows.shape[-1]))
        earlier[..., values.shape[-1] :] = -torch.inf
    rows, ends = torch.cat([earlier, rows], dim=-2), slice(int(~call.positions[0] % group), None, group)
    members, scores = rows.unfold(-2, span, 1)[..., ends, :, :].chunk(2, dim=-2)
    if op.overlaps:
        halves = (each.chunk(2, dim=-2) for each in (members, scores))
        members, scores = (torch.cat([first[..., :group], second[..., group:]], dim=-1) for first, second in halves)
    keys = values.new_zeros((*values.shape[:-1], members.shape[-2]))
    keys[..., ends, :] = torch.linalg.vecdot(members, scores.softmax(dim=-1))
    return keys, rows[..., tokens:, :].clone()


def select(op: Select, call: Call[Any], *inputs: Tensor) -> Tensor:
    return _best(_index_scores(op, call, *inputs), op.count, op.count)


def select_tokens(op: SelectTokens, call: Call[Any], *inputs: Tensor) -> Tensor:
    """Gives each token its group's score, and the unfinished group's tokens the highest one."""
    scores = _index_scores(op, call, *inputs).repeat_interleave(op.group_size, dim=-1)
    scores = functional.pad(scores, (0, op.group_size - 1), value=-torch.inf)
    seen = torch.from_numpy(call.positions).to(scores.device)[:, None] + 1
    token, unfinished = torch.arange(scores.shape[-1], device=scores.device), seen % op.group_size
    scores = scores.masked_fill((seen - unfinished <= token) & (token < seen), torch.inf)
    return _best(scores, op.count * op.group_size + unfinished, op.width([], []))


def _index_scores(op: Select, call: Call[Any], queries: Tensor, keys: Tensor, weights: Tensor | None = None) -> Tensor:
    """Scores each group for each token. A group that has not ended gets minus infinity."""
    groups, hidden = _groups(keys, op.group_size, call)
    products = torch.einsum("...thd,...gd->...tgh", queries.unflatten(-1, (-1, keys.shape[-1])), groups).relu()
    scores = products.sum(dim=-1) if weights is None else torch.linalg.vecdot(products, weights[..., None, :])
    return scores.masked_fill(hidden, -torch.inf)


def _best(scores: Tensor, count: int | Tensor, width: int) -> Tensor:
    """Returns the indices of each row's best `count` scores in ascending order, padded to `width` with -1."""
    best = scores.sort(dim=-1, descending=True, stable=True)
    left_out = (best.values == -torch.inf) | (torch.arange(scores.shape[-1], device=scores.device) >= count)
    numbers = best.indices.masked_fill(left_out, -1)[..., :width].sort(dim=-1).values
    return functional.pad(numbers, (width - numbers.shape[-1], 0), value=-1).float()


def unselected(selection: Tensor, keys: int) -> Tensor:
    """Marks, among that many keys, those that each token's selection does not name."""
    # The first column absorbs the selection's padding of -1.
    marks = selection.new_ones((*selection.shape[:-1], keys + 1), dtype=torch.bool)
    return marks.scatter(-1, selection.long() + 1, False)[..., 1:]


def sparse_attention(op: SparseAttention, call: Call[Any], queries: Tensor, keys: Tensor, *others: Tensor) -> Tensor:
    positions, first = torch.from_numpy(call.positions).to(keys.device), max(int(call.positions[0]) + 1 - op.window, 0)
    age = positions[:, None] - torch.arange(first, keys.shape[-2], device=keys.device)
    keys, hidden = keys[..., first:, :], ((age < 0) | (age >= op.window)).expand(*queries.shape[:-1], -1)
    if others:
        groups, unseen = _groups(others[0], op.group_size, call)
        unseen = unseen.expand(*queries.shape[:-1], -1)
        if len(others) > 1:
            unseen = unseen | unselected(others[1], unseen.shape[-1])
        keys, hidden = torch.cat([keys, groups], dim=-2), torch.cat([hidden, unseen], dim=-1)
    scores = torch.einsum("...thd,...sd->...ths", queries.unflatten(-1, (-1, op.head_size)), keys) * op.scale
    scores = scores.masked_fill(hidden[..., None, :], -torch.inf)
    context, sinks = (
        torch.einsum("...ths,...sd->...thd", scores.softmax(dim=-1), keys),
        call.weights.values(call.step.tap),
    )
    return (context if sinks is None else context * (scores.logsumexp(dim=-1) - sinks).sigmoid()[..., None]).flatten(-2)


def _groups(keys: Tensor, group_size: int, call: Call[Any]) -> tuple[Tensor, Tensor]:
    """Returns the groups' keys, and a mask of the groups that have not ended at each token."""
    ends = torch.arange(keys.shape[-2] // group_size, device=keys.device) * group_size + group_size - 1
    return keys.index_select(-2, ends), ends > torch.from_numpy(call.positions).to(keys.device)[:, None]


TABLE: Table = {Compress: compress, Select: select, SelectTokens: select_tokens, SparseAttention: sparse_attention}
