"""An experiment: each float32 product of a sweep as three float16 ones, which a GPU's tensor cores can take."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import torch
from torch import Tensor

from logitproof.engines.streamed.matrices import Matrix
from logitproof.graph.torch_ops import ACTIVATIONS


def _halves(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Two float16 parts of each row, and the power of two that brought the row into float16's range."""
    scale = x.abs().amax(dim=1, keepdim=True).clamp(min=1e-30).log2().ceil().sub(14).exp2()
    high = (scaled := x / scale).half()
    return high, (scaled - high).half(), scale


def _product(matrix: Matrix, x: Tensor, activation: str | None = None, by_column: bool = False) -> Tensor:
    if not hasattr(matrix, "split"):
        high, low, scale = _halves(matrix._values)
        matrix.split = torch.cat([high, low, high], dim=1).T, scale.T
    (weights, weight_scale), (high, low, scale) = matrix.split, _halves(x)
    # The product of the two low parts is below float32's own rounding.
    rows = torch.cat([high, high, low], dim=1)
    sums = torch.mm(rows, weights, out_dtype=torch.float32) if x.is_cuda else rows.float() @ weights.float()
    product = sums.mul_(scale).mul_(weight_scale).add_(0 if matrix._bias is None else matrix._bias)
    return ACTIVATIONS[activation](product) if activation else product


@contextmanager
def split_products() -> Iterator[None]:
    def added(matrix: Matrix, x: Tensor, total: Tensor | None) -> Tensor:
        return matrix(x) if total is None else total.add_(matrix(x))

    with mock.patch.multiple(Matrix, __call__=_product, added=added):
        yield
