"""The families that GGUF calls `llama`: Llama and its kin such as SmolLM2, Mistral and Mixtral."""

from collections.abc import Collection
from typing import Any

from logitproof.families.experts import WithExperts
from logitproof.families.gguf_keys import EXPERT_NORM, LONG_FACTORS, ROPE_FACTORS, SHORT_FACTORS, WINDOW
from logitproof.families.llama_like import LlamaLike
from logitproof.families.places import expert_places
from logitproof.families.settings import config_key, override
from logitproof.families.tiny import TinySizes


class Llama(LlamaLike):
    architecture = model_type = "llama"
    wrappers = ["llava", "llava_next", "idefics3", "smolvlm", "voxtral"]
    defaults = {"max_position_embeddings": 2048}
    adjacent_rope = writes_config = True
    rope_tables = (ROPE_FACTORS, SHORT_FACTORS, LONG_FACTORS)

    attention_bias = config_key(False)
    mlp_bias = config_key(False)
    window = override(gguf=WINDOW, ignored=True)

    @classmethod
    def suits(cls, tensors: Collection[str]) -> bool:
        return issubclass(cls, WithExperts) == any(".ffn_gate_inp." in name for name in tensors)

    @staticmethod
    def tiny(sizes: TinySizes) -> dict[str, Any]:
        llama3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
        return {"rope_parameters": sizes.yarn | llama3, "attention_bias": True}


class Mistral(Llama):
    model_type = "mistral"
    wrappers = ["mistral3"]
    defaults = {"max_position_embeddings": 131072, "num_key_value_heads": 8}

    attention_bias = mlp_bias = False
    window = override(hf="sliding_window", default=4096)

    @staticmethod
    def tiny(sizes: TinySizes) -> dict[str, Any]:
        linear = sizes.rope | {"rope_type": "linear", "factor": 2.0}
        return {"rope_parameters": linear, "sliding_window": None, "head_dim": 2 * sizes.head_size}


class Mixtral(WithExperts, Mistral):
    model_type = "mixtral"
    defaults = {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": None}
    overriding_names = {"num_experts": "num_local_experts"}
    expert_block = expert_places("ffn_out", "block_sparse_moe", ("w1", "w3", "w2"), held="mlp")

    expert_count = override(default=8)
    experts_used = override(default=2)
    # llama.cpp does not read these two keys here. Like its converter we omit the second, which other engines do read.
    expert_width = override(hf="intermediate_size", read=lambda model: model.ffn_width)
    normalized = override(gguf=EXPERT_NORM, read=lambda _: True, write=lambda _: None)

    @staticmethod
    def tiny(sizes: TinySizes) -> dict[str, Any]:
        return {"num_local_experts": 11, "num_experts_per_tok": 2}
