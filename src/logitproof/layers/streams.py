"""How a sublayer reads a residual that has several streams, and writes to it."""

from dataclasses import replace

from logitproof.graph.builder import Builder, Tap
from logitproof.graph.operators import Gate, Norm, Scale
from logitproof.graph.streams import ReadGatedStreams, ReadStreams, StreamMix, WriteGatedStreams, WriteStreams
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


def read_gated_streams(g: Builder, prefix: str, streams: Tap, rank: int, norm: Norm) -> tuple[Tap, Tap]:
    """Adds Qwen4-exp's low-rank gate on the streams. Returns the sublayer's input, and the normalized streams."""
    count = g.widths[streams] // g.extent.width
    normalized = g.norm(f"{prefix}_mix_norm", streams, replace(norm, size=g.extent.width))
    low = g.step(f"{prefix}_mix_scaled", Scale(factor=1 / count), g.linear(f"{prefix}_mix_low", normalized, rank))
    logits = g.linear(
        f"{prefix}_mix_logits", g.step(f"{prefix}_mix_act", Gate(function="silu"), low), g.widths[streams]
    )
    return g.step(f"{prefix}_in", ReadGatedStreams(streams=count), normalized, logits), normalized


def write_gated_streams(g: Builder, kind: SublayerKind, streams: Tap, output: Tap, normalized: Tap) -> Tap:
    count = g.widths[streams] // g.widths[output]
    inputs = streams, g.part(kind, output), g.linear(f"{kind}_mix_write", normalized, count)
    return g.step("resid_mid" if kind == "attn" else "resid_post", WriteGatedStreams(streams=count), *inputs)
