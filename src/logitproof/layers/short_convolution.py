"""A convolution over the last few tokens, and LFM2's stand-in for attention, which has a gate before it and after."""

from logitproof.graph.builder import Builder, Tap
from logitproof.graph.operators import CausalConvolution, Multiply


def convolution(g: Builder, x: Tap, length: int) -> Tap:
    weights = {"": (g.widths[x], length)} | g.bias("conv", g.widths[x])
    return g.part("conv", g.step("conv", CausalConvolution(), x, weights=weights))


def short_convolution(g: Builder, x: Tap, length: int) -> Tap:
    """Gives the gated result, before the output projection."""
    width = g.widths[x]
    before, after, values = (g.linear(role, x, width) for role in ("conv_gate_in", "conv_gate_out", "conv_values"))
    mixed = convolution(g, g.step("conv_in", Multiply(), before, values), length)
    return g.step("conv_out", Multiply(), after, mixed)
