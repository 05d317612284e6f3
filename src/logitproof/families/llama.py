"""The families that GGUF calls `llama`: Llama and its kin such as SmolLM2, Mistral and Mixtral."""

from dataclasses import replace

from logitproof.families.family import Family, block_names
from logitproof.families.gguf_keys import LONG_FACTORS, ROPE_FACTORS, SHORT_FACTORS, WINDOW

NAMES = {
    "embed": ("model.embed_tokens", "token_embd"),
    **block_names(
        attn_norm=("input_layernorm", "attn_norm"),
        q=("self_attn.q_proj", "attn_q"),
        k=("self_attn.k_proj", "attn_k"),
        v=("self_attn.v_proj", "attn_v"),
        attn_out=("self_attn.o_proj", "attn_output"),
        ffn_norm=("post_attention_layernorm", "ffn_norm"),
        gate=("mlp.gate_proj", "ffn_gate"),
        up=("mlp.up_proj", "ffn_up"),
        ffn_out=("mlp.down_proj", "ffn_down"),
    ),
    "final_norm": ("model.norm", "output_norm"),
    "logits": ("lm_head", "output"),
}
DEFAULTS = {
    "num_key_value_heads": None,
    "head_dim": None,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "hidden_act": "silu",
    "tie_word_embeddings": False,
}

LLAMA = Family(
    architecture="llama",
    model_type="llama",
    names=NAMES,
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
    names={
        **NAMES,
        **block_names(
            router=("block_sparse_moe.gate", "ffn_gate_inp"),
            gate=("block_sparse_moe.experts.{expert}.w1", "ffn_gate_exps"),
            up=("block_sparse_moe.experts.{expert}.w3", "ffn_up_exps"),
            ffn_out=("block_sparse_moe.experts.{expert}.w2", "ffn_down_exps"),
        ),
    },
    defaults={
        **MISTRAL.defaults,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "sliding_window": None,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
)
