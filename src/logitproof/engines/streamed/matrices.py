"""Brings weights to the device as they are stored, and multiplies with pieces of them in float32."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from logitproof.formats.blocks import unpack
from logitproof.formats.stored import ALL_ROWS, Rows
from logitproof.formats.tensor_types import block_size
from logitproof.graph.taps import expert_of
from logitproof.graph.torch_ops import ACTIVATIONS
from logitproof.graph.weights import Weights

# On AMD processors oneDNN is twice as fast as PyTorch's default product with AVX-512, and slower without it.
USES_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
_FUSED = {None: ("none", ""), "silu": ("swish", ""), "gelu_tanh": ("gelu", "tanh"), "gelu_erf": ("gelu", "none")}
# oneDNN compiles and keeps a kernel for each shape, so an expert's varying rows are padded to few shapes.
_ROW_STEP = 16
USES_THAT_PAY_FOR_PACKING = 3


def uses_onednn(x: Tensor) -> bool:
    return bool(USES_ONEDNN and x.is_cpu)


class Matrix:
    def __init__(self, values: Tensor, bias: Tensor | None = None) -> None:
        # Every product takes a transposed matrix as it lies.
        self._values, self._bias, self._uses = values if values.T.is_contiguous() else values.contiguous(), bias, 0

    def __call__(self, x: Tensor, activation: str | None = None, by_column: bool = False) -> Tensor:
        """For few rows the default product is faster by column. `by_column` lets the result stay so in memory."""
        if uses_onednn(x):
            self._uses += 1
            if self._uses == USES_THAT_PAY_FOR_PACKING:
                self._values = torch.ops.mkldnn._reorder_linear_weight(self._values.contiguous(), 256)
            kind, variant = _FUSED.get(activation, _FUSED[None])
            product = torch.ops.mkldnn._linear_pointwise(x, self._values, self._bias, kind, [], variant)
            return product if activation is None or activation in _FUSED else ACTIVATIONS[activation](product)
        if self._bias is None and (by_column or 8 * len(x) < x.shape[1]):
            product = (self._values @ x.T).T
            product = product if by_column else product.contiguous()
        else:
            product = functional.linear(x, self._values, self._bias)
        return ACTIVATIONS[activation](product) if activation else product

    def added(self, x: Tensor, total: Tensor | None) -> Tensor:
        """The product, summed into `total` if there is one."""
        if total is None:
            return self(x)
        if uses_onednn(x) or self._bias is not None:
            return total.add_(self(x))
        return total.addmm_(x, self._values.T)


def padded(rows: Tensor) -> Tensor:
    """The row numbers, with the last repeated up to one of a few lengths."""
    step = max(_ROW_STEP, 2 ** (len(rows).bit_length() - 4))
    return torch.cat([rows, rows[-1:].expand(-len(rows) % step)])


class PackedWeight:
    """Some rows of a weight on the device, still in their stored type."""

    def __init__(self, weights: Weights, name: str, place: torch.device, rows: Rows = ALL_ROWS) -> None:
        weight = weights.lazy[name]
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


class SweepWeights:
    """A model's weights on the device. It keeps the small ones and whole matrices, so each sublayer gets a new one."""

    def __init__(self, weights: Weights, place: torch.device) -> None:
        self._weights, self.place = weights, place
        self._small: dict[str, Tensor] = {}
        self._whole: dict[str, Matrix] = {}

    def packed(self, name: str, rows: Rows = ALL_ROWS) -> PackedWeight:
        return PackedWeight(self._weights, name, self.place, rows)

    def matrix(self, name: str, rows: Rows) -> Matrix:
        """With its bias."""
        bias = self.values(f"{name}.bias")
        return Matrix(self.rows(name, rows), None if bias is None else bias[rows])

    def rows(self, name: str, numbers: Rows) -> Tensor:
        return self.packed(name, numbers).values()

    def needed(self, name: str) -> Tensor:
        if name not in self._small:
            self._small[name] = torch.from_numpy(np.array(self._weights.lazy[name].values())).to(self.place)
        return self._small[name]

    def values(self, name: str) -> Tensor | None:
        return self.needed(name) if name in self._weights else None

    def product(self, name: str, x: Tensor) -> Tensor:
        matrix = self._whole.get(name) or Matrix(self.rows(name, ALL_ROWS))
        # All of a block's experts together might not fit.
        if expert_of(name) is None:
            self._whole[name] = matrix
        return matrix(x.flatten(0, -2).contiguous()).unflatten(0, x.shape[:-1])


def normalized(x: Tensor, gain: Tensor, epsilon: float, out: Tensor | None = None) -> Tensor:
    """RMSNorm, in fewer passes over the rows than PyTorch's own."""
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    # The last term turns a square that overflowed into NaN, where it would give a quiet zero.
    scale = length.square().div_(x.shape[-1]).add_(epsilon).rsqrt_().add_(length * 0)
    return torch.mul(x, scale, out=out).mul_(gain)
