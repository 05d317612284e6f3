"""The RoPE settings of `config.json`, read as transformers reads them."""

import math
from dataclasses import replace
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from logitproof.graph.rope import Rotary, Yarn, single

# Within float32's range, which is what GGUF stores.
Positive = Annotated[float, Field(gt=1e-37, lt=1e38)]
Size = Annotated[int, Field(gt=0, lt=2**32)]
KINDS = ("default", "linear", "llama3", "yarn", "longrope")


class _Settings(BaseModel):
    model_config = ConfigDict(extra="forbid")

    rope_theta: Positive
    partial_rotary_factor: Annotated[float, Field(gt=0, le=1)] = 1
    original_max_position_embeddings: Size


class Unscaled(_Settings):
    rope_type: Literal["default"]

    def rotary(self, pairs: int, context: int) -> Rotary:
        return Rotary(single(self.rope_theta), (1.0,) * pairs)


class Linear(_Settings):
    rope_type: Literal["linear"]
    factor: Positive

    def rotary(self, pairs: int, context: int) -> Rotary:
        return Rotary(single(self.rope_theta), (single(self.factor),) * pairs)


class Llama3(_Settings):
    rope_type: Literal["llama3"]
    factor: Positive
    low_freq_factor: Positive
    high_freq_factor: Positive

    def rotary(self, pairs: int, context: int) -> Rotary:
        """Fast pairs keep their frequency, slow ones are divided by `factor`, and those between blend."""
        frequencies = 1 / self.rope_theta ** (np.arange(pairs, dtype=np.float32) / pairs)
        # Reciprocals first, which rounds as llama.cpp's converter does.
        wavelengths = 1 / frequencies * (2 * math.pi)
        turns = 1 / wavelengths * self.original_max_position_embeddings
        with np.errstate(divide="ignore"):
            kept = np.clip((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor), 0, 1)
        return Rotary(single(self.rope_theta), tuple((1 / ((1 - kept) / self.factor + kept)).tolist()))


class YarnScaled(_Settings):
    rope_type: Literal["yarn"]
    factor: Positive | None
    attention_factor: Positive | None = None
    beta_fast: Positive | None = None
    beta_slow: Positive | None = None
    mscale: Positive | None = None
    mscale_all_dim: Positive | None = None
    truncate: Literal[True] = True
    finetuned: bool = False

    def rotary(self, pairs: int, context: int) -> Rotary:
        base, original = single(self.rope_theta), self.original_max_position_embeddings
        yarn = Yarn(single(self.factor or context / original), original, self.beta_fast or 32.0, self.beta_slow or 1.0)
        magnitude, gain = yarn.magnitude, yarn.magnitude - 1
        if self.mscale and self.mscale_all_dim:
            magnitude = (1 + gain * self.mscale) / (1 + gain * self.mscale_all_dim)
        return Rotary(base, yarn.factors(base, pairs), self.attention_factor or magnitude, yarn=yarn)


class LongRope(_Settings):
    rope_type: Literal["longrope"]
    short_factor: list[Positive]
    long_factor: list[Positive]
    factor: Positive | None = None
    attention_factor: Positive | None = None

    def rotary(self, pairs: int, context: int) -> Rotary:
        if not len(self.short_factor) == len(self.long_factor) == pairs:
            raise ValueError(f"short_factor and long_factor must each have {pairs} values")
        original = self.original_max_position_embeddings
        stretch = max(self.factor or context / original, 1)
        magnitude = self.attention_factor or math.sqrt(1 + math.log(stretch) / math.log(max(original, 2)))
        short, long = (tuple(map(single, table)) for table in (self.short_factor, self.long_factor))
        rotary = Rotary(single(self.rope_theta), short, magnitude)
        return rotary if short == long else replace(rotary, long_factors=long, long_after=original)


Rope = Annotated[Unscaled | Linear | Llama3 | YarnScaled | LongRope, Field(discriminator="rope_type")]


def rope_parameters(rotary: Rotary, head_size: int, context: int) -> dict[str, Any]:
    """The other direction. LongRoPE's tables can hold the factors of any kind."""
    shared = {"rope_theta": rotary.base}
    if rotary.size < head_size:
        # transformers rounds the product down.
        shared["partial_rotary_factor"] = (rotary.size + 0.5) / head_size
    if rotary == Rotary(rotary.base, (1.0,) * len(rotary.factors)):
        return shared | {"rope_type": "default"}
    return shared | {
        "rope_type": "longrope",
        "short_factor": list(rotary.factors),
        "long_factor": list(rotary.long_factors or rotary.factors),
        "factor": 1.0,
        "attention_factor": rotary.magnitude,
        "original_max_position_embeddings": rotary.long_after or context,
    }
