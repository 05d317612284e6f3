"""GPT-2: LayerNorm, learned positions, an ungated FFN, and biases everywhere."""

from typing import Any, Literal

from logitproof.families.layer_norm import LayerNormed
from logitproof.families.settings import config_key, override
from logitproof.families.tensor_map import Place
from logitproof.families.tiny import TinySizes


class Gpt2(LayerNormed):
    architecture = model_type = "gpt2"
    defaults = {"vocab_size": 50257, "max_position_embeddings": 1024, "hidden_size": 768}
    defaults |= {"num_hidden_layers": 12, "num_attention_heads": 12, "tie_word_embeddings": True}
    fallback_names = {"n_embd": "hidden_size", "n_positions": "max_position_embeddings"}
    fallback_names |= {"n_head": "num_attention_heads", "n_layer": "num_hidden_layers"}
    inert_keys = ["n_ctx", "reorder_and_upcast_attn", "task_specific_params", "summary_.*"]
    variant_keys = [*LayerNormed.variant_keys, "scale_attn_by_inverse_layer_idx"]
    blocks, buffers = "transformer.h", r".*\.attn\.(masked_)?bias"
    outside = {
        "embed": ("transformer.wte", "token_embd"),
        "embed.positions": ("transformer.wpe", Place("position_embd", float32=True)),
        "final_norm": ("transformer.ln_f", "output_norm"),
        "logits": ("lm_head", "output"),
    }
    block = {
        "attn_norm": ("ln_1", "attn_norm"),
        **dict.fromkeys("qkv", (Place("attn.c_attn", by_column=True), "attn_qkv")),
        "attn_out": (Place("attn.c_proj", by_column=True), "attn_output"),
        "ffn_norm": ("ln_2", "ffn_norm"),
        "up": (Place("mlp.c_fc", by_column=True), "ffn_up"),
        "ffn_out": (Place("mlp.c_proj", by_column=True), "ffn_down"),
    }
    llamacpp_labels = {"embed": "inpL"}

    ffn_width = override(hf="n_inner", null=lambda model: 4 * model.width)
    epsilon = override(hf="layer_norm_epsilon")
    activation = override(hf="activation_function", default="gelu_new")
    scale_attn_weights: Literal[True] = config_key(True)

    @staticmethod
    def tiny(sizes: TinySizes) -> dict[str, Any]:
        return {"activation_function": "gelu_new"}
