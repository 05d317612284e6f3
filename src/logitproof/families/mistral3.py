"""Ministral 3, whose attention sharpens each time that the position passes another original context."""

from dataclasses import replace
from typing import Any

from logitproof.families.limits import Finite, NonNegative, Size
from logitproof.families.llama import Mistral
from logitproof.families.rope import ORIGINAL_CONTEXT
from logitproof.families.settings import key
from logitproof.families.tiny import TinySizes
from logitproof.graph.operators import Scores
from logitproof.graph.rope import Rope


class Ministral3(Mistral):
    architecture, model_type = "mistral3", "ministral3"
    defaults = {"max_position_embeddings": 262144, "head_dim": 128, "rms_norm_eps": 1e-5, "sliding_window": None}
    usual_rope = {"type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16384}
    usual_rope |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
    own_rope_keys = ["llama_4_scaling_beta", "max_position_embeddings"]
    reads_yarn_betas, writes_config = True, False

    growth: NonNegative = key(
        lambda model: model.rope_parameter("llama_4_scaling_beta", NonNegative),
        "attention.temperature_scale",
        zero=0.0,
        write=lambda model: model.growth or None,
    )
    growth_period: Size = key(
        lambda model: model.rope_parameter("original_max_position_embeddings", Size),
        ORIGINAL_CONTEXT,
        zero=lambda model: model.context_length,
        when=lambda model: model.growth,
    )

    def gguf_rope(self) -> Rope:
        rope, share = super().gguf_rope(), self.keys.get("rope.scaling.yarn_log_multiplier", Finite, zero=0.0)
        return replace(rope, magnitude=rope.magnitude / (1 + share * (rope.yarn.magnitude - 1))) if rope.yarn else rope

    def scores_in(self, layer: int) -> Scores:
        return replace(super().scores_in(layer), growth=self.growth, growth_period=self.growth_period or 1)

    @staticmethod
    def tiny(sizes: TinySizes) -> dict[str, Any]:
        growth = {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}
        return {"head_dim": 2 * sizes.head_size, "rope_parameters": sizes.yarn | growth}
