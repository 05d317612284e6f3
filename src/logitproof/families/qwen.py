"""Qwen2 and 2.5, Qwen3, and Qwen3 with experts."""

from logitproof.families import llama
from logitproof.families.family import Family, block_names
from logitproof.families.gguf_keys import EXPERT_NORM, EXPERT_WIDTH, PATTERN, WINDOW

HEAD_NORMS = block_names(q_norm=("self_attn.q_norm", "attn_q_norm"), k_norm=("self_attn.k_norm", "attn_k_norm"))
_DEFAULTS = llama.DEFAULTS | {"max_position_embeddings": 32768, "use_sliding_window": False, "sliding_window": 4096}

QWEN2 = Family(
    architecture="qwen2",
    model_type="qwen2",
    names=llama.NAMES,
    defaults=_DEFAULTS | {"num_key_value_heads": 32, "max_window_layers": 28, "layer_types": None},
    always_biased=frozenset({"q", "k", "v"}),
    ignored_keys=frozenset({WINDOW, PATTERN}),
)
QWEN3 = Family(
    architecture="qwen3",
    model_type="qwen3",
    names={**llama.NAMES, **HEAD_NORMS},
    defaults={**QWEN2.defaults, "head_dim": 128, "attention_bias": False},
    ignored_keys=QWEN2.ignored_keys,
)
QWEN3_MOE = Family(
    architecture="qwen3moe",
    model_type="qwen3_moe",
    names={
        **QWEN3.names,
        **block_names(
            router=("mlp.gate", "ffn_gate_inp"),
            gate=("mlp.experts.{expert}.gate_proj", "ffn_gate_exps"),
            up=("mlp.experts.{expert}.up_proj", "ffn_up_exps"),
            ffn_out=("mlp.experts.{expert}.down_proj", "ffn_down_exps"),
        ),
    },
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
)
