"""A GGUF's metadata as a decoder's settings, with llama.cpp's defaults, and the reverse.

A key counts if llama.cpp reads it for that architecture, or if transformers has such a setting for the family. Where
only transformers has it, llama.cpp computes another model than the file describes, which is the engine's fault.
"""

from dataclasses import replace

from logitproof.families.decoder.settings import Decoder, local_layers
from logitproof.families.decoder.traits import Traits
from logitproof.families.experts import expert_keys
from logitproof.families.gguf_keys import (
    EXPERT_NORM,
    EXPERT_WIDTH,
    FFN_WIDTH,
    LOCAL_BASE,
    LOGIT_CAP,
    PATTERN,
    RMS_EPSILON,
    SCALE,
    SCORE_CAP,
    WINDOW,
    ArchitectureKeys,
    extent_keys,
)
from logitproof.families.rope_keys import read_rope
from logitproof.formats.gguf_writer import Plain
from logitproof.graph.rope import single
from logitproof.layers.attention import head_problem

_OF_SOME_FAMILIES = {WINDOW, PATTERN, LOCAL_BASE, SCALE, SCORE_CAP, LOGIT_CAP, EXPERT_WIDTH, EXPERT_NORM}


def read_keys(family: Traits, keys: ArchitectureKeys, ignored: frozenset[str]) -> Decoder:
    keys.assume(family.gguf_defaults, hidden=_OF_SOME_FAMILIES - family.llamacpp_keys - ignored)
    extent = keys.extent()
    width, layers = extent["width"], extent["layers"]
    heads = keys.count("attention.head_count")
    kv_heads = keys.count("attention.head_count_kv", heads)
    head_size = keys.count("attention.key_length", width // heads)
    rotated = keys.count("rope.dimension_count", head_size)
    if problem := head_problem(heads, kv_heads, head_size, rotated):
        raise keys.error("attention.head_count", problem)
    keys.require("attention.value_length", head_size, default=width // heads)
    keys.require("attention.key_length_swa", head_size)
    keys.require("attention.value_length_swa", head_size)
    keys.require("rope.dimension_count_swa", rotated)
    rope = replace(read_rope(keys, rotated, extent["context_length"]), unrotated=head_size - rotated)
    window = keys.optional_size(WINDOW)
    pattern = keys.pattern(PATTERN, family.local_period)
    local = frozenset() if not window else local_layers(layers, pattern) if isinstance(pattern, int) else pattern
    local_base = keys.optional_real(LOCAL_BASE)
    local_rope = None
    if local and (local_base or not family.scales_local_rope):
        local_rope = rope if family.scales_local_rope else replace(rope.unscaled(), magnitude=1.0)
        local_rope = local_rope.with_base(local_base or rope.base)
    return Decoder(
        **extent,
        ffn_width=keys.size(FFN_WIDTH),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        norm_epsilon=keys.real(RMS_EPSILON, zero_allowed=True),
        rope=rope,
        attention_scale=keys.optional_real(SCALE) or _default_scale(family, layers, width // heads, head_size),
        causal=keys.flag("attention.causal", True),
        window=window if local else None,
        local_layers=local,
        local_rope=local_rope,
        score_cap=keys.optional_real(SCORE_CAP),
        logit_cap=keys.optional_real(LOGIT_CAP),
        activation="gelu_tanh" if "hidden_activation" in family.defaults else "silu",
        head_norms=family.has_head_norms,
    )


def _default_scale(family: Traits, layers: int, width_per_head: int, head_size: int) -> float:
    return single((width_per_head if layers == family.scaled_by_width_at else head_size) ** -0.5)


def gguf_keys(family: Traits, model: Decoder, rope_keys: dict[str, Plain]) -> dict[str, Plain]:
    usual_scale = _default_scale(family, model.layers, model.width // model.heads, model.head_size)
    unusual_pattern = model.window and model.local_layers != local_layers(model.layers, family.local_period)
    keys: dict[str, Plain | None] = {
        **extent_keys(model, model.prediction_layers),
        "feed_forward_length": model.ffn_width,
        "attention.head_count": model.heads,
        "attention.head_count_kv": model.kv_heads,
        "attention.key_length": model.head_size,
        "attention.value_length": model.head_size,
        RMS_EPSILON: model.norm_epsilon,
        **rope_keys,
        LOCAL_BASE: model.local_rope.base if model.local_rope else None,
        SCALE: None if model.attention_scale == usual_scale else model.attention_scale,
        WINDOW: model.window,
        PATTERN: model.flags(model.local_layers) if unusual_pattern else None,
        SCORE_CAP: model.score_cap,
        LOGIT_CAP: model.logit_cap,
    }
    keys |= expert_keys(model.experts) if model.experts else {}
    return {key: value for key, value in keys.items() if value is not None}
