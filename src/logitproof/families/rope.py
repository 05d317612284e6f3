"""RoPE as a setting of a family, and its GGUF keys, read as llama.cpp reads them."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from logitproof.families.family import Family
from logitproof.families.gguf_keys import (
    LONG_FACTORS,
    ROPE_BASE,
    ROPE_FACTORS,
    ROTATED,
    SHORT_FACTORS,
    ArchitectureKeys,
)
from logitproof.families.limits import Count, Positive, Size
from logitproof.families.rope_config import head_rope
from logitproof.families.settings import key
from logitproof.formats.gguf_writer import Plain
from logitproof.formats.stored import Array
from logitproof.graph.rope import Rope, Yarn
from logitproof.layers.attention import head_problem

ORIGINAL_CONTEXT = "rope.scaling.original_context_length"


class WithRope(Family):
    """A family reads `partial_rotary_factor` only if its `defaults` have that key."""

    defaults = {"rope_theta": 1e4, "rope_scaling": None, "rope_parameters": None}
    usual_rope: ClassVar[dict[str, Any]] = {}
    """transformers uses these parameters where a config has none."""
    own_rope_keys: ClassVar[list[str]] = []
    """These keys stand among the RoPE parameters, but the family reads them itself or ignores them."""

    rope: Rope = key(
        lambda model: model.config_rope(),
        ROPE_BASE,
        read=lambda model: model.gguf_rope(),
        write=lambda model: model.rope_keys(),
    )

    @property
    def given_rope(self) -> dict[str, Any]:
        given = self.config.values["rope_scaling"] or self.config.values["rope_parameters"] or self.usual_rope
        if not isinstance(given, dict):
            raise self.config.error("rope_parameters and rope_scaling must be objects")
        return given

    def rope_parameter(self, name: str, kind: Any, default: Any = None) -> Any:
        return self.config.checked(name, self.given_rope.get(name, default), kind)

    def config_rope(self) -> Rope:
        given = {name: value for name, value in self.given_rope.items() if name not in self.own_rope_keys}
        return head_rope(self.config, given, self.head_size)

    def gguf_rope(self) -> Rope:
        rotated = self.keys.get(ROTATED, Count, absent=self.head_size)
        self.refuse(head_problem(1, 1, self.head_size, rotated), ROTATED)
        return replace(read_rope(self.keys, rotated, self.context_length), unrotated=self.head_size - rotated)

    def rope_in(self, layer: int) -> Rope:
        return self.rope

    def rope_keys(self) -> dict[str, Plain]:
        return rope_values(self.rope)[0]

    def gguf_tables(self) -> dict[str, Array]:
        return {name: table for name, table in rope_values(self.rope)[1].items() if name in self.rope_tables}


def read_rope(keys: ArchitectureKeys, rotated: int, context: int) -> Rope:
    file, pairs = keys.file, rotated // 2
    base = keys.get(ROPE_BASE, Positive, absent=1e4)
    kind = keys.get("rope.scaling.type", str, absent="linear")
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise keys.variant(f"RoPE scaling is {kind!r}")
    factor = keys.get("rope.scaling.factor", Positive, zero=keys.get("rope.scale_linear", Positive, zero=1.0))
    original = keys.get(ORIGINAL_CONTEXT, Size, zero=context)
    fast = keys.get("rope.scaling.yarn_beta_fast", Positive, zero=32.0)
    slow = keys.get("rope.scaling.yarn_beta_slow", Positive, zero=1.0)
    stated = keys.get("rope.scaling.yarn_attn_factor", Positive, zero=None)
    keys.get("rope.scaling.finetuned", bool, absent=False)
    yarn = Yarn(factor, original, fast, slow) if kind == "yarn" else None
    scaling = np.array(yarn.factors(base, pairs)) if yarn else np.full(pairs, 1.0 if kind == "none" else factor)
    magnitude = keys.get("rope.scaling.attn_factor", Positive, absent=1.0)
    if yarn:
        magnitude *= stated or yarn.magnitude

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


def rope_values(rope: Rope) -> tuple[dict[str, Plain], dict[str, Array]]:
    """Returns the keys and the tables of factors that state a RoPE."""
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
    scaling = {f"rope.scaling.{name}": value for name, value in keys.items()}
    written = {name: np.array(table, np.float32) for name, table in tables.items()}
    return {ROTATED: rope.size, ROPE_BASE: rope.base, **scaling}, written
