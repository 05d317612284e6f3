"""The checks that steer a model."""

from typing import Annotated, Literal

from pydantic import (
    Field,
    FiniteFloat,
    PositiveInt,
)

from logitproof.formats.validation import Closed


class CalibrateSettings(Closed):
    name: Literal["calibrate"]
    positive: str
    negative: str
    out: str
    layer: int | None
    strength: Annotated[float, Field(gt=0, le=1e6)] | None
    site: str | None
    hook: str | None
    mode: Literal["add", "project"]
    method: Literal["mean", "pca"]
    per_stream: bool
    max_tokens: PositiveInt
    new_tokens: PositiveInt
    html: str | None


class SteerSettings(Closed):
    name: Literal["steer"]
    vectors: Annotated[list[str], Field(min_length=1)]
    prompt: Annotated[str, Field(max_length=2**20)]
    alpha: FiniteFloat | None
    raw: bool
    any_model: bool
    new_tokens: PositiveInt
