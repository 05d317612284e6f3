"""Qwen4-exp's n-gram embedding, which one block adds to its residual streams before attention."""

from dataclasses import dataclass, replace

from logitproof.graph.builder import Builder, Tap
from logitproof.graph.ngrams import MatchGate, NgramEmbed
from logitproof.graph.operators import CausalConvolution, Gate, Norm
from logitproof.graph.taps import TOKENS


@dataclass(frozen=True, kw_only=True)
class Ngrams:
    layer: int
    """The block that takes the embedding."""
    hashing: NgramEmbed
    rows: int
    head_size: int
    convolution_length: int


def embed_ngrams(g: Builder, layer: Ngrams) -> Tap:
    return g.step("embed_ngrams", layer.hashing, TOKENS, weights={"": (layer.rows, layer.head_size)})


def add_ngrams(g: Builder, streams: Tap, embedded: Tap, layer: Ngrams, norm: Norm) -> Tap:
    """Gates the embedding into each stream, adds a dilated convolution of that, and returns the new streams."""
    width, all_streams = g.extent.width, g.widths[streams]
    norm = replace(norm, size=width)
    queries = g.norm("ngram_q_norm", streams, norm)
    keys = g.norm("ngram_k_norm", g.linear("ngram_k", embedded, all_streams), norm)
    values = g.linear("ngram_v", embedded, width)
    gated = g.step("ngram_gated", MatchGate(streams=all_streams // width), queries, keys, values)
    dilated = CausalConvolution(dilation=len(layer.hashing.multipliers))
    kernel = {"": (all_streams, layer.convolution_length)}
    mixed = g.step("ngram_conv", dilated, g.norm("ngram_norm", gated, norm), weights=kernel)
    output = g.add("layer_out", gated, g.step("ngram_act", Gate(function="silu"), mixed))
    return g.add("resid_pre", streams, g.part(None, output))
