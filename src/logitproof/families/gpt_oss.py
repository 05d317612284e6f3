"""gpt-oss: attention with sinks, a window in every other block, and experts with biases and a clamped activation."""

from typing import Any

from logitproof.families.experts import WithExperts
from logitproof.families.gguf_keys import LOCAL_BASE, PATTERN, WINDOW
from logitproof.families.limits import Positive
from logitproof.families.llama_like import LlamaLike
from logitproof.families.places import ATTENTION, LATER_NORMS, ROUTER, Places
from logitproof.families.settings import config_key, key, override
from logitproof.families.tensor_map import Place
from logitproof.families.tiny import TinySizes
from logitproof.graph.operators import ClampedGlu


class GptOss(WithExperts, LlamaLike):
    architecture, model_type = "gpt-oss", "gpt_oss"
    defaults = {"num_key_value_heads": 8, "head_dim": 64, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5}
    defaults |= {"rope_theta": 150000.0, "num_local_experts": 128, "num_experts_per_tok": 4}
    usual_rope = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
    overriding_names = {"num_experts": "num_local_experts"}
    inert_keys = ["experts_per_token", "initial_context_length"]
    block = {**LATER_NORMS, **ATTENTION, "probs": (Place("self_attn.sinks", suffix=False), "attn_sinks")}
    always_biased = ["router", "gate", "up", "ffn_out"]
    local_period, needs_own_head = 2, True
    # llama.cpp rounds YaRN's bounds, and the published models do not.
    usual_limits = ["rope_scaling"]
    llamacpp_labels = {"routing": "ffn_moe_weights_softmax"}

    attention_bias = config_key(True)
    layer_types = config_key(None)
    window = override(hf="sliding_window", gguf=WINDOW, default=128)
    local_layers = override(gguf=PATTERN)
    local_base = override(gguf=LOCAL_BASE)
    expert_width = override(hf="intermediate_size", zero=lambda model: model.ffn_width, needed=True)
    sharpness: Positive = key("swiglu_alpha", default=1.702)
    limit: Positive = key("swiglu_limit", default=7.0)

    @property
    def activate(self) -> ClampedGlu:
        return ClampedGlu(function="silu", limit=self.limit, sharpness=self.sharpness, offset=1.0)

    def block_places(self, layer: int) -> Places:
        # The rows of the gate and of the up projection alternate.
        return {
            **self.block,
            "router": ("mlp.router", ROUTER),
            **_expert_places("gate", "gate_up_proj", "ffn_gate_exps", groups=self.expert_width),
            **_expert_places("up", "gate_up_proj", "ffn_up_exps", groups=self.expert_width),
            **_expert_places("ffn_out", "down_proj", "ffn_down_exps"),
        }

    @staticmethod
    def tiny(sizes: TinySizes) -> dict[str, Any]:
        experts = {"num_local_experts": 11, "num_experts_per_tok": sizes.experts_used}
        rope = sizes.yarn | {"truncate": True}
        return experts | {"head_dim": 16, "sliding_window": sizes.window, "rope_parameters": rope}


def _expert_places(role: str, source: str, stored: str, groups: int = 1) -> Places:
    """Float experts have a column for each output, and MXFP4 ones a row."""
    name = f"mlp.experts.{source}"
    packed = Place(f"{name}_blocks", groups=groups, suffix=False)
    return {
        role: (Place(name, groups=groups, by_column=True, suffix=False, otherwise=packed), stored),
        f"{role}.bias": (Place(f"{name}_bias", groups=groups, suffix=False), stored),
    }
