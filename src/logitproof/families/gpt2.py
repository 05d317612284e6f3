"""GPT-2: LayerNorm, learned positions, an ungated FFN, and biases everywhere."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from logitproof.families.config_keys import Count, Epsilon, Size, unread_keys, validated_keys
from logitproof.families.family import Places
from logitproof.families.layer_norm import LayerNormed, LayerNormedConfig, LayerNormedFamily
from logitproof.families.tensor_map import Place

_USUAL_NAMES = {
    **{"n_embd": "hidden_size", "n_positions": "max_position_embeddings", "n_inner": "intermediate_size"},
    **{"n_head": "num_attention_heads", "n_layer": "num_hidden_layers"},
    **{"activation_function": "hidden_act", "layer_norm_epsilon": "layer_norm_eps"},
}
# transformers takes these under either name, and the others only under GPT-2's own.
_EITHER_WAY = ("hidden_size", "max_position_embeddings", "num_attention_heads", "num_hidden_layers")
_INERT_KEYS = (
    *("n_ctx", "reorder_and_upcast_attn", "task_specific_params"),
    *("summary_type", "summary_use_proj", "summary_activation", "summary_proj_to_labels"),
)


class _Gpt2Config(LayerNormedConfig):
    vocab_size: Size = 50257
    max_position_embeddings: Size = 1024
    hidden_size: Size = 768
    num_hidden_layers: Count = 12
    num_attention_heads: Count = 12
    intermediate_size: Size | None = None
    hidden_act: str = "gelu_new"
    layer_norm_eps: Epsilon = 1e-5
    tie_word_embeddings: bool = True
    scale_attn_weights: Literal[True] = True
    scale_attn_by_inverse_layer_idx: Literal[False] = False


class Gpt2Family(LayerNormedFamily):
    def read_config(self, values: Mapping[str, Any], path: Path) -> tuple[LayerNormed, tuple[str, ...]]:
        read = {*_Gpt2Config.model_fields} - {*_USUAL_NAMES.values()} | {*_EITHER_WAY}
        renamed = {usual: values[own] for own, usual in _USUAL_NAMES.items() if own in values}
        config = validated_keys(_Gpt2Config, renamed | {key: values[key] for key in read & values.keys()}, path)
        return config.settings(path), unread_keys(values, path, {*read, *_USUAL_NAMES, *_INERT_KEYS})

    def places(self, settings: LayerNormed, layer: int | None) -> Places:
        if layer is None:
            return {
                "embed": ("transformer.wte", "token_embd"),
                "embed.positions": ("transformer.wpe", Place("position_embd", float32=True)),
                "final_norm": ("transformer.ln_f", "output_norm"),
                "logits": ("lm_head", "output"),
            }
        return {
            "attn_norm": ("ln_1", "attn_norm"),
            **dict.fromkeys("qkv", (Place("attn.c_attn", by_column=True), "attn_qkv")),
            "attn_out": (Place("attn.c_proj", by_column=True), "attn_output"),
            "ffn_norm": ("ln_2", "ffn_norm"),
            "up": (Place("mlp.c_fc", by_column=True), "ffn_up"),
            "ffn_out": (Place("mlp.c_proj", by_column=True), "ffn_down"),
        }


GPT2 = Gpt2Family(
    architecture="gpt2",
    model_type="gpt2",
    blocks="transformer.h",
    buffers=r".*\.attn\.(masked_)?bias",
    llamacpp_labels={"embed": "inpL"},
)
