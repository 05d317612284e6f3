"""Multiplies with an unpacked matrix in float32, by whichever kernel is fastest here."""

from contextvars import ContextVar
from threading import Lock

import torch
from torch import Tensor
from torch.nn import functional

from logitproof.graph.torch_ops import ACTIVATIONS

# On AMD processors oneDNN is twice as fast as PyTorch's default product with AVX-512, and slower without it.
USES_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
_FUSED = {None: ("none", ""), "silu": ("swish", ""), "gelu_tanh": ("gelu", "tanh"), "gelu_erf": ("gelu", "none")}
# oneDNN compiles and keeps a kernel for each shape, so an expert's varying rows are padded to few shapes.
ROW_STEP = 16
uses_before_packing = ContextVar("uses_before_packing", default=2)
"""Laying a matrix out for oneDNN's kernel pays only if it is used several times."""


def uses_onednn(x: Tensor) -> bool:
    return bool(USES_ONEDNN and x.is_cpu)


class Matrix:
    def __init__(self, values: Tensor, bias: Tensor | None = None) -> None:
        # Every kernel takes a transposed matrix without a copy.
        self._values, self._bias, self._uses = values if values.T.is_contiguous() else values.contiguous(), bias, 0
        self._packing = Lock()

    def __call__(self, x: Tensor, activation: str | None = None, by_column: bool = False) -> Tensor:
        """With few rows, a column-major result is faster to compute. `by_column` lets it stay so in memory."""
        if uses_onednn(x):
            with self._packing:
                self._uses += 1
                if self._uses > uses_before_packing.get() and not self._values.is_mkldnn:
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
        """Returns the product, added to `total` in place if there is one."""
        if total is None:
            return self(x)
        if uses_onednn(x) or self._bias is not None:
            return total.add_(self(x))
        return total.addmm_(x, self._values.T)


def padded(rows: Tensor) -> Tensor:
    """Repeats the last row number until the list has one of a few lengths."""
    step = max(ROW_STEP, 2 ** (len(rows).bit_length() - 4))
    return torch.cat([rows, rows[-1:].expand(-len(rows) % step)])


def normalized(x: Tensor, gain: Tensor, epsilon: float, out: Tensor | None = None) -> Tensor:
    """Computes RMSNorm in fewer passes over the rows than PyTorch's own function takes."""
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    # The last term turns a square that overflowed into NaN, where it would give a quiet zero.
    scale = length.square().div_(x.shape[-1]).add_(epsilon).rsqrt_().add_(length * 0)
    return torch.mul(x, scale, out=out).mul_(gain)
