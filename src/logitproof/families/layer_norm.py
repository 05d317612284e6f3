"""What the older families with LayerNorm share: heads that divide the width, and an FFN with GELU."""

from logitproof.families.approximations import is_gelu_by_tanh
from logitproof.families.family import WholeHeads
from logitproof.families.gguf_keys import HEADS, KV_HEADS, LAYER_NORM_EPSILON, ROTATED
from logitproof.families.settings import fixed, key
from logitproof.formats.gguf_writer import Plain
from logitproof.graph.builder import Builder
from logitproof.graph.graph import Graph
from logitproof.graph.operators import LayerNorm
from logitproof.layers.attention import attention
from logitproof.layers.ffn import ffn
from logitproof.layers.residual import project, write


class LayerNormed(WholeHeads):
    variant_keys = ["add_cross_attention"]
    always_biased = ["q", "k", "v", "attn_out", "up", "ffn_out"]
    approximates = staticmethod(is_gelu_by_tanh)

    kv_heads = fixed(KV_HEADS, lambda model: model.heads, written=False)
    epsilon = key("layer_norm_eps", LAYER_NORM_EPSILON, default=1e-5)
    activation = key("hidden_act", default="gelu", absent="gelu_new")
    parallel: bool = False
    """If this is set, attention and the FFN read the same residual stream."""

    def check(self) -> None:
        super().check()
        if self.width % self.heads:
            self.refuse(f"a width of {self.width} does not divide among {self.heads} heads", HEADS)

    def implied_keys(self) -> dict[str, Plain]:
        return {ROTATED: self.head_size, **self.gguf_keys()}

    @property
    def norm(self) -> LayerNorm:
        return LayerNorm(epsilon=self.epsilon)

    def build(self, g: Builder) -> Graph:
        stream = g.embed(learned_positions=self.rope_in(0) is None)
        for layer in g.blocks():
            x = g.norm("attn_norm", stream, self.norm)
            mixed = project(g, "attn", attention(g, x, self.scores_in(layer), self.rope_in(layer)))
            stream = stream if self.parallel else write(g, "attn", stream, mixed)
            x = g.norm("ffn_norm", stream, self.norm)
            fed = project(g, "ffn", ffn(g, x, self.ffn_width, self.activate, gated=False))
            if self.parallel:
                stream = g.add("resid_post", stream, g.add("block_out", g.part("attn", mixed), g.part("ffn", fed)))
            else:
                stream = write(g, "ffn", stream, fed)
        return g.finish(stream, self.norm)
