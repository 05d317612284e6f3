"""GPT-NeoX and Pythia: GPT-2's block with RoPE on a part of each head, and usually attention beside the FFN."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from logitproof.families.config_keys import Count, Epsilon, Positive, Size, unread_keys, validated_keys
from logitproof.families.family import GGUFValues, Places
from logitproof.families.gguf_keys import ArchitectureKeys
from logitproof.families.layer_norm import LayerNormed, LayerNormedConfig, LayerNormedFamily, with_rope
from logitproof.families.places import NORMS, OUTSIDE
from logitproof.families.rope_config import ROPE_KEYS, given_rope, head_rope
from logitproof.families.tensor_map import Place

_PARALLEL = "use_parallel_residual"


class _NeoXConfig(LayerNormedConfig):
    vocab_size: Size = 50432
    hidden_size: Size = 6144
    num_hidden_layers: Count = 44
    num_attention_heads: Count = 64
    intermediate_size: Size = 24576
    hidden_act: str = "gelu"
    max_position_embeddings: Size = 2048
    layer_norm_eps: Epsilon = 1e-5
    tie_word_embeddings: bool = False
    use_parallel_residual: bool = True
    attention_bias: bool = True
    rotary_emb_base: Positive = 1e4
    rotary_pct: Positive = 0.25


class NeoXFamily(LayerNormedFamily):
    def read_config(self, values: Mapping[str, Any], path: Path) -> tuple[LayerNormed, tuple[str, ...]]:
        config = validated_keys(_NeoXConfig, values, path)
        settings = config.settings(path, parallel=config.use_parallel_residual)
        older = {"rope_theta": config.rotary_emb_base, "partial_rotary_factor": config.rotary_pct}
        older["max_position_embeddings"] = settings.context_length
        rope = head_rope(given_rope(values), older, path, settings.width // settings.heads)
        biased = settings.biased if config.attention_bias else frozenset({"up", "ffn_out"})
        known = {*_NeoXConfig.model_fields, *ROPE_KEYS, "partial_rotary_factor", "is_decoder"}
        return replace(settings, rope=rope, biased=biased), unread_keys(values, path, known)

    def read_keys(self, keys: ArchitectureKeys) -> LayerNormed:
        return replace(with_rope(super().read_keys(keys), keys), parallel=keys.flag(_PARALLEL, True))

    def gguf_values(self, settings: LayerNormed) -> GGUFValues:
        return super().gguf_values(settings)[0] | {_PARALLEL: settings.parallel}, {}

    def places(self, settings: LayerNormed, layer: int | None) -> Places:
        if layer is None:
            embed, norm = ("gpt_neox.embed_in", "token_embd"), ("gpt_neox.final_layer_norm", "output_norm")
            return {**OUTSIDE, "embed": embed, "final_norm": norm}
        return {
            **NORMS,
            **dict.fromkeys("qkv", (Place("attention.query_key_value", groups=settings.heads), "attn_qkv")),
            "attn_out": ("attention.dense", "attn_output"),
            "up": ("mlp.dense_h_to_4h", "ffn_up"),
            "ffn_out": ("mlp.dense_4h_to_h", "ffn_down"),
        }


GPT_NEOX = NeoXFamily(
    architecture="gptneox",
    model_type="gpt_neox",
    blocks="gpt_neox.layers",
    needed_keys=(_PARALLEL,),
    buffers=r".*\.attention\.(masked_)?bias|.*\.rotary_emb\.inv_freq",
    renames={r"^embed_out\.": "lm_head."},
    needs_own_head=True,
    llamacpp_labels={"block_out": ""},
)
