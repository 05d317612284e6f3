"""The families that GGUF calls `llama`: Llama and its kin such as SmolLM2, Mistral and Mixtral."""

from dataclasses import replace

from logitproof.families.decoder.family import DecoderFamily
from logitproof.families.gguf_keys import LONG_FACTORS, ROPE_FACTORS, SHORT_FACTORS, WINDOW
from logitproof.families.places import ATTENTION, FFN, NORMS, expert_places

BLOCK = {**NORMS, **ATTENTION, **FFN}

DEFAULTS = {
    "num_key_value_heads": None,
    "head_dim": None,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "hidden_act": "silu",
    "tie_word_embeddings": False,
}

LLAMA = DecoderFamily(
    architecture="llama",
    model_type="llama",
    block=BLOCK,
    defaults=DEFAULTS | {"max_position_embeddings": 2048, "attention_bias": False, "mlp_bias": False},
    adjacent_rope=True,
    ignored_keys=frozenset({WINDOW}),
    rope_tables=(ROPE_FACTORS, SHORT_FACTORS, LONG_FACTORS),
)
MISTRAL = replace(
    LLAMA,
    model_type="mistral",
    defaults=DEFAULTS | {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
)
MIXTRAL = replace(
    LLAMA,
    model_type="mixtral",
    block={**BLOCK, **expert_places("ffn_out", "block_sparse_moe", ("w1", "w3", "w2"), held="mlp")},
    defaults={
        **MISTRAL.defaults,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "sliding_window": None,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
)
