"""The RoPE settings of `config.json`, read as transformers reads them."""

import math
from dataclasses import replace
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from logitproof.families.config_keys import Config
from logitproof.families.limits import NonNegative, Positive, Size
from logitproof.graph.rope import STILL, Rope, Yarn, single
from logitproof.layers.attention import head_problem

LOCAL, GLOBAL = "sliding_attention", "full_attention"
"""These are transformers' names for the blocks with a window and for those without."""
_KINDS = ("default", "linear", "llama3", "yarn", "longrope", "proportional")


class _Scaling(BaseModel):
    model_config = ConfigDict(extra="forbid")

    rope_theta: Positive
    partial_rotary_factor: Annotated[float, Field(gt=0, le=1)] = 1
    original_max_position_embeddings: Size


class Unscaled(_Scaling):
    rope_type: Literal["default"]

    def rope(self, pairs: int, context: int) -> Rope:
        return Rope(base=single(self.rope_theta), factors=(1.0,) * pairs)


class LinearScaled(_Scaling):
    rope_type: Literal["linear"]
    factor: Positive

    def rope(self, pairs: int, context: int) -> Rope:
        return Rope(base=single(self.rope_theta), factors=(single(self.factor),) * pairs)


class Llama3(_Scaling):
    rope_type: Literal["llama3"]
    factor: Positive
    low_freq_factor: Positive
    high_freq_factor: Positive

    def rope(self, pairs: int, context: int) -> Rope:
        """Fast pairs keep their frequency, slow ones are divided by `factor`, and those between blend."""
        frequencies = 1 / self.rope_theta ** (np.arange(pairs, dtype=np.float32) / pairs)
        # Reciprocals first, which rounds as llama.cpp's converter does.
        wavelengths = 1 / frequencies * (2 * math.pi)
        turns = 1 / wavelengths * self.original_max_position_embeddings
        with np.errstate(divide="ignore"):
            kept = np.clip((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor), 0, 1)
        return Rope(base=single(self.rope_theta), factors=tuple((1 / ((1 - kept) / self.factor + kept)).tolist()))


class YarnScaled(_Scaling):
    rope_type: Literal["yarn"]
    factor: Positive | None
    attention_factor: Positive | None = None
    beta_fast: Positive | None = None
    beta_slow: Positive | None = None
    # transformers takes a zero in either of these for no value.
    mscale: NonNegative | None = None
    mscale_all_dim: NonNegative | None = None
    truncate: bool = True
    finetuned: bool = False

    def rope(self, pairs: int, context: int) -> Rope:
        base, original = single(self.rope_theta), self.original_max_position_embeddings
        betas = self.beta_fast or 32.0, self.beta_slow or 1.0
        yarn = Yarn(single(self.factor or context / original), original, *betas, whole_bounds=self.truncate)
        magnitude, gain = yarn.magnitude, yarn.magnitude - 1
        if self.mscale and self.mscale_all_dim:
            magnitude = (1 + gain * self.mscale) / (1 + gain * self.mscale_all_dim)
        return Rope(
            base=base, factors=yarn.factors(base, pairs), magnitude=self.attention_factor or magnitude, yarn=yarn
        )


class LongRope(_Scaling):
    rope_type: Literal["longrope"]
    short_factor: list[Positive]
    long_factor: list[Positive]
    factor: Positive | None = None
    attention_factor: Positive | None = None

    def rope(self, pairs: int, context: int) -> Rope:
        if not len(self.short_factor) == len(self.long_factor) == pairs:
            raise ValueError(f"short_factor and long_factor must each have {pairs} values")
        original = self.original_max_position_embeddings
        stretch = max(self.factor or context / original, 1)
        magnitude = self.attention_factor or math.sqrt(1 + math.log(stretch) / math.log(max(original, 2)))
        short, long = (tuple(map(single, table)) for table in (self.short_factor, self.long_factor))
        rope = Rope(base=single(self.rope_theta), factors=short, magnitude=magnitude)
        return rope if short == long else replace(rope, long_factors=long, long_after=original)


class Proportional(_Scaling):
    """Gemma 4 pairs the whole head, and only the fastest pairs turn."""

    rope_type: Literal["proportional"]
    factor: Positive = 1.0

    def rope(self, pairs: int, context: int) -> Rope:
        turning = int(self.partial_rotary_factor * pairs)
        factors = (single(self.factor),) * turning + (STILL,) * (pairs - turning)
        return Rope(base=single(self.rope_theta), factors=factors)


RopeParameters = Annotated[
    Unscaled | LinearScaled | Llama3 | YarnScaled | LongRope | Proportional, Field(discriminator="rope_type")
]


def head_rope(config: Config, given: Any, head_size: int, **outer: Any) -> Rope:
    """Reads the parameters of one kind of block. Older configs have some at their top level; `outer` replaces those."""
    outer = {**config.values, **outer}
    context = config.checked("max_position_embeddings", outer["max_position_embeddings"], Size)
    if isinstance(given, dict):
        given = {
            "rope_type": given.get("type", "default"),
            "rope_theta": outer["rope_theta"],
            "partial_rotary_factor": outer.get("partial_rotary_factor", 1.0),
            "original_max_position_embeddings": context,
        } | {key: value for key, value in given.items() if key != "type" and (value is not None or key == "factor")}
        # Only Phi-3 has this key outside, where it wins, and its first releases gave LongRoPE other names.
        if "original_max_position_embeddings" in outer:
            given["original_max_position_embeddings"] = outer["original_max_position_embeddings"]
            given["rope_type"] = "longrope" if given["rope_type"] in ("su", "yarn") else given["rope_type"]
        if given["rope_type"] not in _KINDS:
            raise config.variant(f"RoPE scaling is {given['rope_type']!r}")
    parameters = config.checked("rope_parameters", given, RopeParameters)
    rotated = head_size if isinstance(parameters, Proportional) else int(head_size * parameters.partial_rotary_factor)
    if rotated != head_size and "partial_rotary_factor" not in outer:
        raise config.variant("partial_rotary_factor is set")
    try:
        if problem := head_problem(1, 1, head_size, rotated):
            raise ValueError(problem)
        rope: Rope = parameters.rope(rotated // 2, context)
    except ValueError as error:
        raise config.error(str(error)) from error
    return replace(rope, unrotated=head_size - rotated)


def rope_parameters(rope: Rope, context: int) -> dict[str, Any]:
    """Writes a RoPE as `config.json` states it. LongRoPE's tables can hold the factors of any kind."""
    shared = {"rope_theta": rope.base}
    if rope.unrotated:
        # transformers rounds the product down.
        shared["partial_rotary_factor"] = (rope.size + 0.5) / rope.head_size
    if rope == replace(rope.unscaled(), magnitude=1.0):
        return shared | {"rope_type": "default"}
    return shared | {
        "rope_type": "longrope",
        "short_factor": list(rope.factors),
        "long_factor": list(rope.long_factors or rope.factors),
        "factor": 1.0,
        "attention_factor": rope.magnitude,
        "original_max_position_embeddings": rope.long_after or context,
    }
