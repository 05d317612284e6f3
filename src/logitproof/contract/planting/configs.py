"""A small config of each native family, with sizes drawn from a seed."""

from random import Random
from typing import Any

CONTEXT = 96
VOCABULARY = 512
_EPSILON_KEYS = {
    **dict.fromkeys(("lfm2", "lfm2_moe"), "norm_eps"),
    **dict.fromkeys(("bert", "nomic_bert", "gpt_neox"), "layer_norm_eps"),
    "nemotron_h": "layer_norm_epsilon",
}


def random_config(model_type: str, random: Random, wide: bool = False) -> dict[str, Any]:
    """`wide` makes every row a multiple of 256, which K-quants need."""
    width = 256 if wide else random.choice([64, 96, 128])
    heads, kv_heads = random.choice([(6, 2), (6, 3)] if width == 96 else [(4, 2), (8, 2)])
    head_size, window = width // heads, random.randint(5, 20)
    theta = random.choice([1e4, 5e4, 5e5])
    original = {"original_max_position_embeddings": CONTEXT // 4}
    yarn = {"rope_type": "yarn", "factor": 4.0, **original}
    llama3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **original}
    own_heads = {"head_dim": 2 * head_size}
    gemma = {**own_heads, "query_pre_attn_scalar": 2 * head_size, "sliding_window": window}
    pairs = head_size // 4
    latent = {
        **{"kv_lora_rank": 64, "qk_nope_head_dim": 32, "qk_rope_head_dim": head_size, "v_head_dim": 48},
        **{"first_k_dense_replace": 1, "n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 32},
        "rope_parameters": yarn | {"mscale": 0.707, "mscale_all_dim": 0.707},
        # transformers has no other choice for these two.
        **{"num_key_value_heads": heads, "rms_norm_eps": 1e-6},
    }
    by_family: dict[str, dict[str, Any]] = {
        "llama": {"rope_parameters": llama3, "attention_bias": True},
        "mistral": {"rope_parameters": {"rope_type": "linear", "factor": 2.0}, "sliding_window": None, **own_heads},
        "mixtral": {"num_local_experts": 11, "num_experts_per_tok": 2},
        "qwen2": {"tie_word_embeddings": True},
        "qwen3": {"rope_parameters": yarn, **own_heads},
        "qwen3_moe": {"num_experts": 12, "num_experts_per_tok": 3, "norm_topk_prob": True, "head_dim": head_size},
        # So short an original context that every prompt is long, by llama.cpp's rule and by transformers'.
        "phi3": {
            "original_max_position_embeddings": 4,
            "rope_parameters": {
                "rope_type": "longrope",
                "partial_rotary_factor": 0.5,
                "short_factor": [1 + pair / 10 for pair in range(pairs)],
                "long_factor": [1.5 + pair for pair in range(pairs)],
            },
        },
        "gemma2": {**gemma, "attn_logit_softcapping": 5.0, "final_logit_softcapping": 8.0},
        "gemma3_text": {**gemma, "num_hidden_layers": 6},
        "gpt2": {"activation_function": "gelu_new"},
        "lfm2": {
            "num_hidden_layers": 3,
            "layer_types": ["conv", "full_attention", "conv"],
            "conv_L_cache": 3 + heads % 4,
            "block_multiple_of": 32,
        },
        "deepseek_v3": {**latent, "q_lora_rank": 32, "n_group": 3, "topk_group": 2, "routed_scaling_factor": 2.5},
        "glm4_moe_lite": {**latent, "q_lora_rank": 32, "routed_scaling_factor": 1.8, "rope_parameters": {}},
        "deepseek_v2": {**latent, "q_lora_rank": None, "n_shared_experts": 2},
    }
    ffn_width = 256 if wide else random.choice([64, 96])
    config: dict[str, Any] = {
        "model_type": model_type,
        "vocab_size": VOCABULARY,
        "hidden_size": width,
        "moe_intermediate_size" if model_type == "qwen3_moe" else "intermediate_size": ffn_width,
        "num_hidden_layers": random.randint(2, 4),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": CONTEXT,
        "rms_norm_eps": random.choice([1e-5, 1e-6]),
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id")),
    }
    config |= by_family.get(model_type) or _later_family(model_type, random, config, window, yarn)
    rope = {"rope_type": "default", "rope_theta": theta} | config.get("rope_parameters", {})
    if model_type == "gpt2":
        others = {"intermediate_size": "n_inner", "rms_norm_eps": "layer_norm_epsilon"}
        return {others.get(key, key): value for key, value in config.items() if key != "num_key_value_heads"}
    config[_EPSILON_KEYS.get(model_type, "rms_norm_eps")] = config.pop("rms_norm_eps")
    if model_type in ("bert", "nomic_bert", "gpt_neox"):
        del config["num_key_value_heads"]
    if model_type == "deepseek_v4":
        del config["intermediate_size"]
    if model_type in ("bert", "nemotron_h"):
        return config
    if model_type.startswith("gemma4"):
        still = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
        return config | {"rope_parameters": {"full_attention": still, "sliding_attention": rope}}
    if model_type == "olmo3":
        return config | {"rope_parameters": {"full_attention": rope | yarn, "sliding_attention": rope}}
    if model_type == "gemma3_text":
        scaled = {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6}
        return config | {"rope_parameters": {"full_attention": scaled, "sliding_attention": rope}}
    return config | {"rope_parameters": rope}


def _later_family(
    model_type: str, random: Random, sizes: dict[str, Any], window: int, yarn: dict[str, Any]
) -> dict[str, Any]:
    """The keys of a family that draws sizes of its own. `sizes` are those that every family has."""
    width, head_size = sizes["hidden_size"], sizes["hidden_size"] // sizes["num_attention_heads"]
    key_heads, state = random.choice([1, 2, 4]), random.choice([16, 32])
    used, units, layers = random.randint(2, 3), random.choice([32, 64]), random.randint(4, 5)
    experts = {"num_experts_per_tok": used, "moe_intermediate_size": units}
    grouped = {**experts, "n_routed_experts": 12, "n_group": 3, "topk_group": 2, "routed_scaling_factor": 1.5}
    local_experts = {"num_local_experts": 11, "num_experts_per_tok": used}
    delta_net = {
        **{"linear_num_key_heads": max(key_heads, 2), "linear_num_value_heads": max(key_heads, 2) * used},
        **{
            "linear_key_head_dim": state,
            "linear_value_head_dim": state,
            "linear_conv_kernel_dim": random.randint(3, 5),
        },
        **{"num_hidden_layers": layers, "head_dim": 32, "rms_norm_eps": 1e-6},
        "rope_parameters": {"partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2], "mrope_interleaved": True},
    }
    granite = {
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.6,
        "attention_multiplier": 0.2,
        "logits_scaling": 2.0,
    }
    gemma4 = {
        **{"head_dim": 16, "global_head_dim": 32, "sliding_window": window, "final_logit_softcapping": 8.0},
        **{"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2},
    }
    shares_keys = {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
    layer_inputs = {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCABULARY}
    gemma4_experts = {
        "enable_moe_block": True,
        "num_experts": 11,
        "top_k_experts": used,
        "moe_intermediate_size": units,
    }
    growth = {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}
    by_family: dict[str, dict[str, Any]] = {
        "qwen3_5_text": delta_net,
        "qwen3_5_moe_text": {**delta_net, **experts, "num_experts": 11, "shared_expert_intermediate_size": 96},
        "gemma4_text": {**gemma4, **shares_keys, **layer_inputs, **gemma4_experts},
        "gemma4_unified_text": {**gemma4, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
        "gpt_oss": {
            **local_experts,
            "head_dim": 16,
            "sliding_window": window,
            "rope_parameters": yarn | {"truncate": True},
        },
        "glm4_moe": {**grouped, "head_dim": 32, "attention_bias": True, "use_qk_norm": used == 3},
        "ministral3": {"head_dim": 2 * head_size, "rope_parameters": yarn | growth},
        "smollm3": {"num_hidden_layers": layers},
        "olmo2": {},
        "olmo3": {"num_hidden_layers": layers, "sliding_window": window},
        "nemotron_h": {
            **grouped,
            "layers_block_type": ["linear_attention", "moe", "full_attention", "moe", "linear_attention"][:layers],
            **{"num_hidden_layers": layers, "head_dim": head_size, "moe_shared_expert_intermediate_size": 96},
            **{"mamba_num_heads": 8, "mamba_head_dim": 16, "n_groups": key_heads, "ssm_state_size": state},
            **{"moe_latent_size": 32 if used == 3 else None, "chunk_size": 16},
        },
        "lfm2_moe": {
            **{**experts, "num_experts": 11, "num_dense_layers": 1},
            **{"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]},
        },
        "granite": granite,
        "granitemoe": {**granite, **local_experts},
        "granitemoeshared": {**granite, **local_experts, "shared_intermediate_size": units},
        "granitemoehybrid": {
            **{**granite, **local_experts, "shared_intermediate_size": units},
            **{"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]},
            **{
                "mamba_n_heads": width // 8,
                "mamba_n_groups": key_heads,
                "mamba_d_state": state,
                "mamba_chunk_size": 16,
            },
        },
        "deepseek_v4": {
            **{**experts, "n_routed_experts": 12, "num_hash_layers": 1, "swiglu_limit": 1.5, "sliding_window": window},
            **{"num_hidden_layers": 4, "compress_ratios": [0, 4, 128, 4], "num_key_value_heads": 1},
            **{"head_dim": 64, "qk_rope_head_dim": state, "q_lora_rank": 32, "o_groups": 2, "o_lora_rank": 32},
            # With few heads, groups would tie at a score of zero, and each engine breaks a tie in its own way.
            **{"index_n_heads": 32, "index_head_dim": 128, "index_topk": used + 1, "rope_parameters": yarn},
        },
        "gpt_neox": {"hidden_act": "gelu_pytorch_tanh", "rope_parameters": {"partial_rotary_factor": 0.5}},
        "bert": {"hidden_act": "gelu_pytorch_tanh", "pad_token_id": 1},
        "nomic_bert": {"pad_token_id": 1},
    }
    return by_family[model_type]
