"""The second reference: the same steps, run with PyTorch's table."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from logitproof.engines.reference import Reference
from logitproof.formats.stored import Array
from logitproof.graph import torch_ops
from logitproof.graph.runner import Call
from logitproof.graph.step import Op
from logitproof.graph.weights import Weights


def _tensor(values: Array) -> Tensor:
    return torch.from_numpy(values if min(values.strides) >= 0 else values.copy()).float()


class _AsTensors:
    def __init__(self, weights: Weights) -> None:
        self._weights = weights

    def product(self, name: str, x: Tensor) -> Tensor:
        return torch.cat([functional.linear(x, _tensor(slab)) for slab in self._weights.slabs(name)], dim=-1)

    def values(self, name: str) -> Tensor | None:
        return _tensor(self._weights[name]) if name in self._weights else None

    def rows(self, name: str, numbers: Array) -> Tensor:
        return _tensor(self._weights.lazy[name].rows(numbers))


def _on_arrays(function: Callable[..., Any], op: Op, call: Call[Any], *inputs: Array) -> Any:
    """Taps are NumPy arrays to everyone who reads or edits them. Token ids stay one, and a state stays PyTorch's."""
    with torch.inference_mode():
        tensors = (_tensor(each) if each.dtype.kind == "f" else each for each in inputs)
        result = function(op, replace(call, weights=_AsTensors(call.weights)), *tensors)
    return (result[0].numpy(), result[1]) if op.stateful else result.numpy()


class TorchBackend(Reference):
    name = "torch"
    table = {kind: partial(_on_arrays, function) for kind, function in torch_ops.TABLE.items()}  # noqa: RUF012
