"""Gemma 4's settings, and the steps that they make.

The blocks with a window and those without have heads of their own size. The last blocks may use the keys and values
of earlier ones. Some models give each block an embedding of its own, and others have experts beside the FFN.
"""

from dataclasses import dataclass, replace

from logitproof.families.family import Hyperparameters
from logitproof.graph.builder import Builder, Tap
from logitproof.graph.graph import Graph
from logitproof.graph.operators import Activate, Columns, Embed, Function, RmsNorm, Scale, Scores, Unembed
from logitproof.graph.rope import Rope, single
from logitproof.graph.taps import TOKENS
from logitproof.layers.attention import attend, grouped_heads
from logitproof.layers.ffn import Experts, ffn, routed_experts, routing
from logitproof.layers.residual import project, write


@dataclass(frozen=True, kw_only=True)
class Gemma4(Hyperparameters):
    heads: int
    kv_heads: tuple[int, ...]
    ffn_widths: tuple[int, ...]
    """These two have a value for each block."""
    rope: Rope
    local_rope: Rope
    """These two also give the size of a head."""
    window: int
    local_layers: frozenset[int]
    own_kv_layers: int
    """How many of the first blocks make keys and values."""
    values_from_keys: bool
    """Whether the blocks without a window have no V, and take K before its norm instead."""
    layer_embed_width: int
    experts: Experts | None
    norm_epsilon: float
    logit_cap: float | None
    activation: Function = "gelu_tanh"
    causal: bool = True

    @property
    def sharing_problem(self) -> str | None:
        """llama.cpp and transformers agree on whose keys are shared only in this case."""
        local, other = self.own_kv_layers - 2, self.own_kv_layers - 1
        if self.own_kv_layers == self.layers or (local in self.local_layers and other not in self.local_layers):
            return None
        return "the last two blocks that make keys are not one with a window and then one without"

    def rope_in(self, layer: int) -> Rope:
        return self.local_rope if layer in self.local_layers else self.rope


def gemma4_graph(g: Builder, model: Gemma4) -> Graph:
    norm, activation = RmsNorm(epsilon=model.norm_epsilon), Activate(function=model.activation)
    stream = g.embed(single(model.width**0.5))
    layer_inputs = _layer_inputs(g, stream, model, norm) if model.layer_embed_width else None
    latest: dict[bool, tuple[Tap, Tap]] = {}
    for layer in g.blocks():
        stream = write(g, "attn", stream, _attend(g, g.norm("attn_norm", stream, norm), model, layer, latest))
        x, units = g.norm("ffn_norm", stream, norm), model.ffn_widths[layer]
        if model.experts:
            shared = g.linear("shared_proj", ffn(g, x, units, activation, "shared_"), model.width)
            shared = g.part("shared", g.norm("shared_out", shared, norm))
            both = g.add("ffn_proj", shared, _experts(g, stream, model.experts, activation, norm))
            output = g.norm("ffn_out", both, norm)
        else:
            output = project(g, "ffn", ffn(g, x, units, activation), norm)
        stream = write(g, "ffn", stream, output, role="resid_ffn")
        if layer_inputs:
            size = model.layer_embed_width
            gate = g.linear("layer_gate", stream, size)
            own = g.step("layer_input", Columns(chosen=tuple(range(layer * size, (layer + 1) * size))), layer_inputs)
            added = g.linear("layer_proj", g.step("layer_act", activation, gate, own), model.width)
            stream = g.add("resid_layer", stream, g.part(None, g.norm("layer_out", added, norm)))
        stream = g.step("resid_post", Scale(), stream, weights={"": (1,)})
    return g.finish(stream, norm, Unembed(cap=model.logit_cap))


def _layer_inputs(g: Builder, stream: Tap, model: Gemma4, norm: RmsNorm) -> Tap:
    """All blocks' own embeddings, side by side."""
    size, width = model.layer_embed_width, model.layers * model.layer_embed_width
    rows = g.step("embed_layers", Embed(scale=single(size**0.5)), TOKENS, weights={"": (model.vocab_size, width)})
    projected = g.step(
        "embed_proj_scaled", Scale(factor=single(model.width**-0.5)), g.linear("embed_proj", stream, width)
    )
    both = g.add("embed_sum", g.norm("embed_proj_norm", projected, norm, size), rows)
    return g.step("embed_per_layer", Scale(factor=single(0.5**0.5)), both)


def _attend(g: Builder, x: Tap, model: Gemma4, layer: int, latest: dict[bool, tuple[Tap, Tap]]) -> Tap:
    """`latest` holds the last keys and values that were made, by whether their block has a window."""
    is_local, rope, norm = layer in model.local_layers, model.rope_in(layer), RmsNorm(epsilon=model.norm_epsilon)
    size = rope.head_size
    q = g.step("q_rope", rope, g.norm("q_norm", g.linear("q", x, model.heads * size), norm, size))
    if layer < model.own_kv_layers:
        k = g.linear("k", x, model.kv_heads[layer] * size)
        v = g.linear("v", x, g.widths[k]) if is_local or not model.values_from_keys else k
        k = g.step("k_rope", rope, g.norm("k_norm", k, norm, size))
        latest[is_local] = k, g.step("v_norm", replace(norm, size=size), v)
    k, v = latest[is_local]
    head_map, window = grouped_heads(model.heads, g.widths[k] // size), model.window if is_local else None
    scores = Scores(head_size=size, head_map=head_map, scale=1.0, causal=model.causal, window=window)
    return project(g, "attn", g.part("head", attend(g, "context", scores, q, k, v, size), model.heads), norm)


def _experts(g: Builder, stream: Tap, layer: Experts, activation: Activate, norm: RmsNorm) -> Tap:
    chosen = routing(g, g.norm("router_norm", stream, replace(norm, scale=single(g.extent.width**-0.5))), layer)
    routed = routed_experts(
        g, "routed_proj", g.norm("experts_norm", stream, norm), chosen, layer, activation, scaled=True
    )
    return g.norm("routed_out", routed, norm)
