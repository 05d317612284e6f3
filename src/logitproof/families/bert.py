"""BERT and nomic-bert, which make one vector of a text. Each token sees all, and a norm follows each addition."""

from typing import Any, ClassVar, Literal

from logitproof.families.layer_norm import LayerNormed
from logitproof.families.limits import Count
from logitproof.families.places import ATTENTION, FFN, OUTSIDE, QKV, Places
from logitproof.families.rope import WithRope
from logitproof.families.settings import config_key, key, override
from logitproof.families.tensor_map import Place
from logitproof.families.tiny import TinySizes
from logitproof.graph.builder import Builder
from logitproof.graph.graph import Graph
from logitproof.layers.attention import attention
from logitproof.layers.ffn import ffn
from logitproof.layers.residual import project, write


def _count_token_types(model: LayerNormed) -> int:
    if (types := model.keys.file.tensors.get("token_types.weight")) is None:
        raise model.variant("there is no embedding of token types")
    return types.row_count


class Bert(LayerNormed):
    architecture = model_type = "bert"
    defaults = {"vocab_size": 30522, "hidden_size": 768, "intermediate_size": 3072, "max_position_embeddings": 512}
    defaults |= {"num_hidden_layers": 12, "num_attention_heads": 12, "layer_norm_eps": 1e-12}
    inert_keys = ["tie_word_embeddings", "directionality", "pooler_.*"]
    variant_keys = [*LayerNormed.variant_keys, "is_decoder"]
    blocks = "encoder.layer"
    buffers = r"embeddings\.(position|token_type)_ids|pooler\..*|cls\.(predictions|seq_relationship)\..*"
    renames = {r"^bert\.": "", r"\.gamma$": ".weight", r"\.beta$": ".bias"}
    outside = {
        **OUTSIDE,
        "embed": ("embeddings.word_embeddings", "token_embd"),
        "embed.positions": ("embeddings.position_embeddings", Place("position_embd", float32=True)),
        "embed.types": ("embeddings.token_type_embeddings", Place("token_types", float32=True)),
        "embed_norm": ("embeddings.LayerNorm", "token_embd_norm"),
    }
    block: ClassVar[Places] = {
        **{name[0]: (f"attention.self.{name}", QKV[name[0]][1]) for name in ("query", "key", "value")},
        "attn_out": ("attention.output.dense", "attn_output"),
        "resid_mid": ("attention.output.LayerNorm", "attn_output_norm"),
        "up": ("intermediate.dense", "ffn_up"),
        "ffn_out": ("output.dense", "ffn_down"),
        "resid_post": ("output.LayerNorm", "layer_output_norm"),
    }
    # sentence-transformers assumes the same for a model that names no pooling.
    usual_pooling = "mean"
    llamacpp_labels = {"embed": "inp_embd"}

    causal = override(default=False)
    # There is no output head, and so none that is stored.
    tied_head = override(hf=None, default=True)
    token_types: Count = key("type_vocab_size", default=2, absent=_count_token_types)
    position_embedding_type: Literal["absolute"] = config_key("absolute")

    def build(self, g: Builder) -> Graph:
        embedded = g.embed(learned_positions=self.rope_in(0) is None, token_types=self.token_types)
        stream = g.norm("embed_norm", embedded, self.norm)
        for layer in g.blocks():
            mixed = project(g, "attn", attention(g, stream, self.scores_in(layer), self.rope_in(layer)))
            stream = g.norm("resid_mid", write(g, "attn", stream, mixed, role="resid_attn"), self.norm)
            fed = project(g, "ffn", ffn(g, stream, self.ffn_width, self.activate, gated="gate" in self.block))
            stream = g.norm("resid_post", write(g, "ffn", stream, fed, role="resid_ffn"), self.norm)
        return g.finish(stream, norm=None, head=None)

    @staticmethod
    def tiny(sizes: TinySizes) -> dict[str, Any]:
        return {"hidden_act": "gelu_pytorch_tanh", "pad_token_id": 1}


class NomicBert(WithRope, Bert):
    """It has RoPE in place of learned positions, a gated FFN, and biases only in its norms."""

    architecture, model_type = "nomic-bert", "nomic_bert"
    defaults = {"vocab_size": 30528, "max_position_embeddings": 2048, "rope_theta": 1e3}
    fallback_names = {"n_embd": "hidden_size", "n_inner": "intermediate_size", "n_head": "num_attention_heads"}
    fallback_names |= {"n_layer": "num_hidden_layers", "layer_norm_epsilon": "layer_norm_eps"}
    fallback_names |= {"rotary_emb_base": "rope_theta"}
    inert_keys = [
        *("activation_function", "auto_map", "n_positions", "max_trained_positions", "rotary_emb_fraction", "head_dim"),
        *("scale_attn_weights", "pad_vocab_size_multiple", "dense_seq_output", "fused_bias_fc", "fused_dropout_add_ln"),
        *("summary_.*", "rotary_scaling_factor", "use_xentropy", "tie_word_embeddings"),
    ]
    # nomic's own code reads the later ones, and transformers has the values that the published models give them.
    variant_keys = [
        *Bert.variant_keys,
        *("moe_every_n_layers", "prenorm", "causal", "rotary_emb_interleaved", "qkv_proj_bias", "use_rms_norm"),
    ]
    blocks, buffers = "layers", Bert.buffers + r"|.*\.rotary_emb\.inv_freq"
    renames = {
        r"^(nomic_)?bert\.": "",
        r"^encoder\.layers\.": "layers.",
        r"^emb_ln\.": "embeddings.LayerNorm.",
        r"\.attn\.out_proj\.": ".self_attn.o_proj.",
        **{r"\.fc11\.": ".up_proj.", r"\.fc12\.": ".gate_proj.", r"\.fc2\.": ".down_proj."},
        **{r"\.norm1\.": ".post_attention_layernorm.", r"\.norm2\.": ".post_mlp_layernorm."},
    }
    block = {
        **{
            role: (
                Place("attn.Wqkv", otherwise=Place(f"self_attn.{role}_proj")),
                Place("attn_qkv", otherwise=Place(f"attn_{role}")),
            )
            for role in "qkv"
        },
        "attn_out": ATTENTION["attn_out"],
        "resid_mid": ("post_attention_layernorm", "attn_output_norm"),
        **FFN,
        "resid_post": ("post_mlp_layernorm", "layer_output_norm"),
    }
    always_biased = []

    activation = key("hidden_act", default="silu")

    @staticmethod
    def tiny(sizes: TinySizes) -> dict[str, Any]:
        return {"pad_token_id": 1}
