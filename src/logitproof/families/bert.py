"""BERT and nomic-bert, which make one vector of a text. Each token sees all, and a norm follows each addition."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from logitproof.families.config_keys import Count, Epsilon, Size, unread_keys, validated_keys
from logitproof.families.family import Places
from logitproof.families.gguf_keys import ArchitectureKeys
from logitproof.families.layer_norm import LayerNormed, LayerNormedConfig, LayerNormedFamily, with_rope
from logitproof.families.places import ATTENTION, FFN, OUTSIDE, QKV
from logitproof.families.rope_config import ROPE_KEYS, config_rope
from logitproof.families.tensor_map import Place
from logitproof.graph.builder import Builder
from logitproof.graph.graph import Graph
from logitproof.graph.operators import Activate, Pooling
from logitproof.layers.attention import attention
from logitproof.layers.ffn import ffn
from logitproof.layers.residual import project, write

_USUAL_POOLING: Pooling = "mean"
"""For a model that names none. sentence-transformers assumes the same."""
_POOLER_KEYS = (
    "pooler_fc_size",
    "pooler_num_attention_heads",
    "pooler_num_fc_layers",
    "pooler_size_per_head",
    "pooler_type",
)
_NOMIC_NAMES = {
    **{"n_embd": "hidden_size", "n_inner": "intermediate_size", "n_head": "num_attention_heads"},
    **{"n_layer": "num_hidden_layers", "layer_norm_epsilon": "layer_norm_eps", "rotary_emb_base": "rope_theta"},
}
# nomic's own code reads these, and transformers has the values that the published models give them.
_NOMIC_VARIANTS = ("moe_every_n_layers", "prenorm", "causal", "rotary_emb_interleaved", "qkv_proj_bias", "use_rms_norm")
_NOMIC_INERT_KEYS = (
    *("activation_function", "auto_map", "n_positions", "max_trained_positions", "rotary_emb_fraction", "head_dim"),
    *("scale_attn_weights", "pad_vocab_size_multiple", "dense_seq_output", "fused_bias_fc", "fused_dropout_add_ln"),
    *("summary_type", "summary_use_proj", "summary_proj_to_labels", "rotary_scaling_factor", "use_xentropy"),
)


class _BertConfig(LayerNormedConfig):
    vocab_size: Size = 30522
    hidden_size: Size = 768
    num_hidden_layers: Count = 12
    num_attention_heads: Count = 12
    intermediate_size: Size = 3072
    hidden_act: str = "gelu"
    max_position_embeddings: Size = 512
    layer_norm_eps: Epsilon = 1e-12
    tie_word_embeddings: bool = True
    type_vocab_size: Count = 2
    is_decoder: Literal[False] = False
    position_embedding_type: Literal["absolute"] = "absolute"


class BertFamily(LayerNormedFamily):
    def read_config(self, values: Mapping[str, Any], path: Path) -> tuple[LayerNormed, tuple[str, ...]]:
        config = validated_keys(_BertConfig, values, path)
        # There is no output head, and so none that is stored.
        settings = replace(config.settings(path, causal=False, token_types=config.type_vocab_size), tied_head=True)
        return settings, unread_keys(values, path, {*_BertConfig.model_fields, "directionality", *_POOLER_KEYS})

    def read_keys(self, keys: ArchitectureKeys) -> LayerNormed:
        if (types := keys.file.tensors.get("token_types.weight")) is None:
            raise keys.variant("there is no embedding of token types")
        return replace(super().read_keys(keys), token_types=types.row_count)

    def graph(self, settings: LayerNormed) -> Graph:
        return super().graph(replace(settings, pooling=settings.pooling or _USUAL_POOLING))

    def build(self, g: Builder, settings: LayerNormed) -> Graph:
        norm, activation, is_nomic = settings.norm, Activate(function=settings.activation), bool(settings.rope)
        stream = g.norm("embed_norm", g.embed(learned_positions=not is_nomic, token_types=settings.token_types), norm)
        for _ in g.blocks():
            mixed = project(g, "attn", attention(g, stream, settings.scores, settings.rope))
            stream = g.norm("resid_mid", write(g, "attn", stream, mixed, role="resid_attn"), norm)
            fed = project(g, "ffn", ffn(g, stream, settings.ffn_width, activation, gated=is_nomic))
            stream = g.norm("resid_post", write(g, "ffn", stream, fed, role="resid_ffn"), norm)
        return g.finish(stream, norm=None, head=None)

    def places(self, settings: LayerNormed, layer: int | None) -> Places:
        if layer is None:
            return {
                **OUTSIDE,
                "embed": ("embeddings.word_embeddings", "token_embd"),
                "embed.positions": ("embeddings.position_embeddings", Place("position_embd", float32=True)),
                "embed.types": ("embeddings.token_type_embeddings", Place("token_types", float32=True)),
                "embed_norm": ("embeddings.LayerNorm", "token_embd_norm"),
            }
        return {
            **{name[0]: (f"attention.self.{name}", QKV[name[0]][1]) for name in ("query", "key", "value")},
            "attn_out": ("attention.output.dense", "attn_output"),
            "resid_mid": ("attention.output.LayerNorm", "attn_output_norm"),
            "up": ("intermediate.dense", "ffn_up"),
            "ffn_out": ("output.dense", "ffn_down"),
            "resid_post": ("output.LayerNorm", "layer_output_norm"),
        }


class NomicBertFamily(BertFamily):
    """It has RoPE in place of learned positions, a gated FFN, and biases only in its norms."""

    def read_config(self, values: Mapping[str, Any], path: Path) -> tuple[LayerNormed, tuple[str, ...]]:
        older = {usual: values[own] for own, usual in _NOMIC_NAMES.items() if own in values}
        given = {"vocab_size": 30528, "hidden_act": "silu", "max_position_embeddings": 2048, **older, **values}
        settings, _ = super().read_config({key: given[key] for key in given.keys() & _BertConfig.model_fields}, path)
        rope = config_rope(given, path, settings.width // settings.heads, settings.context_length, base=1e3)
        known = {*_BertConfig.model_fields, *ROPE_KEYS, *_NOMIC_NAMES, *_NOMIC_INERT_KEYS}
        return replace(settings, rope=rope, biased=frozenset()), unread_keys(values, path, known, _NOMIC_VARIANTS)

    def read_keys(self, keys: ArchitectureKeys) -> LayerNormed:
        return replace(with_rope(super().read_keys(keys), keys), activation="silu")

    def places(self, settings: LayerNormed, layer: int | None) -> Places:
        if layer is None:
            return super().places(settings, layer)
        return {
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


BERT = BertFamily(
    architecture="bert",
    model_type="bert",
    blocks="encoder.layer",
    buffers=r"embeddings\.(position|token_type)_ids|pooler\..*|cls\.(predictions|seq_relationship)\..*",
    renames={r"^bert\.": "", r"\.gamma$": ".weight", r"\.beta$": ".bias"},
    llamacpp_labels={"embed": "inp_embd"},
)
NOMIC_BERT = NomicBertFamily(
    architecture="nomic-bert",
    model_type="nomic_bert",
    blocks="layers",
    buffers=BERT.buffers + r"|.*\.rotary_emb\.inv_freq",
    renames={
        r"^(nomic_)?bert\.": "",
        r"^encoder\.layers\.": "layers.",
        r"^emb_ln\.": "embeddings.LayerNorm.",
        r"\.attn\.out_proj\.": ".self_attn.o_proj.",
        **{r"\.fc11\.": ".up_proj.", r"\.fc12\.": ".gate_proj.", r"\.fc2\.": ".down_proj."},
        **{r"\.norm1\.": ".post_attention_layernorm.", r"\.norm2\.": ".post_mlp_layernorm."},
    },
    llamacpp_labels=BERT.llamacpp_labels,
)
