"""Gemma 2, and the text model of Gemma 3. Both normalize what a sublayer adds to the residual."""

from dataclasses import replace
from typing import Any, ClassVar

from logitproof.families.family import usual_scale, width_per_head
from logitproof.families.gguf_keys import LOCAL_BASE, LOGIT_CAP, PATTERN, SCALE, WINDOW
from logitproof.families.limits import Positive
from logitproof.families.llama_like import LlamaLike
from logitproof.families.places import HEAD_NORMS, LLAMA_BLOCK, POST_NORMS
from logitproof.families.rope_config import GLOBAL, LOCAL
from logitproof.families.settings import config_key, key, override
from logitproof.families.tiny import TinySizes
from logitproof.graph.operators import Scores
from logitproof.graph.rope import single


def _llamacpp_scale(model: "_Gemma") -> float:
    return single(width_per_head(model) ** -0.5) if model.layers == model.scaled_by_width_at else usual_scale(model)


class _Gemma(LlamaLike):
    defaults = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "tie_word_embeddings": True}
    inert_keys = ["hidden_act", "sliding_window_size"]
    variant_keys = ["use_bidirectional_attention"]
    block = {**LLAMA_BLOCK, **POST_NORMS, "ffn_norm": ("pre_feedforward_layernorm", "ffn_norm")}
    norm_offset, writes_config = 1.0, True
    scaled_by_width_at: ClassVar[int]
    """With this many blocks, llama.cpp takes the attention scale from width / heads."""

    attention_bias = config_key(False)
    layer_types = config_key(None)
    query_pre_attn_scalar: Positive | None = config_key(256)
    activation = key("hidden_activation", default="gelu_pytorch_tanh")
    embed_scale = key(default=lambda model: model.width**0.5)
    attention_scale: Positive = key(
        lambda model: (model.query_pre_attn_scalar or model.head_size) ** -0.5,
        SCALE,
        zero=_llamacpp_scale,
        write=lambda model: None if model.attention_scale == _llamacpp_scale(model) else model.attention_scale,
        ignored=True,
    )
    window = override(hf="sliding_window", gguf=WINDOW, default=4096)
    local_layers = override(gguf=PATTERN)
    local_base = override(gguf=LOCAL_BASE)
    logit_cap = key("final_logit_softcapping", LOGIT_CAP, default=None, zero=None)

    @staticmethod
    def tiny(sizes: TinySizes) -> dict[str, Any]:
        size = 2 * sizes.head_size
        return {"head_dim": size, "query_pre_attn_scalar": size, "sliding_window": sizes.window}


class Gemma2(_Gemma):
    architecture = model_type = "gemma2"
    defaults = {"vocab_size": 256000, "max_position_embeddings": 8192}
    local_period, scaled_by_width_at = 2, 46
    llamacpp_labels = {"embed": "inp_scaled", "scores": "kq_scaled_2"}

    window = override(absent=4096)
    score_cap: Positive | None = key(
        "attn_logit_softcapping", "attn_logit_softcapping", default=50.0, absent=50.0, zero=None
    )
    logit_cap = override(default=30.0, absent=30.0)

    def scores_in(self, layer: int) -> Scores:
        return replace(super().scores_in(layer), cap=self.score_cap)

    @staticmethod
    def tiny(sizes: TinySizes) -> dict[str, Any]:
        return _Gemma.tiny(sizes) | {"attn_logit_softcapping": 5.0, "final_logit_softcapping": 8.0}


class Gemma3(_Gemma):
    architecture, model_type, wrappers = "gemma3", "gemma3_text", ["gemma3"]
    defaults = {"vocab_size": 262208, "max_position_embeddings": 131072, "rope_theta": 1e6, "rope_local_base_freq": 1e4}
    block = {**_Gemma.block, **HEAD_NORMS}
    local_period, scaled_by_width_at, scales_local_rope = 6, 62, False
    llamacpp_labels = {"embed": "inp_scaled"}

    sliding_window_pattern = config_key(6)
    local_base = override(absent=1e4)

    @staticmethod
    def tiny(sizes: TinySizes) -> dict[str, Any]:
        ropes = {GLOBAL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6}, LOCAL: sizes.rope}
        return _Gemma.tiny(sizes) | {"num_hidden_layers": 6, "rope_parameters": ropes}
