"""A PyTorch tensor that holds no values, and decodes them when a network computes with it."""

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from logitproof.engines.any_family.parameters import Parameter
from logitproof.engines.streamed.matrices import ROW_STEP, Matrix
from logitproof.formats.blocks import on_all_cores
from logitproof.formats.stored import Array, Rows, slices
from logitproof.graph.weight_cache import WeightCache

_SLAB_ELEMENTS, _LEAST_BYTES_FOR_ONEDNN = 2**23, 2**20
_NEED_NO_VALUES = {
    *("shape", "dtype", "device", "ndim", "layout", "requires_grad", "grad", "grad_fn", "is_leaf", "is_meta"),
    *("is_cuda", "is_sparse", "size", "dim", "numel", "is_floating_point", "__len__", "__hash__"),
}
_CASTS = {"float", "to", "type", "type_as"}


@dataclass(frozen=True)
class Content:
    """Says which rows of a parameter a lazy tensor stands for."""

    name: str
    parameter: Parameter
    cache: WeightCache
    on_read: Callable[[str], None]
    shape: tuple[int, ...]
    first_row: int = 0

    @property
    def key(self) -> Hashable:
        """Networks that differ in their settings or in other weights share the cache under this key."""
        return self.name, self.first_row, self.shape, *self.parameter.sources.values()

    @property
    def nbytes(self) -> int:
        return 4 * math.prod(self.shape)

    @property
    def types(self) -> frozenset[str]:
        return frozenset(each.stored.type for each in self.parameter.sources.values())

    def rows(self, rows: Rows) -> Array:
        self.on_read(self.name)
        first = self.first_row
        own = slice(first + rows.start, first + rows.stop) if isinstance(rows, slice) else first + rows
        with on_all_cores():
            return np.require(self.parameter.rows(own), np.float32, ["C", "W"])

    def whole(self) -> Tensor:
        self.on_read(self.name)
        return self.cache.get(self.key, self.nbytes, self._decode)

    def slabs(self) -> Iterator[Tensor]:
        """Yields a matrix whole if it is worth caching, and otherwise some rows at a time."""
        if self.cache.is_worth_keeping(self.key, self.nbytes):
            yield self.whole()
        else:
            parts = slices(self.shape[0], max(1, _SLAB_ELEMENTS // self.shape[1]))
            yield from (torch.from_numpy(self.rows(each)) for each in parts)

    def column_energy(self) -> Tensor:
        """Returns the sum of the squares in each column of a matrix."""
        energies = self.parameter.column_energies
        if self.first_row not in energies:
            energies[self.first_row] = np.sum([np.einsum("ij,ij->j", x.numpy(), x.numpy()) for x in self.slabs()], 0)
        return torch.from_numpy(energies[self.first_row])

    def _decode(self) -> Tensor:
        values = torch.from_numpy(self.rows(slice(0, math.prod(self.shape[:-1]))).reshape(self.shape))
        values.stored_types = self.types
        return values


class LazyTensor(Tensor):  # type: ignore[misc]
    content: Content

    @classmethod
    def of(cls, content: Content) -> "LazyTensor":
        # If anything reads it past `__torch_function__`, the result is NaN and not merely wrong.
        tensor: LazyTensor = torch.tensor(torch.nan).expand(content.shape).as_subclass(cls)
        # transformers' rules for loading ask some parameters for their shape, and PyTorch knows one by this mark.
        tensor.content, tensor._is_param = content, True
        return tensor

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        first, second = args[0] if args else None, args[1] if args[1:] else None
        if name in _NEED_NO_VALUES:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        if name in _CASTS and isinstance(first, cls):
            if function(probe := torch.empty(0), *map(_decoded, args[1:]), **kwargs) is probe:
                return first
        elif name == "embedding" and isinstance(second, cls):
            return torch.from_numpy(second.content.rows(args[0].numpy().ravel()).reshape(*args[0].shape, -1))
        elif name == "linear" and isinstance(second, cls):
            return _product(_decoded(first), second.content, _decoded(args[2] if args[2:] else kwargs.get("bias")))
        elif name == "__getitem__" and isinstance(first, cls) and first.ndim == 3 and _is_one_index(second):
            content = first.content
            return cls.of(replace(content, shape=content.shape[1:], first_row=int(args[1]) * content.shape[1]))
        return function(*tree_map(_decoded, args), **tree_map(_decoded, kwargs))


def stored_types(tensor: Tensor) -> frozenset[str]:
    """Returns the types in which a weight, or the weight that a view shows, is stored. An activation has none."""
    if isinstance(tensor, LazyTensor):
        return tensor.content.types
    return getattr(tensor if tensor._base is None else tensor._base, "stored_types", frozenset())


def _decoded(value: Any) -> Any:
    return value.content.whole() if isinstance(value, LazyTensor) else value


def _is_one_index(index: Any) -> bool:
    return (type(index) is int or (isinstance(index, Tensor) and index.ndim == 0)) and int(index) >= 0


def _product(x: Tensor, matrix: Content, bias: Tensor | None) -> Tensor:
    if len(matrix.shape) != 2 or matrix.nbytes < _LEAST_BYTES_FOR_ONEDNN or x.requires_grad:
        return torch.nn.functional.linear(x, matrix.whole(), bias)
    rows = x.reshape(-1, x.shape[-1])
    # oneDNN compiles and keeps a kernel for each shape, so the rows are padded to few shapes.
    padded = torch.nn.functional.pad(rows, (0, 0, 0, -len(rows) % ROW_STEP))
    parts = [Matrix(slab)(padded)[: len(rows)] for slab in matrix.slabs()]
    result = (torch.cat(parts, dim=1) if parts[1:] else parts[0]).reshape(*x.shape[:-1], -1)
    return result if bias is None else result + bias
