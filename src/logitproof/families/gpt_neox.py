"""GPT-NeoX and Pythia: GPT-2's block with RoPE on a part of each head, and usually attention beside the FFN."""

from typing import Any

from logitproof.families.layer_norm import LayerNormed
from logitproof.families.limits import Positive
from logitproof.families.places import NORMS, OUTSIDE, Places
from logitproof.families.rope import WithRope
from logitproof.families.rope_config import head_rope
from logitproof.families.settings import config_key, key
from logitproof.families.tensor_map import Place
from logitproof.families.tiny import TinySizes
from logitproof.graph.rope import Rope


class GptNeoX(WithRope, LayerNormed):
    architecture, model_type = "gptneox", "gpt_neox"
    defaults = {"vocab_size": 50432, "hidden_size": 6144, "intermediate_size": 24576, "max_position_embeddings": 2048}
    defaults |= {"num_hidden_layers": 44, "num_attention_heads": 64}
    inert_keys = ["partial_rotary_factor", "is_decoder"]
    blocks, buffers = "gpt_neox.layers", r".*\.attention\.(masked_)?bias|.*\.rotary_emb\.inv_freq"
    renames = {r"^embed_out\.": "lm_head."}
    outside = {
        **OUTSIDE,
        "embed": ("gpt_neox.embed_in", "token_embd"),
        "final_norm": ("gpt_neox.final_layer_norm", "output_norm"),
    }
    needs_own_head = True
    llamacpp_labels = {"block_out": ""}

    parallel = key("use_parallel_residual", "use_parallel_residual", default=True, absent=True, needed=True)
    attention_bias: bool = config_key(True)
    rotary_emb_base: Positive = config_key(1e4)
    rotary_pct: Positive = config_key(0.25)

    def config_rope(self) -> Rope:
        outer = {"rope_theta": self.rotary_emb_base, "partial_rotary_factor": self.rotary_pct}
        return head_rope(self.config, self.given_rope, self.head_size, **outer)

    def config_biases(self) -> set[str]:
        return super().config_biases() if self.attention_bias else {"up", "ffn_out"}

    def block_places(self, layer: int) -> Places:
        return {
            **NORMS,
            **dict.fromkeys("qkv", (Place("attention.query_key_value", groups=self.heads), "attn_qkv")),
            "attn_out": ("attention.dense", "attn_output"),
            "up": ("mlp.dense_h_to_4h", "ffn_up"),
            "ffn_out": ("mlp.dense_4h_to_h", "ffn_down"),
        }

    @staticmethod
    def tiny(sizes: TinySizes) -> dict[str, Any]:
        return {"hidden_act": "gelu_pytorch_tanh", "rope_parameters": sizes.rope | {"partial_rotary_factor": 0.5}}
