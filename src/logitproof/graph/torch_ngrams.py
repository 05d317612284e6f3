"""The PyTorch reference's arithmetic for the n-gram embedding, all tokens at once."""

from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from logitproof.formats.stored import Array
from logitproof.graph.ngrams import LEAST_MATCH, MatchGate, NgramEmbed
from logitproof.graph.runner import Call, Table


def ngram_embed(op: NgramEmbed, call: Call[Any], token_ids: Array) -> tuple[Tensor, Array]:
    """Hashes with NumPy, because the token ids stay on the host and PyTorch has little unsigned arithmetic."""
    length = len(op.multipliers)
    earlier = np.full((*token_ids.shape[:-1], length - 1), op.boundary) if call.state is None else call.state
    sequence = np.concatenate([earlier, token_ids], axis=-1)
    ngrams = sliding_window_view(sequence, length, axis=-1)[..., ::-1].astype(np.uint64)
    ngrams[..., 1:][np.logical_or.accumulate(ngrams[..., 1:] == op.boundary, axis=-1)] = op.boundary
    hashes = np.bitwise_xor.accumulate(ngrams * np.array(op.multipliers, np.uint64), axis=-1)[..., 1:]
    rows = (hashes.repeat(op.heads_per_length, axis=-1) % np.array(op.sizes, np.uint64)).astype(int) + op.offsets
    return call.weights.rows(call.step.tap, rows.ravel()).view(*token_ids.shape, -1), sequence[..., 1 - length :]


def match_gate(op: MatchGate, call: Call[Any], queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    matches = torch.linalg.vecdot(*(each.unflatten(-1, (op.streams, -1)) for each in (queries, keys)))
    roots = (matches.abs() * values.shape[-1] ** -0.5).clamp(min=LEAST_MATCH).sqrt()
    return torch.einsum("...s,...d->...sd", (matches.sign() * roots).sigmoid(), values).flatten(-2)


TABLE: Table = {NgramEmbed: ngram_embed, MatchGate: match_gate}
