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
from logitproof.engines.streamed.weights import DeviceWeights
from logitproof.formats.stored import Array
from logitproof.graph import torch_ops
from logitproof.graph.runner import Call
from logitproof.graph.step import Op
from logitproof.graph.weights import Weights
from logitproof.model.model import NativeModel


class _PlainWeights(DeviceWeights):
    """Multiplies with PyTorch's default kernel, whose rounding does not change from one call to the next."""

    def float_slabs(self, name: str) -> Iterator[Tensor]:
        """A card unpacks a matrix itself. A CPU shares the model's own cache with NumPy."""
        if self.device.is_cuda and self._weights.is_as_stored(name):
            return (self.unpacked(name, rows) for rows in self._weights.lazy[name].slabs(self.device.matrix_elements))
        return map(self.tensor, self._weights.slabs(name))

    def product(self, name: str, x: Tensor) -> Tensor:
        return torch.cat([functional.linear(x, slab) for slab in self.float_slabs(name)], dim=-1)


def _on_arrays(device: Device, function: Callable[..., Any], op: Op, call: Call[Any], *inputs: Array) -> Any:
    """Runs one of PyTorch's operators on NumPy arrays, which is what taps are to everyone who reads or edits them."""
    with torch.inference_mode():
        weights = _PlainWeights(call.weights, device)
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
        on_device = _PlainWeights(weights, self._device)
        return np.asarray(on_device.product(name, on_device.tensor(x)).cpu())

    def column_energy(self, weights: Weights, name: str) -> Array:
        parts = [slab.double().square().sum(dim=0) for slab in _PlainWeights(weights, self._device).float_slabs(name)]
        return np.asarray(torch.stack(parts).sum(dim=0).cpu())
