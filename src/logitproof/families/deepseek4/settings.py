"""DeepSeek-V4's settings, and the steps that they make."""

from dataclasses import dataclass

from logitproof.families.family import Hyperparameters
from logitproof.graph.builder import Builder
from logitproof.graph.graph import Graph
from logitproof.graph.operators import ClampedGlu, Columns, Lookup, RmsNorm
from logitproof.graph.streams import StreamMix
from logitproof.graph.taps import TOKENS
from logitproof.layers.compressed_attention import CompressedAttention, compressed_attention
from logitproof.layers.ffn import Experts, experts
from logitproof.layers.streams import read_streams, write_streams


@dataclass(frozen=True, kw_only=True)
class DeepSeek4(Hyperparameters):
    attention: CompressedAttention
    group_sizes: tuple[int, ...]
    """For each block, how many tokens are compressed together."""
    mix: StreamMix
    experts: Experts
    table_layers: int
    """How many of the first blocks take each token's experts from a table."""
    activation_limit: float | None
    norm_epsilon: float


def table_role(layer: int) -> str:
    return f"embed_experts_{layer}"


def deepseek4_graph(g: Builder, model: DeepSeek4) -> Graph:
    norm, activation = RmsNorm(epsilon=model.norm_epsilon), ClampedGlu(function="silu", limit=model.activation_limit)
    streams = g.step("embed_streams", Columns(chosen=tuple(range(model.width)) * model.mix.streams), g.embed())
    table = {"": (model.vocab_size, model.experts.route.used)}
    named = {
        layer: g.step(table_role(layer), Lookup(), TOKENS, weights=table)
        for layer in range(min(model.table_layers, model.layers))
    }
    for layer in g.blocks():
        x, shares = read_streams(g, "attn", streams, model.mix, norm)
        output = compressed_attention(g, g.norm("attn_norm", x, norm), model.attention, model.group_sizes[layer], norm)
        streams = write_streams(g, "attn", streams, output, shares)
        x, shares = read_streams(g, "ffn", streams, model.mix, norm)
        output = experts(g, g.norm("ffn_norm", x, norm), model.experts, activation, named.get(layer))
        streams = write_streams(g, "ffn", streams, output, shares)
    return g.finish(read_streams(g, "final", streams, model.mix, norm, writes=False)[0], norm)
