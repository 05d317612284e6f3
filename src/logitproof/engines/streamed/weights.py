"""Brings a model's weights to the device as they are stored, and unpacks them there a slab of rows at a time."""

from collections.abc import Iterator
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from logitproof.engines.streamed.device import Device
from logitproof.engines.streamed.matrices import Matrix
from logitproof.formats.blocks import unpack
from logitproof.formats.stored import ALL_ROWS, Array, Rows
from logitproof.formats.tensor_types import block_size
from logitproof.graph.taps import expert_of
from logitproof.graph.weight_cache import WeightCache
from logitproof.graph.weights import Weight, Weights


class WeightObserver(Protocol):
    """Sees each use of a weight during the backward pass."""

    def product(self, name: str, x: Tensor, gradient: Tensor, x_gradient: Tensor) -> None:
        """Each tensor has a row for each token. `gradient` is taken at the product's result."""

    def lookup(self, name: str, numbers: Array, gradient: Tensor) -> None: ...


class PackedWeight:
    """Holds some rows of a weight on the device, still in their stored type."""

    def __init__(self, weight: Weight, place: torch.device, rows: Rows = ALL_ROWS) -> None:
        self._type = weight.stored.type
        raw = weight.stored.raw(rows if weight.order is None else weight.order[rows])
        # A checkpoint's tensors may start at any byte.
        self._raw = torch.from_numpy(raw if raw.ctypes.data % 4 == 0 else raw.copy()).to(place)
        self._block = block_size(self._type)
        self._block_bytes = raw.shape[1] * self._block // weight.shape[1]

    def values(self) -> Tensor:
        return unpack(self._raw, self._type)

    def columns(self, part: slice) -> Tensor:
        first, last = part.start // self._block, -(-part.stop // self._block)
        values = unpack(self._raw[:, first * self._block_bytes : last * self._block_bytes], self._type)
        return values[:, part.start - first * self._block : part.stop - first * self._block]


class DeviceWeights:
    """Serves PyTorch's table and the fused sweep. Up to `room` bytes are cached while the executor runs a block."""

    def __init__(self, weights: Weights, device: Device, room: int = 0, *, whole_matrices: bool = False) -> None:
        """With `whole_matrices`, a product unpacks its matrix in one piece, and an expert's is not cached."""
        self._weights, self.device, self._whole_matrices = weights, device, whole_matrices
        self.cache = WeightCache(room)
        self.observer: WeightObserver | None = None

    def tensor(self, values: Array) -> Tensor:
        return torch.from_numpy(values if min(values.strides) >= 0 else values.copy()).to(self.device.place).float()

    def __getitem__(self, name: str) -> Tensor:
        """Returns a small weight whole, such as a norm's gain."""
        weight = self._weights.lazy[name]

        def decode() -> Tensor:
            # The model's own cache would keep a second copy, which is outside this one's budget.
            return self.tensor(weight.values() if self._weights.is_as_stored(name) else np.array(self._weights[name]))

        return self.cache.get(name, weight.decoded_bytes, decode)

    def values(self, name: str) -> Tensor | None:
        return self[name] if name in self._weights else None

    def packed(self, name: str, rows: Rows = ALL_ROWS) -> PackedWeight:
        return PackedWeight(self._weights.lazy[name], self.device.place, rows)

    def unpacked(self, name: str, rows: Rows) -> Tensor:
        if self._weights.is_as_stored(name):
            return self.packed(name, rows).values()
        return self.tensor(self._weights.lazy[name].rows(rows))

    def matrix(self, name: str, rows: Rows) -> Matrix:
        """Returns some rows of a matrix with their bias, and does not cache them."""
        bias = self.values(f"{name}.bias")
        return Matrix(self.unpacked(name, rows), None if bias is None else bias[rows])

    def rows(self, name: str, numbers: Array) -> Tensor:
        rows = self.unpacked(name, flat := np.ravel(numbers))
        if self.observer:
            rows.requires_grad_().register_hook(partial(self.observer.lookup, name, flat))
        return rows.unflatten(0, np.shape(numbers))

    def product(self, name: str, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2).contiguous()
        product = _Differentiable.apply(rows, self, name) if x.requires_grad else self.multiplied(name, rows)
        return product.unflatten(0, x.shape[:-1])

    def multiplied(self, name: str, x: Tensor) -> Tensor:
        parts = [matrix(x) for _, matrix in self.slabs(name, transposed=False)]
        return torch.cat(parts, dim=-1) if len(parts) > 1 else parts[0]

    def slabs(self, name: str, *, transposed: bool) -> Iterator[tuple[slice, Matrix]]:
        def decode(rows: slice) -> Matrix:
            values = self.unpacked(name, rows)
            return Matrix(values.T if transposed else values)

        weight, is_cached = self._weights.lazy[name], not self._whole_matrices or expert_of(name) is None
        for rows in [slice(0, weight.shape[0])] if self._whole_matrices else weight.slabs(self.device.matrix_elements):
            key, nbytes = (name, rows.start, transposed), 4 * (rows.stop - rows.start) * weight.shape[1]
            yield rows, self.cache.get(key, nbytes, partial(decode, rows)) if is_cached else decode(rows)


class _Differentiable(torch.autograd.Function):  # type: ignore[misc]
    """Multiplies with a matrix, and leaves no unpacked copy of it in autograd's graph."""

    @staticmethod
    def forward(context: Any, x: Tensor, weights: DeviceWeights, name: str) -> Tensor:
        context.weights, context.weight_name = weights, name
        context.save_for_backward(x)
        # The product of one row can be a view, which autograd would forbid later steps to change in place.
        return weights.multiplied(name, x).detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        weights, name, total = context.weights, context.weight_name, None
        for rows, matrix in weights.slabs(name, transposed=True):
            total = matrix.added(gradient[:, rows].contiguous(), total)
        if weights.observer:
            weights.observer.product(name, context.saved_tensors[0], gradient, total)
        return total, None, None
