"""Qwen2 and 2.5, Qwen3, and Qwen3 with experts."""

from typing import Any, Literal

from logitproof.families.experts import WithExperts, width_per_used_expert
from logitproof.families.gguf_keys import EXPERT_NORM, PATTERN, WINDOW
from logitproof.families.llama_like import LlamaLike
from logitproof.families.places import HEAD_NORMS, LLAMA_BLOCK
from logitproof.families.settings import config_key, override
from logitproof.families.tiny import TinySizes


class Qwen2(LlamaLike):
    architecture = model_type = "qwen2"
    wrappers = ["llava_onevision", "internvl", "qwen2_audio"]
    defaults = {"max_position_embeddings": 32768, "num_key_value_heads": 32}
    always_biased = ["q", "k", "v"]
    writes_config = True

    use_sliding_window = config_key(False)
    max_window_layers = config_key(28)
    layer_types = config_key(None)
    window = override(hf="sliding_window", gguf=WINDOW, default=4096, ignored=True)
    local_layers = override(gguf=PATTERN, ignored=True)

    @staticmethod
    def tiny(sizes: TinySizes) -> dict[str, Any]:
        return {"tie_word_embeddings": True}


class Qwen3(Qwen2):
    architecture = model_type = "qwen3"
    defaults = {"head_dim": 128}
    block = {**LLAMA_BLOCK, **HEAD_NORMS}
    always_biased = []

    attention_bias = config_key(False)

    @staticmethod
    def tiny(sizes: TinySizes) -> dict[str, Any]:
        return {"rope_parameters": sizes.yarn, "head_dim": 2 * sizes.head_size}


class Qwen3Moe(WithExperts, Qwen3):
    architecture, model_type = "qwen3moe", "qwen3_moe"
    defaults = {"num_key_value_heads": 4, "head_dim": None, "moe_intermediate_size": 768}
    overriding_names = {"num_experts": "num_local_experts"}
    inert_keys = ["intermediate_size", "max_window_layers", "use_qk_norm"]
    variant_keys = ["mlp_only_layers"]
    # llama.cpp normalizes the shares whatever the file says.
    llamacpp_labels = {"routing": "ffn_moe_weights_norm"}

    max_window_layers, layer_types = 0, None
    local_layers = override(gguf=None)
    decoder_sparse_step: Literal[1] = config_key(1)
    ffn_width = override(hf="moe_intermediate_size")
    expert_count = override(default=128)
    experts_used = override(default=8)
    expert_width = override(zero=width_per_used_expert)
    normalized = override(hf="norm_topk_prob", gguf=EXPERT_NORM, default=False, absent=True, ignored=True)

    @staticmethod
    def tiny(sizes: TinySizes) -> dict[str, Any]:
        return {"num_experts": 12, "num_experts_per_tok": 3, "norm_topk_prob": True, "head_dim": sizes.head_size}
