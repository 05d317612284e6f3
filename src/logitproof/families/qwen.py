"""Qwen2 and 2.5, Qwen3, and Qwen3 with experts."""

from logitproof.families import llama
from logitproof.families.decoder.family import DecoderFamily
from logitproof.families.gguf_keys import EXPERT_NORM, EXPERT_WIDTH, PATTERN, WINDOW
from logitproof.families.places import HEAD_NORMS, expert_places

_DEFAULTS = llama.DEFAULTS | {"max_position_embeddings": 32768, "use_sliding_window": False, "sliding_window": 4096}

QWEN2 = DecoderFamily(
    architecture="qwen2",
    model_type="qwen2",
    block=llama.BLOCK,
    defaults=_DEFAULTS | {"num_key_value_heads": 32, "max_window_layers": 28, "layer_types": None},
    always_biased=frozenset({"q", "k", "v"}),
    ignored_keys=frozenset({WINDOW, PATTERN}),
)
QWEN3 = DecoderFamily(
    architecture="qwen3",
    model_type="qwen3",
    block={**llama.BLOCK, **HEAD_NORMS},
    defaults={**QWEN2.defaults, "head_dim": 128, "attention_bias": False},
    ignored_keys=QWEN2.ignored_keys,
)
QWEN3_MOE = DecoderFamily(
    architecture="qwen3moe",
    model_type="qwen3_moe",
    block={**QWEN3.block, **expert_places("ffn_out")},
    defaults={
        **_DEFAULTS,
        "num_key_value_heads": 4,
        "attention_bias": False,
        "moe_intermediate_size": 768,
        "num_local_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": False,
        "decoder_sparse_step": 1,
        "mlp_only_layers": None,
    },
    inert_keys=("max_window_layers", "use_qk_norm"),
    llamacpp_keys=frozenset({EXPERT_WIDTH}),
    ignored_keys=frozenset({WINDOW, EXPERT_NORM}),
    # llama.cpp normalizes the shares whatever the file says.
    llamacpp_labels={"routing": "ffn_moe_weights_norm"},
)
