"""Gemma 2, and the text model of Gemma 3. Both normalize what a sublayer adds to the residual."""

from dataclasses import replace

from logitproof.families import llama
from logitproof.families.decoder.family import DecoderFamily
from logitproof.families.gguf_keys import LOCAL_BASE, LOGIT_CAP, PATTERN, SCALE, SCORE_CAP, WINDOW
from logitproof.families.places import HEAD_NORMS, POST_NORMS

_DEFAULTS = {
    "vocab_size": 256000,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "rms_norm_eps": 1e-6,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "attention_bias": False,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "layer_types": None,
}

GEMMA2 = DecoderFamily(
    architecture="gemma2",
    model_type="gemma2",
    block={
        **llama.BLOCK,
        **POST_NORMS,
        "ffn_norm": ("pre_feedforward_layernorm", "ffn_norm"),
    },
    defaults={
        **_DEFAULTS,
        "max_position_embeddings": 8192,
        "rope_theta": 10000.0,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    },
    inert_keys=("hidden_act", "sliding_window_size"),
    variant_keys=("use_bidirectional_attention",),
    norm_offset=1.0,
    scales_embedding=True,
    local_period=2,
    llamacpp_keys=frozenset({WINDOW, PATTERN, LOCAL_BASE, SCORE_CAP, LOGIT_CAP}),
    ignored_keys=frozenset({SCALE}),
    gguf_defaults={WINDOW: 4096, SCORE_CAP: 50.0, LOGIT_CAP: 30.0},
    scaled_by_width_at=46,
    llamacpp_labels={"embed": "inp_scaled", "scores": "kq_scaled_2"},
)
GEMMA3 = replace(
    GEMMA2,
    architecture="gemma3",
    model_type="gemma3_text",
    block={**GEMMA2.block, **HEAD_NORMS},
    defaults={
        **_DEFAULTS,
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "rope_theta": 1e6,
        "rope_local_base_freq": 10000.0,
        "sliding_window_pattern": 6,
        "final_logit_softcapping": None,
    },
    local_period=6,
    scales_local_rope=False,
    llamacpp_keys=GEMMA2.llamacpp_keys - {SCORE_CAP},
    gguf_defaults={LOCAL_BASE: 10000.0},
    scaled_by_width_at=62,
    llamacpp_labels={"embed": "inp_scaled"},
)
