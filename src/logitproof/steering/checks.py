"""The checks that steer a model."""

from logitproof.check import Check, Context, Inputs
from logitproof.engines.probes import contrast_file
from logitproof.errors import InputError
from logitproof.locations import user_path
from logitproof.results.result import CheckResult
from logitproof.steering.settings import CalibrateSettings, SteerSettings


class CalibrateCheck(CalibrateSettings, Check):
    takes_generic_family = True

    def inputs(self) -> Inputs:
        return {"positive": (contrast_file(self.positive),), "negative": (contrast_file(self.negative),)}

    def run(self, context: Context) -> CheckResult:
        from logitproof.steering.calibrate import calibrate

        return calibrate(context.subject, self)


class SteerCheck(SteerSettings, Check):
    takes_generic_family = True

    def inputs(self) -> Inputs:
        return {"vectors": tuple(map(user_path, self.vectors))}

    def require_inputs(self) -> None:
        if absent := [path for path in self.inputs()["vectors"] if not path.is_file()]:
            raise InputError(f"{absent[0]}: no such file")

    def run(self, context: Context) -> CheckResult:
        from logitproof.steering.steer import steer

        return steer(context.subject, self)
