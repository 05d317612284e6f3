"""The tolerance profiles of `conf/tolerance/`. No flag or override changes one."""

from functools import cache

from pydantic import BaseModel, ConfigDict

from logitproof.formats.validation import validated
from logitproof.locations import read_conf


class _Profile(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class StepProfile(_Profile):
    limit: float
    block: int
    smallest_normal: float
    rope_doubles_at: int | None = None
    noise_floor: dict[str, float]
    smallest_fault: float


class ForwardProfile(_Profile):
    tap_limit: float
    logprob_limit: float
    max_tokens: int
    noise_floor: dict[str, float]
    smallest_fault: float


class WeightProfile(_Profile):
    block_limit: float
    row_limit: float
    gain_limit: float
    underflow: float
    noise_floor: dict[str, float]
    smallest_fault: float | None


@cache
def step_profile(name: str) -> StepProfile:
    return validated(StepProfile, read_conf("tolerance", name), f"tolerance {name}")


@cache
def forward_profile() -> ForwardProfile:
    return validated(ForwardProfile, read_conf("tolerance", "forward"), "tolerance forward")


@cache
def weight_profiles() -> dict[str, WeightProfile]:
    types = read_conf("tolerance", "weights")
    return {name: validated(WeightProfile, values, f"tolerance weights.{name}") for name, values in types.items()}
