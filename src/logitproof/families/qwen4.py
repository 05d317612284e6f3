"""Qwen4-exp, which is Qwen3.5 with experts plus several residual streams, an indexer and an n-gram embedding."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from logitproof.families import ngrams
from logitproof.families.family import FUNCTIONS
from logitproof.families.indexer import SELECTED, WithIndexer
from logitproof.families.limits import CountOrZero, Size, between
from logitproof.families.places import OUTSIDE, Places
from logitproof.families.qwen35 import Qwen35Moe
from logitproof.families.settings import config_key, key, override
from logitproof.families.tiny import TinySizes
from logitproof.graph.builder import Builder, Tap
from logitproof.graph.graph import Graph
from logitproof.graph.operators import Columns, Function
from logitproof.layers.attention import attention
from logitproof.layers.indexer import group_indexer
from logitproof.layers.ngrams import add_ngrams, embed_ngrams
from logitproof.layers.recurrent import delta_net
from logitproof.layers.residual import project
from logitproof.layers.streams import read_gated_streams, write_gated_streams

_GROUP_SIZES = "attention.compress_ratios"


def _read_group_size(model: "Qwen4") -> int:
    sizes = model.keys.by_block(_GROUP_SIZES, CountOrZero, absent=0)
    attending = [size for layer, size in enumerate(sizes) if layer not in model.recurrent_layers]
    return int(model.keys.same_in_all(_GROUP_SIZES, attending or [0]))


def _write_group_sizes(model: "Qwen4") -> list[int]:
    return [0 if layer in model.recurrent_layers else model.group_size for layer in range(model.layers)]


def _config_gate(model: "Qwen4") -> Function:
    return model.output_gate_type or FUNCTIONS.get(model.activation, "silu")


def _stream_places(prefix: str, source: str, stored: str) -> Places:
    return {
        f"{prefix}_mix_norm": (f"{source}.hc_norm", f"{stored}_norm"),
        f"{prefix}_mix_low": (f"{source}.input_mix_weight_down", f"{stored}_down"),
        f"{prefix}_mix_logits": (f"{source}.input_mix_weight_up", f"{stored}_up"),
        f"{prefix}_mix_write": (f"{source}.block_inject_weight", f"{stored}_inject"),
    }


class Qwen4(ngrams.WithNgrams, WithIndexer, Qwen35Moe):
    architecture, model_type, wrappers = "qwen4exp", "qwen4_exp_text", ["qwen4_exp"]
    defaults = {"num_local_experts": 512, "num_experts_per_tok": 10, "partial_rotary_factor": 1.0}
    # The checkpoint's own tensors hold the hash that follows from the last two.
    inert_keys = [*Qwen35Moe.inert_keys, "number_of_conv_states", "split_ngram_parts", "seed", "ngram_vocab_size_base"]
    outside = {**OUTSIDE, **_stream_places("final", "model.hyper_connection_mixer", "output_hc")}
    block = {
        **Qwen35Moe.block,
        **_stream_places("attn", "attn_hyper_connection", "hc_attn"),
        **_stream_places("ffn", "mlp_hyper_connection", "hc_ffn"),
        "index_q": ("self_attn.indexer.index_qk_proj", "indexer.q_proj"),
        "index_values": ("self_attn.indexer.index_qk_proj", "indexer.k_proj"),
        "index_q_norm": ("self_attn.indexer.q_layernorm", "indexer.q_norm"),
        "index_k_norm": ("self_attn.indexer.k_layernorm", "indexer.k_norm"),
    }
    buffers = Qwen35Moe.buffers + r"|.*\.ple_embedding\.(layer_multipliers|ngram_heads_offsets|ngram_heads_vocab_sizes)"
    renames, prediction_blocks = {r"^model\.mtp\.": "mtp."}, "unknown"
    llamacpp_labels = {
        **Qwen35Moe.llamacpp_labels,
        **{"attn_in": "hc_mixed", "ffn_in": "hc_mixed", "final_in": "result_norm"},
        **{"resid_mid": "hc_combine", "resid_post": "l_last", "selection": "indexer_top_k"},
        **{"embed_ngrams": "ple_embd", "ngram_gated": "ple_gated_value", "ngram_act": "ple_conv_out", "ngram_conv": ""},
        # llama.cpp has a row for each group in these.
        **{"index_k_norm": "", "index_k_rope": ""},
    }

    prediction_layers = override(default=0)
    block_types = override(hf=lambda model: model.listed_types)
    listed_types: list[Literal["linear_attention", "full_attention", "indexed_attention"]] | None = key(
        "layer_types", default=None
    )
    normalized = override(hf="norm_topk_prob", absent=True)
    streams: Annotated[int, between(2, 64)] = key("hc_count", "hyper_connection.count", default=4)
    stream_rank: Size = key("hc_lowrank", "hyper_connection.low_rank", default=320)
    output_gate_type: Literal["sigmoid", "silu"] | None = config_key(None)
    recurrent_gate: Function = key(_config_gate, absent="sigmoid")
    index_heads = override(hf="indexer_n_heads", default=None)
    index_size = override(hf="indexer_head_dim", default=None)
    selected = override(hf="indexer_budget", default=None)
    indexer_kv_heads: Literal[1] = config_key(1)
    group_size: CountOrZero = key(
        "indexer_compress_ratio", _GROUP_SIZES, default=None, read=_read_group_size, write=_write_group_sizes
    )
    """The indexer scores groups of this many tokens. With 0, llama.cpp does not run it, and attends to all tokens."""

    @property
    def output_width(self) -> int:
        return self.streams * self.width

    def check(self) -> None:
        super().check()
        if self.group_size and self.selected % self.group_size:
            self.refuse(f"the indexer's {self.selected} tokens do not make groups of {self.group_size}", SELECTED)
        if self.ngram_layer not in (None, *self.recurrent_layers):
            self.refuse("the block with the n-gram embedding must have a delta net", ngrams.LAYERS)

    def build(self, g: Builder) -> Graph:
        streams = g.step("embed_streams", Columns(chosen=tuple(range(self.width)) * self.streams), g.embed())
        embedded = embed_ngrams(g, self.ngrams) if self.ngrams else ""
        for layer in g.blocks():
            if self.ngrams and layer == self.ngram_layer:
                streams = add_ngrams(g, streams, embedded, self.ngrams, self.norm)
            x, normalized = read_gated_streams(g, "attn", streams, self.stream_rank, self.norm)
            streams = write_gated_streams(g, "attn", streams, self.mix(g, x, layer), normalized)
            x, normalized = read_gated_streams(g, "ffn", streams, self.stream_rank, self.norm)
            streams = write_gated_streams(g, "ffn", streams, self.feed(g, x, layer), normalized)
        return g.finish(read_gated_streams(g, "final", streams, self.stream_rank, self.norm)[0], norm=None)

    def mix(self, g: Builder, x: Tap, layer: int) -> Tap:
        if layer in self.recurrent_layers:
            return project(g, "attn", delta_net(g, x, self.recurrent, self.norm, self.recurrent_gate))
        selection = group_indexer(g, x, self.indexer, self.group_size or 1, self.rope, self.norm)
        scores = replace(self.scores_in(layer), selected=self.selected if self.group_size else None)
        return project(g, "attn", attention(g, x, scores, self.rope, self.norm, gated=True, selection=selection))

    @staticmethod
    def tiny(sizes: TinySizes) -> dict[str, Any]:
        blocks = {"num_hidden_layers": 2, "layer_types": ["indexed_attention", "linear_attention"]}
        streams = {"hc_count": 3, "hc_lowrank": 32, "output_gate_type": "sigmoid"}
        # With few heads, keys would tie at a score of zero. With larger groups, llama.cpp selects too many tokens.
        indexer = {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 32, "indexer_compress_ratio": 1}
        table = {"ple_layer_ids": [2], "heads_per_ngram": 2, "ngram_vocab_size_base": 50}
        others = {"indexer_budget": 12, "split_ngram_parts": 4, "eos_token_id": 2}
        return Qwen35Moe.tiny(sizes) | blocks | streams | indexer | table | others
