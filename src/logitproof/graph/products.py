"""Takes a step that is a product apart into one product for each matrix, so that its rounding needs no other rules."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from logitproof.formats.stored import Array
from logitproof.graph.numpy_ops import NumpyCall, largest
from logitproof.graph.operators import ExpertSum, Routed, Unembed


@dataclass(frozen=True)
class MatrixUse:
    weight: str
    tokens: Array | slice
    x: Array
    share: Array
    """What each token's result is multiplied by."""
    slot: Array | int = 0
    """Which of the tap's equal runs of columns it is added to."""


def matrix_uses(call: NumpyCall) -> Iterator[MatrixUse]:
    op, names, x = call.step.op, call.step.unbiased_weights, call.inputs[0]
    if not isinstance(op, Routed):
        for slot, (name, columns) in enumerate(zip(names, np.hsplit(x, len(names)), strict=True)):
            share = np.full(len(x), op.scale if isinstance(op, Unembed) else 1, np.float32)
            yield MatrixUse(name, slice(None), columns, share, slot)
        return
    chosen = largest(call.inputs[1], op.used)
    for expert in np.unique(chosen):
        tokens, slots = np.nonzero(chosen == expert)
        if isinstance(op, ExpertSum):
            rows = x.reshape(*chosen.shape, -1)[tokens, slots]
            yield MatrixUse(names[expert], tokens, rows, call.inputs[-1][tokens, expert])
        else:
            yield MatrixUse(names[expert], tokens, x[tokens], np.ones(len(tokens), np.float32), slots)
