"""Measures the gain of logits through the final norm, for a trace that shows little else.

The blocks' rounding can move logits by far more than a small gain does. But the final norm gives its output one length
whatever the blocks did, and that output can be solved for from the logits.
"""

import numpy as np

from logitproof.formats.stored import Array
from logitproof.formats.thresholds import threshold
from logitproof.graph.operators import Norm, Unembed
from logitproof.model.model import NativeModel


def has_final_norm(model: NativeModel) -> bool:
    step = model.graph[model.graph["logits"].inputs[0]]
    # With too few tokens, the logits do not determine what they were made from.
    has_enough_rows = model.graph.vocab_size >= threshold("head_input.least_rows_by_width") * model.graph.width
    return isinstance(step.op, Norm) and bool(step.weights) and has_enough_rows


class HeadInput:
    def __init__(self, model: NativeModel) -> None:
        graph, weights = model.graph, model.weights
        self._head, norm = graph.ops(Unembed)["logits"], graph["logits"].inputs[0]
        count = min(graph.vocab_size, int(threshold("head_input.most_rows_by_width")) * graph.width)
        self._tokens = np.linspace(0, graph.vocab_size - 1, count).astype(int)
        rows = weights.lazy["logits"].rows(self._tokens).astype(np.float64)
        biases = np.broadcast_to(weights.bias_of("logits"), graph.vocab_size)[self._tokens]
        self._offsets = rows @ np.broadcast_to(weights.bias_of(norm), graph.width) + biases
        # Taking the mean off makes a constant in a row of logits count for nothing.
        matrix = (rows - rows.mean(axis=0)) * weights[norm]
        square = matrix.T @ matrix
        square[np.diag_indices_from(square)] += threshold("head_input.damping") * (np.trace(square) / len(square) or 1)
        self._inverse = np.linalg.solve(square, matrix.T).T

    @np.errstate(all="ignore")
    def gain(self, expected: Array, actual: Array) -> float:
        """Returns the share by which the usual token's normalized stream is longer in `actual`."""
        ratios = self._lengths(actual) / self._lengths(expected)
        usable = ratios[np.isfinite(ratios)]
        return float(np.median(usable)) - 1 if usable.size else 0.0

    def _lengths(self, logits: Array) -> Array:
        values, cap = logits[:, self._tokens].astype(np.float64), self._head.cap
        if cap:
            values = cap * np.arctanh((values / cap).clip(-1 + 1e-4, 1 - 1e-4))
        return np.asarray(np.linalg.norm((values / self._head.scale - self._offsets) @ self._inverse, axis=1))
