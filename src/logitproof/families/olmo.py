"""OLMo 2 and 3, which normalize only what a sublayer adds to the residual stream, and Q and K across all heads."""

from dataclasses import replace

from logitproof.families import llama
from logitproof.families.decoder.family import DecoderFamily
from logitproof.families.gguf_keys import LOCAL_BASE, PATTERN, WINDOW
from logitproof.families.places import FFN, HEAD_NORMS, POST_NORMS, QKV

OLMO2 = DecoderFamily(
    architecture="olmo2",
    model_type="olmo2",
    block={**QKV, **HEAD_NORMS, **FFN, **POST_NORMS},
    defaults=llama.DEFAULTS | {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5, "attention_bias": False},
    norms_span_heads=True,
    local_period=4,
    scales_local_rope=False,
    llamacpp_keys=frozenset({WINDOW, PATTERN}),
    ignored_keys=frozenset({LOCAL_BASE}),
    needs_own_head=True,
)
OLMO3 = replace(
    OLMO2,
    model_type="olmo3",
    defaults={
        **OLMO2.defaults,
        # In transformers, a config's outer rope_theta reaches only the blocks without a window.
        **{"rope_theta": 5e5, "rope_local_base_freq": 5e5, "sliding_window": 4096, "layer_types": None},
    },
)
