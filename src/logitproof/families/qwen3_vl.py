"""The text model of Qwen3-VL, with and without experts. It is Qwen3 with a RoPE that follows an image's axes."""

from typing import Any

from logitproof.families.limits import CountOrZero
from logitproof.families.places import expert_places
from logitproof.families.qwen import Qwen3, Qwen3Moe
from logitproof.families.qwen35 import WithRopeSections
from logitproof.families.settings import config_key, key, override
from logitproof.families.tiny import TinySizes


def _config_image_layers(model: "Qwen3Vl") -> int:
    vision = model.vision_config or {}
    return len(model.config.checked("deepstack_visual_indexes", vision.get("deepstack_visual_indexes", []), list[int]))


class Qwen3Vl(WithRopeSections, Qwen3):
    architecture, model_type, wrappers = "qwen3vl", "qwen3_vl_text", ["qwen3_vl"]
    defaults = {"max_position_embeddings": 128000, "rope_theta": 5e5}
    # The node with the usual label is a view of rows that have room for image features.
    llamacpp_labels = {"embed": "GET_ROWS"}
    usual_sections, writes_config = (24, 20, 20), False

    use_sliding_window, max_window_layers, layer_types = False, 0, None
    window = override(hf=None, gguf=None, default=None)
    local_layers = override(gguf=None)
    vision_config: dict[str, Any] | None = config_key(None)
    image_layers: CountOrZero = key(_config_image_layers, "n_deepstack_layers", zero=0)
    """This many of the first blocks take features from the image encoder. Text gives them none."""

    @staticmethod
    def tiny(sizes: TinySizes) -> dict[str, Any]:
        sections = {"mrope_section": [6, 5, 5], "mrope_interleaved": True}
        return {"num_hidden_layers": 2, "head_dim": 32, "rope_parameters": sizes.rope | sections}


class Qwen3VlMoe(Qwen3Vl, Qwen3Moe):
    architecture, model_type, wrappers = "qwen3vlmoe", "qwen3_vl_moe_text", ["qwen3_vl_moe"]
    defaults = {"num_key_value_heads": 16, "moe_intermediate_size": 1408}
    defaults |= {"num_local_experts": 60, "num_experts_per_tok": 4}
    inert_keys = ["intermediate_size", "norm_topk_prob"]
    llamacpp_labels = {**Qwen3Moe.llamacpp_labels, **Qwen3Vl.llamacpp_labels}
    # The published checkpoints store the fused experts by column, and transformers saves them by row.
    expert_block = expert_places("ffn_out", either_way=True)

    normalized = override(hf=None, gguf=None, default=True)

    @staticmethod
    def tiny(sizes: TinySizes) -> dict[str, Any]:
        # Square matrices would not show which way they are stored.
        return Qwen3Vl.tiny(sizes) | {"num_experts": 11, "num_experts_per_tok": 3, "moe_intermediate_size": 160}
