"""Small random checkpoints of each native family. transformers builds and saves them, so none rests on our names."""

import io
import json
import re
from pathlib import Path
from random import Random
from typing import Any

import sentencepiece
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from logitproof.engines.probes import DEFAULT_PROBES, TOKENIZER_PROBES
from logitproof.formats.prompts import read_prompts

CONTEXT = 96
VOCABULARY = 512
END_OF_TURN, SPARE_CONTROL = "<|im_end|>", "<note>"
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_WITH_SENTENCEPIECE = ("mistral", "mixtral", "phi3", "gemma2", "gemma3_text")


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
        "gpt2": {},
        "lfm2": {
            "num_hidden_layers": 3,
            "layer_types": ["conv", "full_attention", "conv"],
            "conv_L_cache": 3 + heads % 4,
            "block_multiple_of": 32,
        },
        "deepseek_v3": {**latent, "q_lora_rank": 32, "n_group": 3, "topk_group": 2, "routed_scaling_factor": 2.5},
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
        **by_family[model_type],
    }
    rope = {"rope_type": "default", "rope_theta": theta} | config.get("rope_parameters", {})
    if model_type == "gpt2":
        others = {"intermediate_size": "n_inner", "rms_norm_eps": "layer_norm_epsilon"}
        return {others.get(key, key): value for key, value in config.items() if key != "num_key_value_heads"}
    if model_type == "lfm2":
        config["norm_eps"] = config.pop("rms_norm_eps")
    if model_type == "gemma3_text":
        scaled = {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6}
        return config | {"rope_parameters": {"full_attention": scaled, "sliding_attention": rope}}
    return config | {"rope_parameters": rope}


def write_checkpoint(folder: Path, config: dict[str, Any], seed: int) -> Path:
    network = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
    generator = torch.Generator().manual_seed(seed)
    routers_biases = [each for each in network.named_buffers() if each[0].endswith("correction_bias")]
    for name, parameter in (*network.named_parameters(), *routers_biases):
        usual_gain = bool(re.search(r"(norm|ln_.)\.weight", name)) and not config["model_type"].startswith("gemma")
        spread = 0.8 / parameter.shape[-1] ** 0.5 if parameter.ndim > 1 else 0.15
        parameter.data = torch.randn(parameter.shape, generator=generator) * spread + usual_gain
    transformers.logging.disable_progress_bar()
    network.to(torch.bfloat16).save_pretrained(folder)
    write_tokenizer(folder, config["model_type"] in _WITH_SENTENCEPIECE)
    return folder


def write_tokenizer(folder: Path, with_sentencepiece: bool) -> None:
    texts = [each.text for path in (DEFAULT_PROBES, TOKENIZER_PROBES) for each in read_prompts(path) if each.text]
    controls = ["<|im_start|>", END_OF_TURN, SPARE_CONTROL]
    (_write_sentencepiece if with_sentencepiece else _write_bpe)(folder, texts, controls)
    named = {"bos_token": "<s>", "eos_token": END_OF_TURN, "chat_template": _TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(named))


def _write_bpe(folder: Path, texts: list[str], controls: list[str]) -> None:
    tokenizer, byte_level = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = byte_level, decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY - 8,
        special_tokens=["<s>", *controls],
        initial_alphabet=byte_level.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), byte_level])
    tokenizer.save(str(folder / "tokenizer.json"))


def _write_sentencepiece(folder: Path, texts: list[str], controls: list[str]) -> None:
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(line for text in texts for line in text.splitlines()),
        model_writer=model,
        model_type="bpe",
        vocab_size=VOCABULARY - 8,
        byte_fallback=True,
        character_coverage=0.98,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        control_symbols=controls,
        num_threads=1,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
