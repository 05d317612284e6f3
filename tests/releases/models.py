"""The tiny models that release 1's answers were recorded on. Any change here makes those answers wrong."""

import json

import numpy as np
import safetensors.numpy

WIDTH, FFN, HEADS, KV_HEADS, VOCABULARY = 32, 64, 4, 2, 264
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": FFN,
    "num_hidden_layers": 2,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
    "tie_word_embeddings": False,
    "bos_token_id": 256,
    "eos_token_id": 257,
    "pad_token_id": None,
}
_SHORT = {"original_max_position_embeddings": 16}
_LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_SHORT}
_GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 5, "tie_word_embeddings": True}
FAMILIES = {
    "llama": ("Llama", {"rope_scaling": _LLAMA3, "attention_bias": True, "mlp_bias": True}),
    "mistral": ("Mistral", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}, "sliding_window": None}),
    "mixtral": ("Mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen2": ("Qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("Qwen3", {"head_dim": 16, "rope_scaling": {"rope_type": "yarn", "factor": 4.0, **_SHORT}}),
    "qwen3_moe": (
        "Qwen3Moe",
        {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True},
    ),
    "phi3": (
        "Phi3",
        {
            "partial_rotary_factor": 0.5,
            "sliding_window": 7,
            "original_max_position_embeddings": 8,
            "rope_scaling": {"type": "longrope", "short_factor": [1.0, 1.2], "long_factor": [1.5, 3.0]},
        },
    ),
    "gemma2": ("Gemma2", _GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0}),
    "gemma3_text": (
        "Gemma3",
        _GEMMA
        | {
            "num_hidden_layers": 6,
            "rope_local_base_freq": 100.0,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
    ),
}


def write_model(folder, family):
    architecture, own = FAMILIES[family]
    config = {"model_type": family, "architectures": [f"{architecture}ForCausalLM"], **_COMMON, **own}
    # NumPy promises that this generator's numbers never change.
    random, weights = np.random.RandomState(1), {}
    for name, shape in _shapes(config).items():
        spread = 0.8 / shape[1] ** 0.5 if len(shape) == 2 else 0.15
        usual = float("norm" in name and "gemma" not in family)
        weights[name] = random.normal(usual, spread, shape).astype(np.float32)
    folder.mkdir(parents=True)
    safetensors.numpy.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    named = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": "<s>{{ messages[-1].content }}\n"}
    for name, content in (("config", config), ("tokenizer", _tokenizer()), ("tokenizer_config", named)):
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def _shapes(config):
    family, head = config["model_type"], config.get("head_dim", WIDTH // HEADS)
    attention = {"q_proj": (HEADS * head, WIDTH), **dict.fromkeys(("k_proj", "v_proj"), (KV_HEADS * head, WIDTH))}
    if family == "phi3":
        attention = {"qkv_proj": ((HEADS + 2 * KV_HEADS) * head, WIDTH)}
    attention["o_proj"] = (WIDTH, HEADS * head)
    if family in ("qwen3", "qwen3_moe", "gemma3_text"):
        attention |= {"q_norm": (head,), "k_norm": (head,)}
    norms = ["input", "post_attention", *("pre_feedforward", "post_feedforward") * ("gemma" in family)]
    block = {f"self_attn.{name}": shape for name, shape in attention.items()} | _ffn_shapes(config)
    biased = {"llama": list(block), "qwen2": list(block)[:3]}.get(family, [])
    block |= {f"{norm}_layernorm": (WIDTH,) for norm in norms}

    shapes = {"model.embed_tokens.weight": (VOCABULARY, WIDTH), "model.norm.weight": (WIDTH,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (VOCABULARY, WIDTH)
    for layer in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{layer}.{name}.weight": shape for name, shape in block.items()}
        shapes |= {f"model.layers.{layer}.{name}.bias": block[name][:1] for name in biased}
    return shapes


def _ffn_shapes(config):
    width = config.get("moe_intermediate_size", FFN)
    if config["model_type"] == "phi3":
        return {"mlp.gate_up_proj": (2 * width, WIDTH), "mlp.down_proj": (WIDTH, width)}
    mixtral = config["model_type"] == "mixtral"
    home = "block_sparse_moe" if mixtral else "mlp"
    gate, up, down = ("w1", "w3", "w2") if mixtral else ("gate_proj", "up_proj", "down_proj")
    one = {gate: (width, WIDTH), up: (width, WIDTH), down: (WIDTH, width)}
    if not (experts := config.get("num_local_experts") or config.get("num_experts")):
        return {f"{home}.{name}": shape for name, shape in one.items()}
    each = {f"{home}.experts.{expert}.{name}": shape for expert in range(experts) for name, shape in one.items()}
    return {f"{home}.gate": (experts, WIDTH), **each}


def _tokenizer():
    """Byte-level BPE, written out so that no library's version decides its ids or its hash."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    merges = ["t h", "th e", "Ġ the", "e r", "i n", "a n"]
    tokens = [*map(chr, visible), *map(chr, range(256, 324)), "<s>", "</s>", *(m.replace(" ", "") for m in merges)]
    flags = {"special": True, **dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    return {
        "version": "1.0",
        "added_tokens": [{"id": number, "content": tokens[number], **flags} for number in (256, 257)],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {token: number for number, token in enumerate(tokens)}, "merges": merges},
    }
