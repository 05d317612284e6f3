"""A GGUF's metadata as a Spec, with llama.cpp's defaults, and the reverse.

A key counts if llama.cpp reads it for that architecture, or if transformers has such a setting for the family. Where
only transformers has it, llama.cpp computes another model than the file describes, which is the engine's fault.
"""

from dataclasses import replace

import numpy as np
from gguf import ExpertGatingFuncType

from logitproof.families.decoder.settings import Spec, grouped_heads, head_problem, local_layers
from logitproof.families.family import Family
from logitproof.families.gguf_keys import (
    EXPERT_NORM,
    EXPERT_WIDTH,
    LOCAL_BASE,
    LOGIT_CAP,
    LONG_FACTORS,
    PATTERN,
    ROPE_FACTORS,
    SCALE,
    SCORE_CAP,
    SHORT_FACTORS,
    WINDOW,
    ArchitectureKeys,
)
from logitproof.formats.gguf_reader import GGUFFile
from logitproof.formats.gguf_writer import Plain
from logitproof.formats.stored import Array
from logitproof.graph.rope import Rotary, Yarn, single

_OF_SOME_FAMILIES = {WINDOW, PATTERN, LOCAL_BASE, SCALE, SCORE_CAP, LOGIT_CAP, EXPERT_WIDTH, EXPERT_NORM}


def read_gguf_spec(family: Family, file: GGUFFile) -> tuple[Spec, tuple[str, ...]]:
    """With the keys that say more than the Spec does, and that neither llama.cpp nor transformers would read."""
    keys = ArchitectureKeys(file, family.gguf_defaults, _OF_SOME_FAMILIES - family.llamacpp_keys - family.ignored_keys)
    width, layers = keys.size("embedding_length"), keys.count("block_count")
    heads = keys.count("attention.head_count")
    kv_heads = keys.count("attention.head_count_kv", heads)
    head_size = keys.count("attention.key_length", width // heads)
    rotated = keys.count("rope.dimension_count", head_size)
    if problem := head_problem(heads, kv_heads, head_size, rotated):
        raise keys.error("attention.head_count", problem)
    keys.require("attention.value_length", head_size, default=width // heads)
    context = keys.size("context_length")
    rotary = _rotary(keys, file, rotated // 2, context)
    window = keys.optional_size(WINDOW)
    pattern = keys.pattern(PATTERN, layers, family.local_period)
    local = frozenset() if not window else local_layers(layers, pattern) if isinstance(pattern, int) else pattern
    local_base = keys.optional_real(LOCAL_BASE)
    local_rotary = None
    if local and local_base:
        # Gemma 3, which has a default for it, also leaves its local blocks unscaled.
        unscaled = LOCAL_BASE in family.gguf_defaults
        local_rotary = Rotary(local_base, (1.0,) * (rotated // 2)) if unscaled else rotary.with_base(local_base)
    spec = Spec(
        vocab_size=keys.vocab_size(),
        width=width,
        ffn_width=keys.size("feed_forward_length"),
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        head_map=grouped_heads(heads, kv_heads),
        context_length=context,
        norm_epsilon=keys.real("attention.layer_norm_rms_epsilon", zero_allowed=True),
        rotary=rotary,
        attention_scale=keys.optional_real(SCALE) or _default_scale(family, layers, width // heads, head_size),
        causal=keys.flag("attention.causal", True),
        tied_head="output.weight" not in file.tensors,
        window=window if local else None,
        local_layers=local,
        local_rotary=local_rotary,
        score_cap=keys.optional_real(SCORE_CAP),
        logit_cap=keys.optional_real(LOGIT_CAP),
        activation="gelu_tanh" if "hidden_activation" in family.defaults else "silu",
        **family.structure(width),
    )
    if family.has_experts:
        spec = _with_experts(spec, keys, sized_apart="moe_intermediate_size" in family.defaults)
    else:
        keys.require("expert_count", 0)
        keys.require("expert_used_count", 0)
    _require_plain(keys, spec)
    implied = gguf_values(family, spec)[0] | {"attention.head_dim": head_size, SCALE: spec.attention_scale}
    implied.setdefault(EXPERT_NORM, False)
    implied |= {"expert_gating_func": int(ExpertGatingFuncType.SOFTMAX), "expert_weights_scale": 1.0}
    # Pooling comes after the last step of the Spec.
    unread = [key for key, value in keys.unread().items() if value != implied.get(key) and key != "pooling_type"]
    return spec, tuple(f"{family.architecture}.{key}" for key in unread)


def _require_plain(keys: ArchitectureKeys, spec: Spec) -> None:
    """llama.cpp reads these for every architecture."""
    keys.require("nextn_predict_layers", 0)
    keys.require("expert_group_count", 0, 1)
    keys.require("expert_group_used_count", 0, 1)
    keys.require("embedding_length_out", 0, spec.width)
    keys.require("attention.key_length_swa", spec.head_size)
    keys.require("attention.value_length_swa", spec.head_size)
    keys.require("rope.dimension_count_swa", spec.rotary.size)


def _default_scale(family: Family, layers: int, width_per_head: int, head_size: int) -> float:
    return single((width_per_head if layers == family.scaled_by_width_at else head_size) ** -0.5)


def _with_experts(spec: Spec, keys: ArchitectureKeys, sized_apart: bool) -> Spec:
    experts = keys.count("expert_count")
    used = keys.size("expert_used_count", limit=experts)
    return replace(
        spec,
        ffn_width=keys.optional_size(EXPERT_WIDTH) or spec.ffn_width // (used if sized_apart else 1),
        experts=experts,
        experts_used=used,
        routing_normalized=keys.flag(EXPERT_NORM, True),
    )


def _rotary(keys: ArchitectureKeys, file: GGUFFile, pairs: int, context: int) -> Rotary:
    base, kind = keys.real("rope.freq_base", 10000.0), keys.text("rope.scaling.type", "linear")
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise keys.variant(f"RoPE scaling is {kind!r}")
    older_key = keys.optional_real("rope.scale_linear")
    factor = keys.optional_real("rope.scaling.factor") or older_key or 1.0
    original = keys.optional_size("rope.scaling.original_context_length") or context
    fast = keys.optional_real("rope.scaling.yarn_beta_fast") or 32.0
    slow = keys.optional_real("rope.scaling.yarn_beta_slow") or 1.0
    stated = keys.optional_real("rope.scaling.yarn_attn_factor")
    keys.flag("rope.scaling.finetuned", False)
    yarn = Yarn(factor, original, fast, slow) if kind == "yarn" else None
    scaling = np.array(yarn.factors(base, pairs)) if yarn else np.full(pairs, 1.0 if kind == "none" else factor)
    magnitude = keys.real("rope.scaling.attn_factor", 1.0) * ((stated or yarn.magnitude) if yarn else 1.0)

    def scaled(*names: str) -> tuple[float, ...]:
        name = next((name for name in names if name in file.tensors), None)
        if name is None:
            return tuple(scaling.tolist())
        table = file.tensors[name]
        if table.shape != (pairs,) or table.type != "F32" or not (table.rows() > 0).all():
            raise file.tensor_error(name, f"expected {pairs} positive F32 values")
        return tuple((scaling * table.rows()[0]).tolist())

    short, long = scaled(ROPE_FACTORS, SHORT_FACTORS), scaled(ROPE_FACTORS, LONG_FACTORS)
    rotary = Rotary(base, short, magnitude, yarn=yarn)
    return rotary if long == short else replace(rotary, long_factors=long, long_after=original)


def gguf_values(family: Family, spec: Spec) -> tuple[dict[str, Plain], dict[str, Array]]:
    """The metadata, and the tensors that belong to the Spec. Read them back to learn whether they hold all of it."""
    rope_keys, tables = _rope_values(spec.rotary)
    usual_scale = _default_scale(family, spec.layers, spec.width // spec.heads, spec.head_size)
    unusual_pattern = spec.window and spec.local_layers != local_layers(spec.layers, family.local_period)
    keys: dict[str, Plain | None] = {
        "vocab_size": spec.vocab_size,
        "block_count": spec.layers,
        "context_length": spec.context_length,
        "embedding_length": spec.width,
        "feed_forward_length": spec.ffn_width,
        "attention.head_count": spec.heads,
        "attention.head_count_kv": spec.kv_heads,
        "attention.key_length": spec.head_size,
        "attention.value_length": spec.head_size,
        "attention.layer_norm_rms_epsilon": spec.norm_epsilon,
        "rope.dimension_count": spec.rotary.size,
        "rope.freq_base": spec.rotary.base,
        **rope_keys,
        LOCAL_BASE: spec.local_rotary.base if spec.local_rotary else None,
        SCALE: None if spec.attention_scale == usual_scale else spec.attention_scale,
        WINDOW: spec.window,
        PATTERN: [layer in spec.local_layers for layer in range(spec.layers)] if unusual_pattern else None,
        SCORE_CAP: spec.score_cap,
        LOGIT_CAP: spec.logit_cap,
    }
    if spec.experts:
        keys |= {
            "expert_count": spec.experts,
            "expert_used_count": spec.experts_used,
            EXPERT_WIDTH: spec.ffn_width,
            EXPERT_NORM: spec.routing_normalized,
        }
    written = {name: np.array(table, np.float32) for name, table in tables.items() if name in family.rope_tables}
    return {key: value for key, value in keys.items() if value is not None}, written


def _rope_values(rotary: Rotary) -> tuple[dict[str, Plain], dict[str, tuple[float, ...]]]:
    keys: dict[str, Plain] = {}
    tables, magnitude = {}, rotary.magnitude
    if yarn := rotary.yarn:
        keys = {"type": "yarn", "factor": yarn.factor, "original_context_length": yarn.original_context}
        if yarn != Yarn(yarn.factor, yarn.original_context):
            keys |= {"yarn_beta_fast": yarn.beta_fast, "yarn_beta_slow": yarn.beta_slow}
        magnitude /= yarn.magnitude
    elif rotary.long_factors:
        keys = {"type": "longrope", "original_context_length": rotary.long_after}
        tables = {LONG_FACTORS: rotary.long_factors, SHORT_FACTORS: rotary.factors}
    elif len(set(rotary.factors)) > 1:
        tables = {ROPE_FACTORS: rotary.factors}
    elif rotary.factors[0] != 1:
        keys = {"type": "linear", "factor": rotary.factors[0]}
    if magnitude != 1:
        keys["attn_factor"] = magnitude
    return {f"rope.scaling.{key}": value for key, value in keys.items()}, tables
