import numpy as np
import pytest
import torch

from logitproof.engines.numpy_backend import NumpyBackend
from logitproof.graph import numpy_ops as op
from logitproof.graph import torch_ops as torch_operators
from logitproof.graph.operators import Add
from logitproof.graph.weights import Weight

NAME = "synthetic_operator_microcases"


def sorted_lookup(real):
    return lambda self, rows=slice(None): real(self, rows if isinstance(rows, slice) else np.sort(rows))


def test_passes(run_check):
    assert run_check(NAME).verdict == "pass"


@pytest.mark.parametrize(
    ("owner", "name", "spoil", "claim"),
    [
        (op, "product", lambda real: lambda x, w: real(x, w * 1.0001), "matmul to"),
        (op, "rms_norm", lambda real: lambda x, w, epsilon: real(x, w, epsilon * 1.01), "RMSNorm in numpy"),
        (op, "softmax", lambda _: lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True), "softmax in numpy"),
        (
            op,
            "rope",
            lambda real: lambda settings, x, at, length: real(settings, x, -at, length),
            "RoPE from position 0",
        ),
        (op, "rope_angles", lambda real: lambda at, *rest: real(at - at[0], *rest), "RoPE from position 12"),
        (op, "mask_future", lambda _: lambda x: x, "square mask"),
        (op, "mask_future", lambda _: lambda x: np.where(np.tri(*x.shape[1:]), x, -np.inf), "rectangular mask"),
        (op, "_FUNCTIONS", lambda real: real | {"silu": real["relu"]}, "SiLU in numpy"),
        (torch_operators, "ACTIVATIONS", lambda _: {"silu": torch.nn.functional.gelu}, "multiply in torch"),
        (NumpyBackend, "table", lambda real: real | {Add: lambda _, __, x, y: x + y / 2}, "add after the FFN"),
        (Weight, "rows", sorted_lookup, "embedding lookup"),
    ],
)
def test_a_wrong_operator_fails_its_case(monkeypatch, assert_broken, owner, name, spoil, claim):
    monkeypatch.setattr(owner, name, spoil(getattr(owner, name)))
    assert_broken(NAME, claim)
