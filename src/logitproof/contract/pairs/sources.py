"""The checkpoint of each pair."""

import copy
from pathlib import Path
from typing import Any

from logitproof.contract.planting import checkpoints
from logitproof.formats.files import read_json_object, write_json

_TOKENS = {"vocab_size": checkpoints.VOCABULARY, **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
_GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8}
_DEEPSEEK = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 32,
    "num_experts_per_tok": 2,
}


def _decoder(model_type: str, rope: dict[str, Any] | None = None, /, **settings: Any) -> dict[str, Any]:
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "max_position_embeddings": 512}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    rotation = {"rope_type": "default", "rope_theta": 5e4} | (rope or {})
    return {"model_type": model_type, **sizes, **heads, "rope_parameters": rotation, **settings}


CONFIGS: dict[str, dict[str, Any]] = {
    "llama": _decoder("llama", rms_norm_eps=1e-5),
    "llama3-rope": _decoder("llama", {"rope_type": "llama3", **_LLAMA3}, tie_word_embeddings=True),
    "mixtral": _decoder("mixtral", intermediate_size=32, num_local_experts=4),
    "qwen2": _decoder("qwen2", tie_word_embeddings=True),
    "qwen3": _decoder("qwen3", head_dim=32),
    "qwen3-yarn": _decoder("qwen3", _YARN, head_dim=32),
    # With more than ten experts, sorting their names would put them in the wrong order.
    "qwen3moe": _decoder(
        "qwen3_moe", head_dim=16, moe_intermediate_size=32, num_experts=12, num_experts_per_tok=3, norm_topk_prob=True
    ),
    "phi3": _decoder("phi3", partial_rotary_factor=0.75, original_max_position_embeddings=512),
    "phi3-window": _decoder("phi3", sliding_window=12, original_max_position_embeddings=512),
    "gemma2": _decoder(
        "gemma2", {"rope_theta": 1e4}, **_GEMMA, attn_logit_softcapping=4.0, final_logit_softcapping=6.0
    ),
    # The converter would cut the embedding's spare rows but not their tokens, so this one has none.
    "gemma3": _decoder("gemma3_text", **_GEMMA, num_hidden_layers=6, rope_parameters=None, vocab_size=504),
    "granite": _decoder(
        "granite", embedding_multiplier=3.0, residual_multiplier=0.5, attention_multiplier=0.125, logits_scaling=2.0
    ),
    "olmo2": _decoder("olmo2"),
    "qwen35": _decoder(
        "qwen3_5_text",
        {"mrope_interleaved": True, "mrope_section": [3, 3, 2], "partial_rotary_factor": 0.5},
        num_hidden_layers=4,
        head_dim=32,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=16,
        linear_value_head_dim=16,
    ),
    # The converter needs `n_ctx` here and `scoring_func` below, which transformers does not write by itself.
    "gpt2": {"model_type": "gpt2", "n_embd": 64, "n_head": 4, "n_layer": 2, "n_positions": 512, "n_ctx": 512},
    "lfm2": _decoder("lfm2", layer_types=["conv", "full_attention", "conv"], block_auto_adjust_ff_dim=False),
    "deepseek2": _decoder(
        "deepseek_v3",
        _YARN | {"beta_fast": 32, "beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 1.0},
        **_DEEPSEEK,
        q_lora_rank=32,
        n_routed_experts=8,
        n_shared_experts=1,
        n_group=2,
        topk_group=1,
        routed_scaling_factor=1.5,
        scoring_func="sigmoid",
        num_nextn_predict_layers=0,
    ),
    # llama.cpp takes a Q that is not low-rank only from a model with as many blocks as a published one.
    "deepseek2-lite": _decoder(
        "deepseek_v2", **_DEEPSEEK, q_lora_rank=None, n_routed_experts=4, n_shared_experts=2, num_hidden_layers=26
    ),
}


def write_source(folder: Path, config: dict[str, Any]) -> Path:
    # transformers writes into the RoPE settings that it is given.
    checkpoints.write_checkpoint(folder, _TOKENS | copy.deepcopy(config), seed=0)
    # Every pair has the same byte-level vocabulary, to which transformers must add none of its family's tokens.
    (folder / "tokenizer.model").unlink(missing_ok=True)
    checkpoints.write_tokenizer(folder, with_sentencepiece=False)
    settings = folder / "tokenizer_config.json"
    plain = {"tokenizer_class": "TokenizersBackend", "unk_token": None, "pad_token": None}
    write_json(settings, read_json_object(settings) | plain)
    return folder
