"""Weights through which gradients flow. A matrix is unpacked slab by slab, in either direction."""

from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from logitproof.engines.streamed.device import Device
from logitproof.engines.streamed.matrices import Matrix, SweepWeights
from logitproof.formats.stored import Array
from logitproof.graph.weights import Weights


class WeightObserver(Protocol):
    """Sees each use of a weight during the backward pass."""

    def product(self, name: str, x: Tensor, gradient: Tensor, x_gradient: Tensor) -> None:
        """Each has a row for each token. `gradient` is that at the product."""

    def lookup(self, name: str, numbers: Array, gradient: Tensor) -> None: ...


class StreamedWeights:
    """Keeps the first `room` bytes that it unpacks, so each part of a pass gets a new one."""

    def __init__(self, weights: Weights, device: Device, room: int, observer: WeightObserver | None = None) -> None:
        self._weights, self._device, self._room, self.observer = weights, device, room, observer
        self._on_device = SweepWeights(weights, device.place)
        self._kept: dict[tuple[str, int, bool], Matrix] = {}

    def values(self, name: str) -> Tensor | None:
        return self._on_device.values(name)

    def rows(self, name: str, numbers: Array) -> Tensor:
        flat = np.ravel(numbers)
        rows = self._on_device.rows(name, flat)
        if (observer := self.observer) and torch.is_grad_enabled():
            rows.requires_grad_().register_hook(lambda gradient: observer.lookup(name, flat, gradient))
        return rows.unflatten(0, np.shape(numbers))

    def product(self, name: str, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2).contiguous()
        return _Differentiable.apply(rows, self, name).unflatten(0, x.shape[:-1])

    def slabs(self, name: str, transposed: bool) -> Iterator[tuple[slice, Matrix]]:
        height, width = self._weights.lazy[name].shape
        step = max(1, self._device.matrix_elements // width)
        for first in range(0, height, step):
            rows, key = slice(first, first + step), (name, first, transposed)
            if (matrix := self._kept.get(key)) is None:
                values = self._on_device.rows(name, rows)
                matrix = Matrix(values.T if transposed else values)
                if values.nbytes <= self._room:
                    self._room -= values.nbytes
                    self._kept[key] = matrix
            yield rows, matrix


class _Differentiable(torch.autograd.Function):  # type: ignore[misc]
    """A product that leaves no unpacked matrix in autograd's graph."""

    @staticmethod
    def forward(context: Any, x: Tensor, weights: StreamedWeights, name: str) -> Tensor:
        context.weights, context.weight_name = weights, name
        context.save_for_backward(x)
        parts = [matrix(x) for _, matrix in weights.slabs(name, transposed=False)]
        return torch.cat(parts, dim=-1)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        weights, name, total = context.weights, context.weight_name, None
        for rows, matrix in weights.slabs(name, transposed=True):
            total = matrix.added(gradient[:, rows].contiguous(), total)
        if weights.observer:
            weights.observer.product(name, context.saved_tensors[0], gradient, total)
        return total, None, None
