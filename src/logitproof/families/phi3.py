"""Phi-3 and Phi-4, which fuse Q, K and V, and the gate with up."""

from typing import Any

from logitproof.families.gguf_keys import LONG_FACTORS, SHORT_FACTORS, WINDOW
from logitproof.families.llama_like import LlamaLike
from logitproof.families.places import LLAMA_BLOCK
from logitproof.families.settings import override
from logitproof.families.tensor_map import Place
from logitproof.families.tiny import TinySizes


class Phi3(LlamaLike):
    architecture = model_type = "phi3"
    defaults = {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "partial_rotary_factor": 1.0}
    inert_keys = ["full_attn_mod", "interpolate_factor"]
    block = {
        **LLAMA_BLOCK,
        **{role: ("self_attn.qkv_proj", Place("attn_qkv", otherwise=Place(f"attn_{role}"))) for role in "qkv"},
        **dict.fromkeys(("gate", "up"), ("mlp.gate_up_proj", "ffn_up")),
    }
    rope_tables = (SHORT_FACTORS, LONG_FACTORS)
    writes_config = True

    epsilon = override(default=1e-5)
    window = override(hf="sliding_window", gguf=WINDOW, ignored=True)

    @staticmethod
    def tiny(sizes: TinySizes) -> dict[str, Any]:
        pairs = range(sizes.head_size // 4)
        tables = {"short_factor": [1 + pair / 10 for pair in pairs], "long_factor": [1.5 + pair for pair in pairs]}
        rope = sizes.rope | {"rope_type": "longrope", "partial_rotary_factor": 0.5, **tables}
        # The original context is so short that every prompt is long, by llama.cpp's rule and by transformers'.
        return {"original_max_position_embeddings": 4, "rope_parameters": rope}
