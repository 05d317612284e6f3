"""Qwen3-Next, which is Qwen3.5 with experts, but with a plain RoPE and with the delta net's inputs fused."""

from typing import Any, Literal

from logitproof.families.places import Places
from logitproof.families.qwen35 import Qwen35Moe
from logitproof.families.settings import config_key, override
from logitproof.families.tensor_map import Place
from logitproof.families.tiny import TinySizes
from logitproof.families.transforms import RowsByKeyHead
from logitproof.graph.builder import Builder, Tap
from logitproof.graph.rope import Rope
from logitproof.layers.recurrent import delta_net
from logitproof.layers.residual import project


class Qwen3Next(Qwen35Moe):
    architecture, model_type = "qwen3next", "qwen3_next"
    defaults = {"num_local_experts": 512, "num_experts_per_tok": 10}
    variant_keys, own_rope_keys, sections = ["mlp_only_layers"], [], ()
    llamacpp_labels = {**Qwen35Moe.llamacpp_labels, "embed": "model.embed_tokens"}

    decoder_sparse_step: Literal[1] = config_key(1)
    normalized = override(hf="norm_topk_prob", absent=True)

    def still_pairs(self, rope: Rope) -> set[int]:
        return set()

    def mix(self, g: Builder, x: Tap, layer: int) -> Tap:
        if layer in self.recurrent_layers:
            return project(g, "attn", delta_net(g, x, self.recurrent, self.norm, in_turns=False))
        return super().mix(g, x, layer)

    def block_places(self, layer: int) -> Places:
        places = super().block_places(layer)
        if layer not in self.recurrent_layers:
            return places
        # A checkpoint stores both fused tensors one key head at a time. GGUF keeps the value heads in that order.
        logits = Place("linear_attn.in_proj_ba", groups=self.key_heads), Place("ssm_ba", groups=self.key_heads)
        fused = "linear_attn.in_proj_qkvz"
        return {
            **places,
            "conv_in": (Place(fused, RowsByKeyHead(self.recurrent), groups=self.key_heads), "attn_qkv"),
            "scan_gate": (Place(fused, groups=self.key_heads), "attn_gate"),
            "write_logit": logits,
            "step_logit": logits,
            "decay": (places["decay"][0], Place("ssm_a", suffix=False)),
            "decay.bias": (places["decay.bias"][0], "ssm_dt"),
            "conv": (places["conv"][0], Place("ssm_conv1d", float32=True)),
            "attn_out": ("linear_attn.out_proj", "ssm_out"),
        }

    @staticmethod
    def tiny(sizes: TinySizes) -> dict[str, Any]:
        blocks = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
        return Qwen35Moe.tiny(sizes) | blocks | {"rope_parameters": sizes.rope | {"partial_rotary_factor": 0.5}}
