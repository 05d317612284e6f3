"""RoPE settings of a checkpoint, as one divisor for each frequency."""

import math
from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

# Within float32's range, which is what GGUF stores.
Positive = Annotated[float, Field(gt=1e-37, lt=1e38)]


class Unscaled(BaseModel):
    model_config = ConfigDict(extra="forbid")

    rope_type: Literal["default"]
    rope_theta: Positive

    def factors(self, head_size: int) -> tuple[float, ...]:
        return (1.0,) * (head_size // 2)


class Linear(BaseModel):
    model_config = ConfigDict(extra="forbid")

    rope_type: Literal["linear"]
    rope_theta: Positive
    factor: Positive

    def factors(self, head_size: int) -> tuple[float, ...]:
        return (float(np.float32(self.factor)),) * (head_size // 2)


class Llama3(BaseModel):
    model_config = ConfigDict(extra="forbid")

    rope_type: Literal["llama3"]
    rope_theta: Positive
    factor: Positive
    low_freq_factor: Positive
    high_freq_factor: Positive
    original_max_position_embeddings: Positive

    def factors(self, head_size: int) -> tuple[float, ...]:
        """Fast pairs keep their frequency, slow ones are divided by `factor`, and those between blend."""
        frequencies = 1 / self.rope_theta ** (np.arange(0, head_size, 2, dtype=np.float32) / head_size)
        # Reciprocals first, which rounds as llama.cpp's converter does.
        wavelengths = 1 / frequencies * (2 * math.pi)
        turns = 1 / wavelengths * self.original_max_position_embeddings
        with np.errstate(divide="ignore"):
            kept = np.clip((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor), 0, 1)
        return tuple((1 / ((1 - kept) / self.factor + kept)).tolist())


Rope = Annotated[Unscaled | Linear | Llama3, Field(discriminator="rope_type")]
