"""LFM2's stand-in for attention: a convolution over the last few tokens, with a gate before it and one after."""

from logitproof.graph.builder import Builder, Tap
from logitproof.graph.operators import CausalConvolution, Multiply


def short_convolution(g: Builder, x: Tap, length: int) -> Tap:
    """Gives the gated result, before the output projection."""
    width = g.widths[x]
    before, after, values = (g.linear(role, x, width) for role in ("conv_gate_in", "conv_gate_out", "conv_values"))
    gated = g.step("conv_in", Multiply(), before, values)
    mixed = g.step("conv", CausalConvolution(), gated, weights={"": (width, length)})
    return g.step("conv_out", Multiply(), after, mixed)
