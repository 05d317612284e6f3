"""The checks that sweep a model."""

from typing import Literal

from pydantic import field_validator

from logitproof.ablation.components import require_known
from logitproof.ablation.settings import AblateSettings
from logitproof.check import Check, Context
from logitproof.formats.options import DeviceName
from logitproof.results.result import CheckResult


class AblateCheck(AblateSettings, Check):
    takes_generic_family = True
    resumable = True

    _known_components = field_validator("components")(require_known)

    def run(self, context: Context) -> CheckResult:
        from logitproof.ablation.ablate import ablate

        return ablate(context.subject, self, context.resume_state)


class DeviceParityCheck(Check):
    name: Literal["device_parity"] = "device_parity"
    device: DeviceName = "cuda"

    def run(self, context: Context) -> CheckResult:
        from logitproof.ablation.device_parity import device_parity

        return device_parity(context.native.model, self.device)
