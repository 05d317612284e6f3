"""The second reference: the same steps, run with PyTorch's table."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from logitproof.engines.reference import Reference
from logitproof.engines.streamed.device import Device
from logitproof.engines.streamed.matrices import PackedWeight
from logitproof.formats.stored import Array
from logitproof.graph import torch_ops
from logitproof.graph.runner import Call
from logitproof.graph.step import Op
from logitproof.graph.weights import Weights
from logitproof.model.model import NativeModel


class _AsTensors:
    def __init__(self, weights: Weights, device: Device) -> None:
        self._weights, self._device = weights, device

    def tensor(self, values: Array) -> Tensor:
        return torch.from_numpy(values if min(values.strides) >= 0 else values.copy()).to(self._device.place).float()

    def slabs(self, name: str) -> Iterator[Tensor]:
        """A card gets a matrix as it is stored, and unpacks it itself."""
        if not (self._device.is_cuda and self._weights.is_as_stored(name)):
            yield from map(self.tensor, self._weights.slabs(name))
            return
        height, width = self._weights.lazy[name].shape
        step = max(1, self._device.matrix_elements // width)
        for first in range(0, height, step):
            yield PackedWeight(self._weights, name, self._device.place, slice(first, first + step)).values()

    def product(self, name: str, x: Tensor) -> Tensor:
        return torch.cat([functional.linear(x, slab) for slab in self.slabs(name)], dim=-1)

    def values(self, name: str) -> Tensor | None:
        return self.tensor(self._weights[name]) if name in self._weights else None

    def rows(self, name: str, numbers: Array) -> Tensor:
        return self.tensor(self._weights.lazy[name].rows(numbers))


def _on_arrays(device: Device, function: Callable[..., Any], op: Op, call: Call[Any], *inputs: Array) -> Any:
    """Taps are NumPy arrays to everyone who reads or edits them. Token ids stay one, and a state stays PyTorch's."""
    with torch.inference_mode():
        weights = _AsTensors(call.weights, device)
        tensors = (weights.tensor(each) if each.dtype.kind == "f" else each for each in inputs)
        result = function(op, replace(call, weights=weights), *tensors)
    return (result[0].cpu().numpy(), result[1]) if op.stateful else result.cpu().numpy()


class TorchBackend(Reference):
    name = "torch"

    def __init__(self, model: NativeModel, device: Device | None = None) -> None:
        super().__init__(model)
        self._device = device or Device("cpu")
        self.table = {kind: partial(_on_arrays, self._device, function) for kind, function in torch_ops.TABLE.items()}

    def product(self, weights: Weights, name: str, x: Array) -> Array:
        on_device = _AsTensors(weights, self._device)
        return np.asarray(on_device.product(name, on_device.tensor(x)).cpu())

    def column_energy(self, weights: Weights, name: str) -> Array:
        parts = [slab.double().square().sum(dim=0) for slab in _AsTensors(weights, self._device).slabs(name)]
        return np.asarray(torch.stack(parts).sum(dim=0).cpu())
