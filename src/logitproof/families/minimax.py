"""MiniMax-M2, whose blocks all have experts with a sigmoid router, and norms across all heads of Q and K."""

from typing import Any

from logitproof.families.experts import GATING, WithExperts
from logitproof.families.limits import Count
from logitproof.families.llama_like import LlamaLike
from logitproof.families.places import HEAD_NORMS, LLAMA_BLOCK, expert_places
from logitproof.families.rope_config import head_rope
from logitproof.families.settings import config_key, override
from logitproof.families.tensor_map import Place
from logitproof.families.tiny import TinySizes
from logitproof.graph.rope import Rope

_BIAS = Place(
    "block_sparse_moe.e_score_correction_bias",
    suffix=False,
    otherwise=Place("mlp.e_score_correction_bias", suffix=False),
)


class MiniMaxM2(WithExperts, LlamaLike):
    architecture, model_type = "minimax-m2", "minimax_m2"
    defaults = {"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 196608, "rope_theta": 5e6}
    defaults |= {"partial_rotary_factor": None, "num_local_experts": 256, "num_experts_per_tok": 8}
    overriding_names = {"num_experts": "num_local_experts"}
    inert_keys = ["auto_map", "scoring_func", "use_qk_norm", "qk_norm_type", "use_routing_bias", "attn_type_list"]
    inert_keys += ["use_mtp", "mtp_transformer_layers", "num_mtp_modules"]
    block = {**LLAMA_BLOCK, **HEAD_NORMS}
    expert_block = {
        **expert_places("ffn_out", "block_sparse_moe", ("w1", "w3", "w2"), held="mlp"),
        "routing": (_BIAS, "exp_probs_b"),
    }
    always_biased, usual_gating = ["routing"], "sigmoid"
    norms_span_heads = needs_own_head = True

    rotary_dim: Count | None = config_key(None)
    gating = override(gguf=GATING, needed=True)
    # llama.cpp wants this key, and then takes the FFN's width instead.
    expert_width = override(hf="intermediate_size", read=lambda model: model.ffn_width, needed=True)

    def config_rope(self) -> Rope:
        """The published configs give the rotated part as `rotary_dim`. Any `partial_rotary_factor` overrides it."""
        share = self.config.values["partial_rotary_factor"] or (self.rotary_dim or self.head_size) / self.head_size
        return head_rope(self.config, self.given_rope, self.head_size, partial_rotary_factor=share)

    @staticmethod
    def tiny(sizes: TinySizes) -> dict[str, Any]:
        experts = {"num_local_experts": 11, "num_experts_per_tok": sizes.experts_used, "scoring_func": "sigmoid"}
        return experts | {"num_hidden_layers": 2, "head_dim": 32, "rotary_dim": 16}
