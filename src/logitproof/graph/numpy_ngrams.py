"""The NumPy reference's arithmetic for the n-gram embedding, one token at a time."""

import numpy as np

from logitproof.formats.stored import Array
from logitproof.graph.ngrams import LEAST_MATCH, MatchGate, NgramEmbed
from logitproof.graph.runner import Call, Table
from logitproof.graph.weights import Weights


def ngram_embed(op: NgramEmbed, call: Call[Weights], token_ids: Array) -> tuple[Array, Array]:
    empty = [op.boundary] * (len(op.multipliers) - 1)
    history, rows = empty if call.state is None else call.state.tolist(), []
    for token in token_ids.tolist():
        ngram, hashes = [token, *history], [0]
        for member, multiplier in zip(ngram, op.multipliers, strict=True):
            hashes.append(hashes[-1] ^ member * multiplier % 2**64)
        for head, (size, offset) in enumerate(zip(op.sizes, op.offsets, strict=True)):
            rows.append(offset + hashes[2 + head // op.heads_per_length] % size)
        history = empty if token == op.boundary else ngram[:-1]
    return call.weights.lazy[call.step.tap].rows(np.array(rows)).reshape(len(token_ids), -1), np.array(history)


def match_gate(op: MatchGate, call: Call[Weights], queries: Array, keys: Array, values: Array) -> Array:
    matches = (queries * keys).reshape(len(values), op.streams, -1).sum(axis=2, keepdims=True) / values.shape[1] ** 0.5
    logits = np.sign(matches) * np.sqrt(np.maximum(np.abs(matches), LEAST_MATCH))
    return np.reshape(values[:, None] / (1 + np.exp(-logits)), queries.shape)


TABLE: Table = {NgramEmbed: ngram_embed, MatchGate: match_gate}
