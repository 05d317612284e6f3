"""The arithmetic that the PyTorch reference and the sweep share."""

import warnings
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from logitproof.families.decoder.settings import Spec
from logitproof.graph.rope import Rotary

# Weights are read-only maps of the file, and nothing here writes to them.
warnings.filterwarnings("ignore", "The given NumPy array is not writable", module="logitproof")

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "gelu_erf": functional.gelu,
}


def capped(x: Tensor, cap: float | None) -> Tensor:
    return x.div(cap).tanh_().mul_(cap) if cap else x


def phases(rotary: Rotary, tokens: int) -> Tensor:
    """`[tokens, 1, pairs]`: the complex numbers by which RoPE multiplies each pair."""
    exponent = torch.arange(0, rotary.size, 2, dtype=torch.float64) / rotary.size
    period = rotary.base**exponent * torch.tensor(rotary.factors_for(tokens), dtype=torch.float64)
    turns = torch.exp(1j * torch.arange(tokens, dtype=torch.float64)[:, None, None] / period)
    return (rotary.magnitude * turns).to(torch.complex64)


def hidden_keys(spec: Spec, layer: int, queries: Tensor, keys: Tensor) -> Tensor:
    """Takes the positions of both."""
    age = queries[:, None] - keys
    return (age < 0) & spec.causal | (age >= (spec.window_at(layer) or 2**62))


def chosen_experts(spec: Spec, values: Tensor) -> Tensor:
    rank = values.argsort(dim=1, descending=True, stable=True).argsort(dim=1)
    return rank < spec.experts_used


def routing_of(spec: Spec, router: Tensor) -> Tensor:
    shares = (router.softmax(dim=1) if spec.gating == "softmax" else router.sigmoid()) * chosen_experts(spec, router)
    return functional.normalize(shares, p=1, eps=0) if spec.routing_normalized else shares
