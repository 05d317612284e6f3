"""OLMo 2 and 3, which normalize only what a sublayer adds to the residual stream, and Q and K across all heads."""

from typing import Any

from logitproof.families.gguf_keys import LOCAL_BASE, PATTERN, WINDOW
from logitproof.families.llama_like import LlamaLike
from logitproof.families.places import FFN, HEAD_NORMS, POST_NORMS, QKV
from logitproof.families.rope_config import GLOBAL, LOCAL
from logitproof.families.settings import config_key, override
from logitproof.families.tiny import TinySizes


class Olmo2(LlamaLike):
    architecture = model_type = "olmo2"
    defaults = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5}
    block = {**QKV, **HEAD_NORMS, **FFN, **POST_NORMS}
    norms_span_heads = needs_own_head = writes_config = True
    local_period, scales_local_rope = 4, False

    attention_bias = config_key(False)
    window = override(gguf=WINDOW)
    local_layers = override(gguf=PATTERN)
    local_base = override(gguf=LOCAL_BASE, ignored=True)


class Olmo3(Olmo2):
    model_type = "olmo3"
    # In transformers, a config's outer rope_theta reaches only the blocks without a window.
    defaults = {"rope_theta": 5e5, "rope_local_base_freq": 5e5}

    layer_types = config_key(None)
    window = override(hf="sliding_window", default=4096)

    @staticmethod
    def tiny(sizes: TinySizes) -> dict[str, Any]:
        ropes = {GLOBAL: sizes.yarn, LOCAL: sizes.rope}
        return {"num_hidden_layers": sizes.more_layers, "sliding_window": sizes.window, "rope_parameters": ropes}
