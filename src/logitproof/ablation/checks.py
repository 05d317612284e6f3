"""The checks that sweep a model."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, PositiveInt

from logitproof.ablation.components import require_known
from logitproof.check import Context, DeviceCheck, PromptedCheck, Size
from logitproof.formats.validation import comma_separated
from logitproof.results.result import CheckResult


class AblateSettings(DeviceCheck, PromptedCheck):
    name: Literal["ablate"]
    max_tokens: PositiveInt
    components: Annotated[list[str], BeforeValidator(comma_separated), AfterValidator(require_known)]
    ablation: Literal["zero", "mean"]
    tf32: bool
    memory: Size
    html: str | None

    resumable = True

    def run(self, context: Context) -> CheckResult:
        from logitproof.ablation.ablate import ablate

        return ablate(context.native, self, context.resume_state)


class DeviceParitySettings(DeviceCheck):
    name: Literal["device_parity"]

    def run(self, context: Context) -> CheckResult:
        from logitproof.ablation.device_parity import device_parity

        return device_parity(context.native.model, self.device)
