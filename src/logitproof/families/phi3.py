"""Phi-3 and Phi-4, which fuse Q, K and V, and the gate with up."""

from logitproof.families import llama
from logitproof.families.decoder.family import DecoderFamily
from logitproof.families.gguf_keys import LONG_FACTORS, SHORT_FACTORS, WINDOW
from logitproof.families.tensor_map import Place

_QKV = {role: ("self_attn.qkv_proj", Place("attn_qkv", otherwise=Place(f"attn_{role}"))) for role in "qkv"}
_GATE_UP = dict.fromkeys(("gate", "up"), ("mlp.gate_up_proj", "ffn_up"))

PHI3 = DecoderFamily(
    architecture="phi3",
    model_type="phi3",
    block={**llama.BLOCK, **_QKV, **_GATE_UP},
    defaults={
        **llama.DEFAULTS,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "partial_rotary_factor": 1.0,
        "sliding_window": None,
    },
    inert_keys=("full_attn_mod", "interpolate_factor"),
    ignored_keys=frozenset({WINDOW}),
    rope_tables=(SHORT_FACTORS, LONG_FACTORS),
)
