"""How a sublayer reads a residual that has several streams, and writes to it."""

from logitproof.graph.builder import Builder, Tap
from logitproof.graph.operators import Norm
from logitproof.graph.streams import ReadStreams, StreamMix, WriteStreams
from logitproof.layers.residual import SublayerKind


def read_streams(
    g: Builder, prefix: str, streams: Tap, mix: StreamMix, norm: Norm, *, writes: bool = True
) -> tuple[Tap, Tap]:
    """Returns the sublayer's input, and the shares with which its output is later written."""
    width = mix.streams * (2 + mix.streams if writes else 1)
    logits = g.linear(f"{prefix}_mix_logits", g.step(f"{prefix}_mix_norm", norm, streams), width)
    shares = g.step(f"{prefix}_mix", mix, logits, weights={"": (width,), ".scale": (3 if writes else 1,)})
    return g.step(f"{prefix}_in", ReadStreams(streams=mix.streams), streams, shares), shares


def write_streams(g: Builder, kind: SublayerKind, streams: Tap, output: Tap, shares: Tap) -> Tap:
    op = WriteStreams(streams=g.widths[streams] // g.widths[output])
    return g.step("resid_mid" if kind == "attn" else "resid_post", op, streams, g.part(kind, output), shares)
