"""A convolution over the last few tokens. LFM2 puts a gate on each side of it, and uses that instead of attention."""

from logitproof.graph.builder import Builder, Tap
from logitproof.graph.operators import CausalConvolution, Multiply


def convolution(g: Builder, x: Tap, length: int) -> Tap:
    weights = {"": (g.widths[x], length)} | g.bias("conv", g.widths[x])
    return g.part("conv", g.step("conv", CausalConvolution(), x, weights=weights))


def short_convolution(g: Builder, x: Tap, length: int) -> Tap:
    """Adds LFM2's gated convolution, and returns its result before the output projection."""
    width = g.widths[x]
    before, after, values = (g.linear(role, x, width) for role in ("conv_gate_in", "conv_gate_out", "conv_values"))
    mixed = convolution(g, g.step("conv_in", Multiply(), before, values), length)
    return g.step("conv_out", Multiply(), after, mixed)
