"""Two recurrent layers that replace attention: Qwen's gated delta net, and Mamba-2."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from logitproof.formats.stored import Array
from logitproof.graph.builder import Builder, Tap
from logitproof.graph.operators import Columns, Function, Gate, Norm
from logitproof.graph.scans import Decay, DeltaRule, StateSpace
from logitproof.layers.attention import grouped_heads
from logitproof.layers.short_convolution import convolution

_SILU = Gate(function="silu")


@dataclass(frozen=True, kw_only=True)
class Recurrent:
    heads: int
    value_size: int
    key_heads: int
    """Mamba-2 calls these heads groups, and calls `key_size` the state size."""
    key_size: int
    convolution_length: int
    length_epsilon: float = 0.0
    """The delta net adds this to the squared length of a query or a key."""

    @property
    def value_width(self) -> int:
        return self.heads * self.value_size

    @property
    def channels(self) -> int:
        """The width of the convolution, which takes the queries, the keys and the values."""
        return 2 * self.key_heads * self.key_size + self.value_width

    @property
    def problem(self) -> str | None:
        divides = self.heads % self.key_heads == 0
        return None if divides else f"{self.heads} recurrent heads do not divide among {self.key_heads} key heads"

    def in_turns(self, size: int) -> Array:
        """Returns each element's new index when value heads of that size go from grouped to interleaved order."""
        return np.arange(self.heads * size).reshape(-1, self.key_heads, size).swapaxes(0, 1).ravel()

    def scan_sizes(self) -> dict[str, Any]:
        key_heads = grouped_heads(self.heads, self.key_heads)
        return {"key_size": self.key_size, "value_size": self.value_size, "key_heads": key_heads}


def delta_net(
    g: Builder, x: Tap, layer: Recurrent, norm: Norm, gating: Function = "silu", *, in_turns: bool = True
) -> Tap:
    """Adds a gated delta net. Returns the heads' outputs in the order that GGUF's output projection expects.

    That order is interleaved if `in_turns`, and otherwise grouped by key head, as in a checkpoint.
    """
    mixed, gate = g.linear("conv_in", x, layer.channels), g.linear("scan_gate", x, layer.value_width)
    strength, logit = g.linear("write_logit", x, layer.heads), g.linear("step_logit", x, layer.heads)
    decay = g.step("decay", Decay(), logit, weights=dict.fromkeys(("", ".bias"), (layer.heads,)))
    mixed = g.step("conv_act", _SILU, convolution(g, mixed, layer.convolution_length))
    rule = DeltaRule(**layer.scan_sizes(), epsilon=layer.length_epsilon, scale=layer.key_size**-0.5)
    read = g.norm("scan_norm", g.step("scan", rule, mixed, decay, strength), norm, layer.value_size)
    context = g.part("head", g.step("context", Gate(function=gating), gate, read), layer.heads)
    if not in_turns:
        return context
    # The columns of a quantized matrix cannot be moved, so the values are.
    return g.step(
        "context_in_turns", Columns(chosen=tuple(layer.in_turns(layer.value_size).argsort().tolist())), context
    )


def mamba2(g: Builder, x: Tap, layer: Recurrent, norm: Norm) -> Tap:
    """Adds Mamba-2, and returns the heads' outputs before the output projection."""
    gate, mixed = g.linear("scan_gate", x, layer.value_width), g.linear("conv_in", x, layer.channels)
    logit = g.linear("step_logit", x, layer.heads)
    mixed = g.step("conv_act", _SILU, convolution(g, mixed, layer.convolution_length))
    weights = dict.fromkeys(("", ".skip", ".bias"), (layer.heads,))
    gated = g.step(
        "scan_gated", _SILU, gate, g.step("scan", StateSpace(**layer.scan_sizes()), mixed, logit, weights=weights)
    )
    by_group = replace(norm, size=layer.value_width // layer.key_heads)
    return g.part("head", g.norm("context", gated, by_group), layer.heads)
