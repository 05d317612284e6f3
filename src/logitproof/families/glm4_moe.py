"""GLM-4.5 and its successors: DeepSeek-V3's experts with ordinary attention, half of each head rotated."""

from typing import Any

from logitproof.families.experts import GroupedExperts
from logitproof.families.llama_like import LlamaLike
from logitproof.families.places import HEAD_NORMS, LATER_NORMS, LLAMA_BLOCK
from logitproof.families.settings import config_key, key, override
from logitproof.families.tiny import TinySizes


def _has_head_norms(model: LlamaLike) -> bool:
    return "blk.0.attn_q_norm.weight" in model.keys.file.tensors


class Glm4Moe(GroupedExperts, LlamaLike):
    architecture, model_type = "glm4moe", "glm4_moe"
    defaults = {"num_key_value_heads": 8, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5}
    defaults |= {"partial_rotary_factor": 0.5, "first_k_dense_replace": 1}
    defaults |= {"n_routed_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1408}
    inert_keys = ["num_mtp_layers", "scoring_func", "topk_method"]
    variant_gguf_keys = ["rope.dimension_sections"]
    block = {**LLAMA_BLOCK, **LATER_NORMS, **HEAD_NORMS}
    prediction_blocks = "kept"

    attention_bias = config_key(False)
    head_norms = key("use_qk_norm", default=False, absent=_has_head_norms)
    prediction_layers = override(hf="num_nextn_predict_layers", default=1)

    def config_biases(self) -> set[str]:
        # The output projection has no bias, whatever the others have.
        return super().config_biases() - {"attn_out"}

    @staticmethod
    def tiny(sizes: TinySizes) -> dict[str, Any]:
        return sizes.grouped_experts | {"head_dim": 32, "attention_bias": True, "use_qk_norm": sizes.experts_used == 3}
