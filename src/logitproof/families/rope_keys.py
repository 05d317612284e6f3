"""The RoPE settings of a GGUF, read as llama.cpp reads them, and the reverse."""

from dataclasses import replace

import numpy as np

from logitproof.families.family import GGUFValues
from logitproof.families.gguf_keys import LONG_FACTORS, ROPE_FACTORS, SHORT_FACTORS, ArchitectureKeys
from logitproof.formats.gguf_writer import Plain
from logitproof.graph.rope import Rope, Yarn


def read_rope(keys: ArchitectureKeys, rotated: int, context: int) -> Rope:
    file, pairs = keys.file, rotated // 2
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
    rope = Rope(base=base, factors=short, magnitude=magnitude, yarn=yarn)
    return rope if long == short else replace(rope, long_factors=long, long_after=original)


def rope_values(rope: Rope) -> GGUFValues:
    keys: dict[str, Plain] = {}
    tables, magnitude = {}, rope.magnitude
    if yarn := rope.yarn:
        keys = {"type": "yarn", "factor": yarn.factor, "original_context_length": yarn.original_context}
        if yarn != Yarn(yarn.factor, yarn.original_context, whole_bounds=yarn.whole_bounds):
            keys |= {"yarn_beta_fast": yarn.beta_fast, "yarn_beta_slow": yarn.beta_slow}
        magnitude /= yarn.magnitude
    elif rope.long_factors:
        keys = {"type": "longrope", "original_context_length": rope.long_after}
        tables = {LONG_FACTORS: rope.long_factors, SHORT_FACTORS: rope.factors}
    elif len(set(rope.factors)) > 1:
        tables = {ROPE_FACTORS: rope.factors}
    elif rope.factors[0] != 1:
        keys = {"type": "linear", "factor": rope.factors[0]}
    if magnitude != 1:
        keys["attn_factor"] = magnitude
    scaling = {f"rope.scaling.{key}": value for key, value in keys.items()}
    written = {name: np.array(table, np.float32) for name, table in tables.items()}
    return {"rope.dimension_count": rope.size, "rope.freq_base": rope.base, **scaling}, written
