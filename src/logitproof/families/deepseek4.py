"""DeepSeek-V4. Its config is read as DeepSeek writes it and as transformers does."""

import re
from dataclasses import fields, replace
from typing import Annotated, Any, Literal

from logitproof.families import gguf_keys as gguf
from logitproof.families.experts import GroupedExperts
from logitproof.families.indexer import WithIndexer
from logitproof.families.limits import MAX_COUNT, Count, NonNegative, Positive, Size, SizeOrZero, between
from logitproof.families.places import NORMS, OUTSIDE, Places, expert_places, shared_expert_places
from logitproof.families.rope import rope_values
from logitproof.families.rope_config import head_rope
from logitproof.families.settings import config_key, fixed, key, override
from logitproof.families.tensor_map import Place
from logitproof.families.tiny import TinySizes
from logitproof.formats.gguf_writer import Plain
from logitproof.graph.builder import Builder
from logitproof.graph.graph import Graph
from logitproof.graph.operators import ClampedGlu, Columns, Lookup
from logitproof.graph.rope import Rope
from logitproof.graph.streams import StreamMix
from logitproof.graph.taps import TOKENS
from logitproof.layers.compressed_attention import INDEXED_GROUP_SIZE, CompressedAttention, compressed_attention
from logitproof.layers.ffn import experts
from logitproof.layers.streams import read_streams, write_streams

_SPARSE, _HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"
_AttentionType = Literal["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]
GROUP_SIZES = {"sliding_attention": 0, _SPARSE: 4, _HEAVY: 128}
"""These are the usual ones, by transformers' type of block."""
_GROUP_SIZES = "attention.compress_ratios"
_UNUSED_BIAS = re.compile(r"model\.layers\.(\d{1,4})\.mlp\.gate\.e_score_correction_bias")


def _config_group_sizes(model: "DeepSeekV4") -> tuple[int, ...]:
    by_kind = GROUP_SIZES | (model.compress_rates or {})
    # A GGUF tells the two kinds of block apart by their group size.
    if by_kind[_SPARSE] != INDEXED_GROUP_SIZE or by_kind[_HEAVY] == INDEXED_GROUP_SIZE:
        raise model.variant("compress_rates has these values")
    listed = [kind for ratio in model.compress_ratios or () for kind, size in GROUP_SIZES.items() if size == ratio]
    usual = [_SPARSE if layer % 2 and layer > 2 else _HEAVY for layer in range(model.layers)]
    sizes = [by_kind[kind] for kind in model.layer_types or listed or usual]
    if len(sizes) < model.layers:
        raise model.config.error(f"the type of attention is given for {len(sizes)} of {model.layers} blocks")
    return tuple(sizes[: model.layers])


def _read_group_sizes(model: "DeepSeekV4") -> tuple[int, ...]:
    # The list may go on for blocks that predict further tokens.
    sizes = tuple(model.keys.array(_GROUP_SIZES) or ())[: model.layers]
    if len(sizes) < model.layers or not all(type(each) is int and 0 <= each <= MAX_COUNT for each in sizes):
        raise model.keys.error(_GROUP_SIZES, "expected a count of tokens for each block")
    return sizes


def _config_table_layers(model: "DeepSeekV4") -> int:
    kinds = (model.mlp_layer_types or ["hash_moe"] * min(model.num_hash_layers, model.layers))[: model.layers]
    if "hash_moe" in kinds[kinds.count("hash_moe") :]:
        raise model.variant("a block routes by token id after one that does not")
    return kinds.count("hash_moe")


def _limit_in_each_block(model: "DeepSeekV4") -> list[float]:
    return [model.limit] * model.layers


class DeepSeekV4(GroupedExperts, WithIndexer):
    architecture, model_type, other_model_types = "deepseek4", "deepseek_v4", ["deepseek_ref"]
    defaults = {"vocab_size": 129280, "hidden_size": 4096, "num_hidden_layers": 43, "max_position_embeddings": 1048576}
    defaults |= {"num_attention_heads": 64, "n_routed_experts": 256, "num_experts_per_tok": 6}
    defaults |= {"moe_intermediate_size": 2048, "routed_scaling_factor": 1.5}
    inert_keys = ["expert_dtype", "topk_method", "num_nextn_predict_layers", "auto_map", "intermediate_size"]
    inert_keys += ["n_group", "first_k_dense_replace"]
    variant_keys = ["attention_bias", "mlp_bias", "compress_rate_csa", "compress_rate_hca"]
    expert_block = {
        **expert_places("routed_out", matrices=("w1", "w3", "w2")),
        **shared_expert_places("mlp.shared_experts"),
    }
    buffers = r"mtp\..*|.*inv_freq"
    # These lead from DeepSeek's names to those of transformers' modules.
    renames = {
        r"^(?=layers\.|embed\.|norm\.|hc_head_)": "model.",
        **{r"^model\.embed\.": "model.embed_tokens.", r"^head\.": "lm_head.", r"\.hc_head_": ".hc_head.hc_"},
        **{r"\.attn\.": ".self_attn.", r"\.ffn\.": ".mlp.", r"\.hc_(attn|ffn)_": r".\1_hc.", r"\.attn_sink$": ".sinks"},
        **{r"\.attn_norm\.": ".input_layernorm.", r"\.ffn_norm\.": ".post_attention_layernorm."},
        r"\.self_attn\.indexer\.(compressor\.)?": ".self_attn.compressor.indexer.",
        r"(?<!scorer)\.weights_proj\.": ".scorer.weights_proj.",
        **{
            r"(self_attn|compressor|indexer)\.norm\.": r"\1.kv_norm.",
            r"\.q_norm\.": ".q_a_norm.",
            r"\.ape$": ".position_bias",
        },
        r"\.w(q_a|q_b|kv|gate|o_a|o_b)\.": r".\1_proj.",
        r"\.gate\.bias$": ".gate.e_score_correction_bias",
        **{
            rf"shared_experts\.w{number}": f"shared_experts.{name}_proj"
            for number, name in enumerate(("gate", "down", "up"), 1)
        },
    }
    needs_own_head = True
    llamacpp_labels = {
        **{"attn_in": "hc_attn_pre", "ffn_in": "hc_ffn_pre", "final_in": "hc_head"},
        **{"resid_mid": "hc_attn_post", "resid_post": "l_last"},
        **{"q_norm": "q_norm", "q_rope": "q", "rotated_context": "kqv", "context": "attn_derope"},
        # llama.cpp has a row for each group in these, and runs the indexer only once a group has ended.
        **dict.fromkeys(("group_k_norm", "group_k_rope", "index_k_norm", "index_k_rope"), ""),
    }

    qk_rope_head_dim: Count | None = config_key(None)
    partial_rotary_factor: Positive | None = config_key(None)
    layer_types: list[_AttentionType] | None = config_key(None)
    compress_ratios: list[Literal[0, 4, 128]] | None = config_key(None)
    compress_rates: dict[str, Count] | None = config_key(None)
    mlp_layer_types: list[Literal["hash_moe", "moe"]] | None = config_key(None)
    swiglu_limit: Positive = config_key(10.0)
    num_hash_layers: SizeOrZero = config_key(3)
    num_key_value_heads: Literal[1] = config_key(1)
    n_shared_experts: Literal[1] = config_key(1)
    norm_topk_prob: Literal[True] = config_key(True)
    scoring_func: Literal["sqrtsoftplus"] = config_key("sqrtsoftplus")
    hidden_act: Literal["silu"] = config_key("silu")

    ffn_width = key()
    head_size = key("head_dim", gguf.KEY_LENGTH, default=512)
    rotated_size: Count = key(gguf=gguf.ROTATED, written=False)
    kv_heads = fixed(gguf.KV_HEADS, 1, needed=True)
    value_size = override(needed=True)
    causal = fixed(gguf.CAUSAL, True, written=False)
    window: Size = key("sliding_window", gguf.WINDOW, default=128)
    query_rank: Count = key("q_lora_rank", "attention.q_lora_rank", default=1024)
    output_groups: Count = key("o_groups", "attention.output_group_count", default=8)
    output_rank: Count = key("o_lora_rank", "attention.output_lora_rank", default=1024)
    selected = override(default=512)
    compress_rope_theta: Positive = config_key(1.6e5)
    compressed_rope: Rope = key(
        lambda model: model.config_rope("compress"),
        "attention.compress_rope_freq_base",
        read=lambda model: model.stated_rope().with_base(model.keys.get("attention.compress_rope_freq_base", Positive)),
        write=lambda model: model.compressed_rope.base,
    )
    group_sizes: tuple[int, ...] = key(_config_group_sizes, _GROUP_SIZES, read=_read_group_sizes)
    """This says, for each block, how many tokens are compressed together."""
    streams: Annotated[int, between(1, 64)] = key("hc_mult", "hyper_connection.count", default=4)
    mix_iterations: Count = key("hc_sinkhorn_iters", "hyper_connection.sinkhorn_iterations", default=20)
    mix_epsilon: NonNegative = key("hc_eps", "hyper_connection.epsilon", default=1e-6)
    usual_gating = "sqrt_softplus"
    # transformers does not group this family's experts, and neither side runs dense blocks.
    groups = override(hf=None)
    dense_layers = override(hf=None)
    gating = override(needed=True)
    expert_scale = override(needed=True)
    normalized = override(needed=True)
    table_layers: SizeOrZero = key(_config_table_layers, "hash_layer_count", zero=0, needed=True)
    """This many of the first blocks take each token's experts from a table."""
    limit: NonNegative = key(lambda model: model.swiglu_limit, "swiglu_clamp_exp", write=_limit_in_each_block)
    shared_limit: float = fixed("swiglu_clamp_shexp", lambda model: model.limit, write=_limit_in_each_block)

    def config_rope(self, kind: str = "main") -> Rope:
        """Only the blocks with compressed keys, whose `kind` is "compress", have a scaled RoPE."""
        given = self.given_rope
        if not all(isinstance(given.get(each), dict) for each in ("main", "compress")):
            usual = {"attention_factor": 1.0} if "yarn" in (given.get("rope_type"), given.get("type")) else {}
            given = {"main": {}, "compress": usual | given | {"rope_theta": self.compress_rope_theta}}
        share = self.partial_rotary_factor or (self.qk_rope_head_dim or 0) / self.head_size or 1 / 8
        rope = head_rope(self.config, given[kind], self.head_size, partial_rotary_factor=share)
        return replace(rope, adjacent=True, trailing=True)

    def stated_rope(self) -> Rope:
        # llama.cpp gives no block YaRN's magnitude.
        return replace(super().gguf_rope(), magnitude=1.0, adjacent=True, trailing=True)

    def gguf_rope(self) -> Rope:
        return self.stated_rope().unscaled()

    def rope_keys(self) -> dict[str, Plain]:
        scaled = self.compressed_rope
        keys, _ = rope_values(replace(scaled, magnitude=scaled.yarn.magnitude if scaled.yarn else 1.0))
        return keys | {gguf.ROPE_BASE: self.rope.base}

    def check(self) -> None:
        super().check()
        self.refuse(self.attention.problem, gguf.HEADS)

    def gguf_keys(self) -> dict[str, Plain]:
        return super().gguf_keys() | {"embedding_length_out": self.output_width}

    def implied_keys(self) -> dict[str, Plain]:
        # llama.cpp's converter writes the experts' width here too.
        return self.gguf_keys() | {gguf.FFN_WIDTH: self.expert_width}

    @property
    def output_width(self) -> int:
        return self.width * self.streams

    def is_idle(self, name: str) -> bool:
        found = _UNUSED_BIAS.fullmatch(name)
        return int(found[1]) < self.table_layers if found else super().is_idle(name)

    @property
    def attention(self) -> CompressedAttention:
        return CompressedAttention(**{each.name: getattr(self, each.name) for each in fields(CompressedAttention)})

    def build(self, g: Builder) -> Graph:
        norm, activation = self.norm, ClampedGlu(function="silu", limit=self.limit or None)
        mix = StreamMix(streams=self.streams, iterations=self.mix_iterations, epsilon=self.mix_epsilon)
        streams = g.step("embed_streams", Columns(chosen=tuple(range(self.width)) * self.streams), g.embed())
        table = {"": (self.vocab_size, self.experts_used)}
        named = {layer: g.step(role, Lookup(), TOKENS, weights=table) for layer, role in self.table_roles().items()}
        for layer in g.blocks():
            x, shares = read_streams(g, "attn", streams, mix, norm)
            output = compressed_attention(
                g, g.norm("attn_norm", x, norm), self.attention, self.group_sizes[layer], norm
            )
            streams = write_streams(g, "attn", streams, output, shares)
            x, shares = read_streams(g, "ffn", streams, mix, norm)
            output = experts(g, g.norm("ffn_norm", x, norm), self.experts, activation, named.get(layer))
            streams = write_streams(g, "ffn", streams, output, shares)
        return g.finish(read_streams(g, "final", streams, mix, norm, writes=False)[0], norm)

    def table_roles(self) -> dict[int, str]:
        return {layer: f"embed_experts_{layer}" for layer in range(min(self.table_layers, self.layers))}

    def places(self, layer: int | None) -> Places:
        if layer is None:
            tables = {
                role: (Place(f"model.layers.{each}.mlp.gate.tid2eid", suffix=False), f"blk.{each}.ffn_gate_tid2eid")
                for each, role in self.table_roles().items()
            }
            return {**OUTSIDE, **tables, **_mix_places("final", "model.hc_head.hc_", "output_hc")}
        low = self.output_groups * self.output_rank, self.heads * self.head_size // self.output_groups
        return {
            **{**NORMS, **_mix_places("attn", "attn_hc.", "hc_attn"), **_mix_places("ffn", "ffn_hc.", "hc_ffn")},
            "q_low": ("self_attn.q_a_proj", "attn_q_a"),
            "q_low_norm": ("self_attn.q_a_norm", "attn_q_a_norm"),
            "q": ("self_attn.q_b_proj", "attn_q_b"),
            "k": ("self_attn.kv_proj", "attn_kv"),
            "k_norm": ("self_attn.kv_norm", "attn_kv_a_norm"),
            **_compressor_places("group", "self_attn.compressor", "attn_compressor"),
            **_compressor_places("index", "self_attn.compressor.indexer", "indexer_compressor"),
            "index_q": ("self_attn.compressor.indexer.q_b_proj", "indexer.attn_q_b"),
            "index_weights": ("self_attn.compressor.indexer.scorer.weights_proj", Place("indexer.proj", float32=True)),
            "rotated_context": (Place("self_attn.sinks", suffix=False), "attn_sinks"),
            "attn_low": (Place("self_attn.o_a_proj", shape=low), Place("attn_output_a", shape=low)),
            "attn_out": ("self_attn.o_b_proj", "attn_output_b"),
            **self.expert_block,
        }

    @staticmethod
    def tiny(sizes: TinySizes) -> dict[str, Any]:
        return {
            **{**sizes.experts, "n_routed_experts": 12, "num_hash_layers": 1, "swiglu_limit": 1.5},
            **{"num_hidden_layers": 4, "compress_ratios": [0, 4, 128, 4], "sliding_window": sizes.window},
            **{"head_dim": 64, "qk_rope_head_dim": sizes.state_size, "rope_parameters": sizes.yarn},
            **{"num_key_value_heads": 1, "q_lora_rank": 32, "o_groups": 2, "o_lora_rank": 32},
            # With few heads, groups would tie at a score of zero, and each engine breaks a tie in its own way.
            **{"index_n_heads": 32, "index_head_dim": 128, "index_topk": sizes.experts_used + 1},
        }


def _mix_places(prefix: str, source: str, stored: str) -> Places:
    names = {"mix_logits": "fn", "mix": "base", "mix.scale": "scale"}
    return {
        f"{prefix}_{role}": (Place(source + name, suffix=False), Place(f"{stored}_{name}", float32=True))
        for role, name in names.items()
    }


def _compressor_places(prefix: str, source: str, stored: str) -> Places:
    return {
        f"{prefix}_values": (f"{source}.kv_proj", f"{stored}_kv"),
        f"{prefix}_logits": (f"{source}.gate_proj", f"{stored}_gate"),
        f"{prefix}_k": (Place(f"{source}.position_bias", suffix=False), Place(f"{stored}_ape", float32=True)),
        f"{prefix}_k_norm": (f"{source}.kv_norm", f"{stored}_norm"),
    }
