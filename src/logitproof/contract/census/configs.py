"""The config of each architecture in the census."""

import re
from typing import Any

import transformers

from logitproof.contract.census.shrinking import shrunk
from logitproof.contract.pairs.sources import CONFIGS

_SECTIONS = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [4, 6, 6]}
_HALF_SECTIONS = _SECTIONS | {"partial_rotary_factor": 0.5, "mrope_section": [2, 3, 3]}
_HUNYUAN_ROPE = {"alpha": 1000.0, "factor": 1.0, "mrope_section": [4] * 4}
_INTERLEAVED = {"mrope_interleaved": True, "mrope_section": [6, 5, 5]}
_HYBRID = ["linear_attention", "full_attention", "linear_attention"]
_WINDOWED = ["full_attention", "sliding_attention", "sliding_attention"]
_KIMI_ATTENTION = {"head_dim": 32, "num_heads": 4, "short_conv_kernel_size": 4}
_SAME_HEADS = {"swa_num_attention_heads": 4, "swa_num_key_value_heads": 4, "swa_v_head_dim": 32}
_SPARSE = {"num_index_heads": 2, "index_dim": 32, "topk_blocks": 3, "block_size": 4, "local_block": 1}
# These are keys that published configs have and the defaults lack, by a pattern for the `model_type`.
_PUBLISHED: dict[str, dict[str, Any]] = {
    "deepseek_v32?|glm4_moe_lite|glm_moe_dsa|dots.*|exaone_moe|minimax_m.*|mimo_v2_flash": {"scoring_func": "sigmoid"},
    "glm4_moe_lite|kimi_linear": {"first_k_dense_replace": 1},
    "afmoe": {"mup_enabled": True, "route_norm": True},
    "bamba": {"attn_layer_indices": [1], "attn_rotary_emb": 16},
    "bitnet": {"tie_word_embeddings": True},
    "chameleon": {"vocabulary_map": {"<image>": 3}},
    "cohere2": {"rotary_pct": 1.0},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 3.0}},
    "dots3_note_text": _SAME_HEADS
    | {"swa_q_lora_rank": 32, "swa_kv_lora_rank": 64, "swa_qk_nope_head_dim": 48, "swa_qk_rope_head_dim": 16}
    | {"swa_head_dim": 64, "sliding_window_size": 12, "first_k_dense_replace": 1, "apply_mla_qkv_lora_rescale": True},
    "ernie4_5_moe": {"intermediate_size": 256, "moe_layer_end_index": 2},
    "eurobert": {"classifier_pooling": "mean"},
    "falcon": {"ffn_hidden_size": 512, "num_kv_heads": 1},
    "falcon_h1": {"head_dim": 32, "mamba_rms_norm": True, "mamba_norm_before_gate": False},
    "gemma3n_text": {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 256, "laurel_rank": 64}
    | {"intermediate_size": 192, "activation_sparsity_pattern": [0.95] * 5},
    "gemma4_text|gemma4_unified_text": {"pad_token_id": 0},
    "glm4v_text|glm4v_moe_text": {"rope_parameters": _HALF_SECTIONS},
    "glm5_next_text": {"linear_attn_config": _KIMI_ATTENTION | {"gate_lower_bound": -5.0}}
    | {"index_kpool": 4, "mla_use_nope": True, "first_k_dense_replace": 3, "scoring_func": "sigmoid"},
    "gpt2": {"n_ctx": 512},
    "granitemoehybrid": {"layer_types": _HYBRID, "position_embedding_type": "nope"},
    "granitemoeshared": {"shared_intermediate_size": 64},
    "hunyuan_v1_moe": {"num_experts": 8, "moe_topk": [2] * 3, "moe_intermediate_size": [192] * 3}
    | {"num_shared_expert": [1] * 3},
    "hunyuan_vl_text": {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, **_HUNYUAN_ROPE}},
    "kimi_linear": {"linear_attn_config": _KIMI_ATTENTION | {"full_attn_layers": [5], "kda_layers": [1, 2, 3, 4]}}
    | {"moe_router_activation_func": "sigmoid"},
    "laguna|mellum": {"layer_types": _WINDOWED},
    "lfm2|lfm2_moe": {"layer_types": ["conv", "full_attention", "conv"], "block_auto_adjust_ff_dim": False},
    "llama4_text": {"attention_chunk_size": 8192, "floor_scale": 8192},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": _SAME_HEADS
    | {"swa_head_dim": 32, "topk_method": "noaux_tc", "hybrid_layer_pattern": [0, 1, 1]}
    | {"routed_scaling_factor": 1.0},
    "minimax_m2": {"rotary_dim": 16},
    "minimax_m3_vl_text": {"n_shared_experts": 1, "moe_layer_freq": [0, 1, 1], "intermediate_size": 64}
    | {"rope_parameters": {"rope_type": "default", "rope_theta": 5e6, "partial_rotary_factor": 0.5}}
    | {"sparse_attention_config": {f"sparse_{key}": x for key, x in (_SPARSE | {"attention_freq": [0, 1, 1]}).items()}},
    "modernbert": {"layer_norm_eps": 1e-5, "global_attn_every_n_layers": 3},
    "phi": {"intermediate_size": 512},
    "qwen2_vl_text|qwen2_5_vl_text|paddleocr_vl_text|glm_ocr_text": {"rope_parameters": _SECTIONS},
    "qwen3_(vl|vl_moe|omni_moe)_text": {"rope_parameters": _SECTIONS | _INTERLEAVED},
    "qwen3_5_text|qwen3_5_moe_text": {"rope_parameters": _HALF_SECTIONS | _INTERLEAVED | {"mrope_section": [3, 3, 2]}},
    "qwen3_moe": {"norm_topk_prob": True},
    # transformers tells by their shape which way the experts are stored, so they must not be square.
    "qwen3_vl_moe_text": {"moe_intermediate_size": 96},
    "qwen3_omni_moe": {"enable_audio_output": False},
    # Published models add an image's features to only their first few blocks.
    "qwen3_(vl|vl_moe|omni_moe)_vision.*": {"deepstack_visual_indexes": [0]},
    "roberta|xlm-roberta|camembert": {"pad_token_id": 1},
    "starcoder2": {"sliding_window": 12},
    "step3p5": {"num_hidden_layers": 3, "layer_types": _WINDOWED, "sliding_window": 12, "moe_layers_enum": "1,2"}
    | {"num_attention_groups": 2, "partial_rotary_factors": [0.5, 1.0, 1.0], "moe_num_experts": 8, "moe_top_k": 2}
    | {"norm_expert_weight": True},
    "gemma4_unified_text": {"moe_intermediate_size": None},
    "t5": {"decoder_start_token_id": 0},
}
# The sizes of these depend on each other in ways that no key's name tells, so they are those of the converter's pairs.
_FROM_PAIRS = {
    "deepseek_v4": "deepseek4",
    "gemma4_text": "gemma4",
    "gemma4_unified_text": "gemma4-unified",
    "nemotron_h": "nemotron-h-moe",
    "qwen4_exp_text": "qwen4_exp_text",
}


def census_config(architecture: str) -> dict[str, Any]:
    defaults = getattr(transformers, architecture).config_class()
    config = _completed({"model_type": defaults.model_type, **shrunk(defaults)})
    if architecture.endswith("ForSequenceClassification"):
        config["id2label"] = {0: "LABEL_0"}
    if architecture == "Gemma3TextModel":
        # The converter takes this class for EmbeddingGemma.
        config["use_bidirectional_attention"] = True
    return config | {"architectures": [architecture]}


def _completed(config: dict[str, Any]) -> dict[str, Any]:
    model_type = config.get("model_type", "")
    if model_type in _FROM_PAIRS:
        config = CONFIGS[_FROM_PAIRS[model_type]]
    completed = {key: _completed(value) if isinstance(value, dict) else value for key, value in config.items()}
    for pattern, keys in _PUBLISHED.items():
        if re.fullmatch(pattern, model_type):
            completed |= keys
    return completed
