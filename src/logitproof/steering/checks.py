"""The checks that steer a model."""

from typing import Annotated, Literal

from pydantic import Field, FiniteFloat, PositiveInt

from logitproof.check import Check, Context, DeviceCheck, Inputs
from logitproof.engines.probes import contrast_file
from logitproof.errors import InputError
from logitproof.locations import user_path
from logitproof.results.result import CheckResult


class CalibrateSettings(DeviceCheck):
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

    takes_generic_family = True

    def inputs(self) -> Inputs:
        return {"positive": (contrast_file(self.positive),), "negative": (contrast_file(self.negative),)}

    def run(self, context: Context) -> CheckResult:
        from logitproof.steering.calibrate import calibrate

        return calibrate(context.subject, self)


class SteerSettings(Check):
    name: Literal["steer"]
    vectors: Annotated[list[str], Field(min_length=1)]
    prompt: Annotated[str, Field(max_length=2**20)]
    alpha: FiniteFloat | None
    raw: bool
    any_model: bool
    new_tokens: PositiveInt

    takes_generic_family = True

    def inputs(self) -> Inputs:
        return {"vectors": tuple(map(user_path, self.vectors))}

    def require_inputs(self) -> None:
        if absent := [path for path in self.inputs()["vectors"] if not path.is_file()]:
            raise InputError(f"{absent[0]}: no such file")

    def run(self, context: Context) -> CheckResult:
        from logitproof.steering.steer import steer

        return steer(context.subject, self)
