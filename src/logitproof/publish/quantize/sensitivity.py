"""Collects, during the backward pass, what a rounding error costs at each place of each matrix.

With G the gradient at a matrix, errors d cost half the sum of (G d)², because those of different weights are
independent. G is taken for each chunk of text as a whole: an error acts on all of its tokens alike. Only a sample of
G's rows is kept, each drawn in proportion to its likely cost.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from logitproof.formats.stored import Array
from logitproof.graph.weights import Weights

_TOKENS_FOR_A_ROW = 16
_INT8_BLOCKS = (32, 256)


@dataclass
class Sensitivity:
    """Holds what rounding costs in one weight matrix."""

    rows: dict[int, Array] = field(default_factory=dict)
    """For each sampled row, what a squared error costs in each column. A row also stands for those not drawn."""
    squared_inputs: Array | None = None
    tokens: int = 0
    input_rounding: dict[int, float] = field(default_factory=lambda: defaultdict(float))
    """ggml rounds a quantized matrix's inputs to 8 bits. This is what that costs, by the size of the blocks."""


class SensitivityMeter:
    def __init__(self, weights: Weights) -> None:
        self._weights, self._random = weights, np.random.default_rng(0)
        self._seen: dict[str, Sensitivity] = defaultdict(Sensitivity)
        self._row_squares: dict[str, Array] = {}

    def take(self) -> dict[str, Sensitivity]:
        """Hands over, by weight, what was collected since the last call."""
        seen, self._seen, self._row_squares = self._seen, defaultdict(Sensitivity), {}
        return seen

    def product(self, name: str, x: Tensor, gradient: Tensor, x_gradient: Tensor) -> None:
        seen, squares = self._seen[name], x.square()
        sums = squares.sum(dim=0).double().cpu().numpy()
        seen.squared_inputs = sums if seen.squared_inputs is None else seen.squared_inputs + sums
        seen.tokens += len(x)
        for size in (size for size in _INT8_BLOCKS if x.shape[1] % size == 0):
            seen.input_rounding[size] += float(_int8_error(x, size).mul_(x_gradient).square_().sum()) / 2
        likely = (squares.sum(dim=1) @ gradient.square()).double().cpu().numpy()
        self._sample(name, np.arange(len(likely)), likely, len(x), lambda chosen: gradient[:, chosen].T @ x)

    def lookup(self, name: str, numbers: Array, gradient: Tensor) -> None:
        rows, places = np.unique(numbers, return_inverse=True)
        by_row = gradient.new_zeros((len(rows), gradient.shape[1]))
        by_row.index_add_(0, torch.from_numpy(places).to(gradient.device), gradient)
        likely = by_row.square().sum(dim=1).double().cpu().numpy()
        self._sample(name, rows, likely, len(numbers), by_row.__getitem__)

    def _sample(
        self, name: str, rows: Array, likely: Array, tokens: int, gradient_of: Callable[[list[int]], Tensor]
    ) -> None:
        if name not in self._row_squares:
            chunks = self._weights.lazy[name].chunks()
            self._row_squares[name] = np.concatenate([np.einsum("ij,ij->i", each, each) for each in chunks])
        # A row's rounding errors grow with its weights.
        shares = likely * self._row_squares[name][rows]
        if not 0 < (total := shares.sum()) < np.inf:
            return
        count, kept = -(-tokens // _TOKENS_FOR_A_ROW), self._seen[name].rows
        # Evenly spaced points draw each row as often as its share says, to within one.
        points = (np.arange(count) + self._random.random()) * total / count
        chosen, times = np.unique(np.searchsorted(shares.cumsum(), points, "right"), return_counts=True)
        costs = gradient_of(chosen.tolist()).square().cpu().numpy()
        costs *= (times * total / (2 * count * shares[chosen]))[:, None]
        for row, cost in zip(rows[chosen].tolist(), costs, strict=True):
            kept[row] = kept.get(row, 0) + cost


def _int8_error(x: Tensor, size: int) -> Tensor:
    blocks = x.unflatten(-1, (-1, size))
    steps = blocks.abs().amax(dim=-1, keepdim=True).div_(127).clamp_(min=torch.finfo(x.dtype).tiny)
    return blocks.div(steps).round_().mul_(steps).sub_(blocks).flatten(-2)
