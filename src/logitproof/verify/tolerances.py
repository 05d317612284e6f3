"""The tolerance profiles of `conf/tolerance/`. No flag or override changes one."""

from functools import cache, partial
from typing import Literal

from logitproof.errors import InputError
from logitproof.formats.thresholds import tolerance_file
from logitproof.formats.validation import Closed, Schema, validated


class Emulation(Closed):
    """A tighter limit, for the error that remains once the engine's rounding is repeated."""

    scale_type: Literal["float16", "float32"]
    limit: float
    noise_floor: float
    smallest_fault: float


class StepProfile(Closed):
    limit: float
    block: int
    smallest_normal: float
    rope_doubles_at: int | None = None
    emulation: Emulation | None = None
    noise_floor: dict[str, float]
    smallest_fault: float


class ForwardProfile(Closed):
    tap_limit: float
    logprob_limit: float
    max_tokens: int
    noise_floor: dict[str, float]
    smallest_fault: float


class SpanProfile(Closed):
    row_limit: float
    typical_limit: float
    gain_limit: float
    gain_sigmas: float
    draws: int
    draws_before_failing: int
    noise_floor: dict[str, float]
    smallest_fault: dict[str, float]


class SweepProfile(Closed):
    kl_limit: float
    logprob_limit: float
    relative_limit: float


class WeightProfile(Closed):
    block_limit: float
    row_limit: float
    typical_limit: float
    gain_limit: float
    underflow: float
    noise_floor: dict[str, float]
    smallest_fault: float | None


class PackedProfile(Closed):
    limits: dict[str, float]
    noise_floor: dict[str, float]
    arithmetic: float
    underflow: float
    most_clipped: float
    optimized_share: float
    feedback_chance: float
    fold_correlation: float
    fold_error: float


def _profile(schema: type[Schema], name: str) -> Schema:
    return validated(schema, tolerance_file(name), f"tolerance {name}")


step_profile = cache(partial(_profile, StepProfile))
forward_profile = cache(partial(_profile, ForwardProfile, "forward"))
span_profile = cache(partial(_profile, SpanProfile, "span"))
sweep_profile = cache(partial(_profile, SweepProfile, "sweep"))
packed_profile = cache(partial(_profile, PackedProfile, "packed"))


def noise_floor(profile: str) -> float:
    """Returns the worst honest error that was measured for a comparison's `profile`."""
    kind, *rest = profile.split(".")
    if kind == "packed":
        return packed_profile().noise_floor.get(rest[0]) or packed_profile().limits[rest[0]]
    if kind == "weights":
        weights = _weight_profiles()[rest[0]]
        return weights.noise_floor.get(rest[1]) or float(getattr(weights, f"{rest[1]}_limit"))
    return span_profile().noise_floor[rest[0]] if kind == "span" else max(step_profile(kind).noise_floor.values())


def weight_profile(type_name: str, importance: bool) -> tuple[str, WeightProfile]:
    """Returns a profile's name and the profile. An importance matrix sacrifices some weights, so it has wider ones."""
    # Whole numbers are never rounded.
    type_name = "F32" if type_name in ("I8", "I16", "I32", "I64") else type_name
    names = [type_name, f"{type_name}+importance"]
    for name in reversed(names) if importance else names:
        if name in _weight_profiles():
            return name, _weight_profiles()[name]
    raise InputError(f"the rounding of type {type_name} has not been measured, so it cannot be judged")


@cache
def _weight_profiles() -> dict[str, WeightProfile]:
    types = tolerance_file("weights")
    return {name: validated(WeightProfile, values, f"tolerance weights.{name}") for name, values in types.items()}
