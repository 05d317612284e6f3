"""Shrinks transformers' default config of any architecture, by the names of its keys."""

import re
from dataclasses import fields
from typing import Any

import transformers

from logitproof.families.tiny import VOCABULARY

_WIDTH, _HEADS, _HEAD_SIZE, _FEWEST_LAYERS = 128, 4, 32, 3
_END_OF_TURN = 2
_LAYERS = "num_hidden_layers|n_layers?|num_(decoder_)?layers|depth|encoder_layers"
# The first pattern that matches a whole key gives its value. Rows are multiples of 32, so that they can be quantized.
_SIZES: dict[str, Any] = {
    # The tokenizer has eight tokens fewer than `VOCABULARY`, and some converters drop spare rows but not their tokens.
    "vocab_size(_per_layer_input)?": VOCABULARY - 8,
    "(out_|projection_|output_)?hidden_size|n_embd|d_model|dim|embed_dim|output_dim|projection_dim": _WIDTH,
    "(moe|.*shared?)_.*(intermediate_size|expert_dim)|shared_intermediate_size|moe_intermediate_size": 64,
    ".*intermediate_size.*|ffn_hidden_size|hidden_dim|d_ff|.*ffn_dim": 192,
    "num_(sliding_)?attention_heads|n_heads?|num_heads|encoder_attention_heads": _HEADS,
    # With few heads an indexer's keys would tie at a score of zero, and llama.cpp turns 64 values at a time.
    "index_n_heads": 16,
    "index_head_dim": 64,
    "linear_num_(value_)?heads": _HEADS,
    "linear_num_key_heads|n_groups": 2,
    "qk_rope_head_dim|rotary_dim": _HEAD_SIZE // 2,
    "(?!qk_head_dim).*head_dim|d_kv|query_pre_attn_scalar|mamba_d_head": _HEAD_SIZE,
    "mamba_n(um)?_heads": 2 * _WIDTH // _HEAD_SIZE,
    "mamba_d_ssm": 2 * _WIDTH,
    ".*_rank|.*lowrank|hidden_size_per_layer_input": 32,
    "(ssm_)?state_size|mamba_d_state|(mamba_)?chunk_size": 16,
    "(moe_)?num_(local_)?experts|n_routed_experts": 8,
    "num_experts_per_tok(en)?|moe_k|moe_top_?k": 2,
    "n_group": 2,
    "base_channels": 32,
    "topk_group|first_k_dense_replace|num_dense_layers|(n|num)_shared_experts": 1,
    "max_position_embeddings|n_positions|max_seq_len|model_max_length": 512,
    # These must be shorter than the prompts.
    "sliding_window|local_attention|attention_chunk_size|index_topk|floor_scale": 12,
    "attn_layer_period": 3,
    "attn_layer_offset": 1,
}
# A default of None or 0 turns most features off, but these have no working default.
_NEEDED = "head_dim|n_routed_experts|n_shared_experts|num_experts_per_tok"
# A multiplier of one could be lost unnoticed.
_MULTIPLIERS: dict[str, float] = {
    "attention_multiplier": 0.125,
    "(routed|moe_routed|moe_router)_scaling_factor|route_scale|logits_scaling|.*_multiplier": 1.25,
}


def shrunk(defaults: transformers.PreTrainedConfig) -> dict[str, Any]:
    """Returns the keys that make the model small. transformers derives the others, such as each block's kind, anew."""
    types = {each.name: str(each.type) for each in fields(defaults)}
    values = {key: vars(defaults).get(defaults.attribute_map.get(key, key)) for key in types}
    config: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, transformers.PreTrainedConfig):
            config[key] = shrunk(value) | ({"model_type": value.model_type} if value.model_type else {})
        elif re.fullmatch(_LAYERS, key):
            config[key] = _layers_with_every_kind(values, value)
        elif re.fullmatch("(bos|eos|pad|cls|sep|eod)_token_id", key):
            config[key] = None if "None" in types[key] else _END_OF_TURN
        elif key == "num_nextn_predict_layers":
            config[key] = 0
        elif re.fullmatch("num_key_value_heads|num_kv_heads", key):
            config[key] = _HEADS if value in (None, values.get("num_attention_heads")) else _HEADS // 2
        elif value == 1.0 and isinstance(value, float):
            config |= _first_match(_MULTIPLIERS, key)
        elif (type(value) is int and value > 1) or (value is None and re.fullmatch(_NEEDED, key)):
            config |= _first_match(_SIZES, key)
    return config


def _first_match(table: dict[str, Any], key: str) -> dict[str, Any]:
    return next(({key: value} for pattern, value in table.items() if re.fullmatch(pattern, key)), {})


def _layers_with_every_kind(values: dict[str, Any], layers: int) -> int:
    """Counts the blocks up to the first of the rarest kind, according to the lists that have an entry for each."""
    kinds = [each for key, each in values.items() if key.endswith("types") and isinstance(each, list)]
    return max([_FEWEST_LAYERS, *(each.index(kind) + 1 for each in kinds if len(each) == layers for kind in each)])
