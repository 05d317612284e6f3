"""The checkpoint of each pair."""

import re
from pathlib import Path
from random import Random
from typing import Any

import safetensors.torch
import torch

from logitproof.contract.pairs.prediction_blocks import add_prediction_block
from logitproof.contract.planting import checkpoints
from logitproof.contract.planting.configs import random_config
from logitproof.families import MODEL_TYPES
from logitproof.families.deepseek4 import GROUP_SIZES
from logitproof.families.tiny import VOCABULARY
from logitproof.formats.files import read_json_object, write_json

_TOKENS = {"vocab_size": VOCABULARY, **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))}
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


def _drawn(model_type: str, /, **settings: Any) -> dict[str, Any]:
    return random_config(model_type, Random(model_type)) | {"max_position_embeddings": 512, **settings}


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
    # The converter would cut the embedding's spare rows but not their tokens, so the Gemmas have none.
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
    "glm4-flash": _drawn("glm4_moe_lite", scoring_func="sigmoid"),
    "qwen35moe": _drawn("qwen3_5_moe_text"),
    "gemma4": _drawn("gemma4_text", vocab_size=504, vocab_size_per_layer_input=504),
    "gemma4-unified": _drawn("gemma4_unified_text", vocab_size=504),
    "gpt-oss": _drawn("gpt_oss"),
    "glm4moe": _drawn("glm4_moe"),
    "ministral3": _drawn("ministral3"),
    "smollm3": _drawn("smollm3"),
    "olmo3": _drawn("olmo3"),
    "nemotron-h-moe": _drawn("nemotron_h", moe_latent_size=32),
    "nemotron-h": _drawn("nemotron_h", layers_block_type=["linear_attention", "mlp", "full_attention", "mlp"]),
    "lfm2moe": _drawn("lfm2_moe"),
    "granitemoe": _drawn("granitemoeshared"),
    "granite-hybrid": _drawn("granitemoehybrid"),
    "granite-hybrid-dense": _drawn(
        "granitemoehybrid",
        num_local_experts=0,
        num_experts_per_tok=0,
        intermediate_size=64,
        shared_intermediate_size=64,
    ),
    # The converter drops any other base.
    "gptneox": _drawn(
        "gpt_neox", rope_parameters={"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
    ),
    "deepseek4": _drawn("deepseek_v4"),
    "bert": _drawn("bert"),
    "nomic-bert": _drawn("nomic_bert"),
}
# Any other family gets a pair under its `model_type`.
CONFIGS |= {each: _drawn(each) for each in MODEL_TYPES if all(x["model_type"] != each for x in CONFIGS.values())}
_PREDICTING = ("qwen35", "qwen35moe", "qwen3_next", "glm4moe", "glm4-flash", "glm_moe_dsa", "nemotron-h-moe")
CONFIGS |= {f"{name}-mtp": CONFIGS[name] for name in _PREDICTING}
CONFIGS["qwen4-groups"] = _drawn("qwen4_exp_text", indexer_compress_ratio=4)
CONFIGS["gptneox-base"] = _drawn("gpt_neox")
CONFIGS["gpt-oss-yarn"] = _drawn("gpt_oss", rope_parameters={**_YARN, "rope_theta": 1.5e5, "truncate": False})
CONFIGS = {name: _TOKENS | config for name, config in CONFIGS.items()}


def _as_published(config: dict[str, Any]) -> dict[str, Any]:
    """The converter was written for transformers 4, and needs some keys as that version wrote them."""
    if "text_config" in config:
        return config | {"text_config": _as_published(config["text_config"])}
    rope = config.get("rope_parameters") or {}
    match config.get("model_type"):
        case "gpt_neox":
            return config | {"rotary_pct": rope["partial_rotary_factor"], "rotary_emb_base": rope["rope_theta"]}
        case "gemma4_unified_text":
            return config | {"architectures": ["Gemma4UnifiedForConditionalGeneration"], "moe_intermediate_size": None}
        case "deepseek_v4":
            scaled = {key: x for key, x in rope["compress"].items() if key not in ("rope_theta", "attention_factor")}
            sizes = [GROUP_SIZES[kind] for kind in config["layer_types"]]
            older = {"compress_ratios": sizes, "num_hash_layers": config["mlp_layer_types"].count("hash_moe")}
            return config | older | {"rope_parameters": scaled | {"rope_theta": config["rope_theta"]}}
        case "qwen4_exp_text":
            return config | {"layer_types": [kind.replace("indexed", "full") for kind in config["layer_types"]]}
        case "granitemoehybrid":
            older = {"linear_attention": "mamba", "full_attention": "attention"}
            return config | {"layer_types": [older[kind] for kind in config["layer_types"]]}
        case "nemotron_h" if "mlp" in config["layers_block_type"]:
            pattern = "".join({"linear_attention": "M", "mlp": "-"}.get(x, "*") for x in config["layers_block_type"])
            dense = {key: x for key, x in config.items() if not re.search("expert|moe|group$|_block_type", key)}
            return dense | {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}
        case "mimo_v2_flash" | "dots3_note_text":
            older = rope.get("full_attention") or {"rope_theta": rope["indexed_attention"]["rope_theta"]}
            older = older | {"swa_rope_theta": rope["sliding_attention"]["rope_theta"]}
            return {key: x for key, x in (config | older).items() if key not in ("rope_parameters", "rope_type")}
        case "nomic_bert":
            switches = ("causal", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "prenorm", "rotary_emb_interleaved")
            own = {"n_positions": 2048, "activation_function": "swiglu", "rotary_emb_fraction": 1.0}
            return config | dict.fromkeys(switches, False) | own | {"rotary_emb_scale_base": None}
    return config


def _pack_experts(path: Path) -> None:
    """The converter takes DeepSeek-V4 only as DeepSeek publishes it: with its own names, and MXFP4 experts."""
    tensors, generator = {}, torch.Generator().manual_seed(0)
    for name, values in safetensors.torch.load_file(path).items():
        name = name.removeprefix("model.").replace("embed_tokens", "embed").replace("lm_head", "head")
        name = name.replace("hc_head.hc_", "hc_head_").replace(".attn.norm.", ".attn.kv_norm.")
        if ".experts." in name:
            rows, columns = values.shape
            scales = torch.randint(121, 124, (rows, columns // 32), generator=generator, dtype=torch.uint8)
            tensors[name.replace(".weight", ".scale")] = scales
            values = torch.randint(256, (rows, columns // 2), generator=generator, dtype=torch.uint8)
        tensors[name] = values.clone()
    safetensors.torch.save_file(tensors, path, {"format": "pt"})


def _turn_experts(path: Path) -> None:
    """The converter takes Qwen3-VL's experts only as Qwen publishes them, with a column for each output."""
    tensors = safetensors.torch.load_file(path)
    turned = {name: values.mT.contiguous() for name, values in tensors.items() if ".experts." in name}
    safetensors.torch.save_file(tensors | turned, path, {"format": "pt"})


def write_source(folder: Path, config: dict[str, Any], gain: float = checkpoints.USUAL_GAIN) -> Path:
    checkpoints.write_checkpoint(folder, config, seed=0, gain=gain)
    write_json(path := folder / "config.json", _as_published(read_json_object(path)))
    if config["model_type"] == "deepseek_v4":
        _pack_experts(folder / "model.safetensors")
    if config["model_type"].startswith("qwen3_vl_moe"):
        _turn_experts(folder / "model.safetensors")
    if folder.name.endswith("-mtp"):
        add_prediction_block(folder)
    if checkpoints.is_encoder(config["model_type"]):
        return folder
    # Every pair has the same byte-level vocabulary, to which transformers must add none of its family's tokens.
    (folder / "tokenizer.model").unlink(missing_ok=True)
    checkpoints.write_tokenizer(folder, with_sentencepiece=False)
    settings = folder / "tokenizer_config.json"
    plain = {"tokenizer_class": "TokenizersBackend", "unk_token": None, "pad_token": None}
    write_json(settings, read_json_object(settings) | plain)
    return folder
