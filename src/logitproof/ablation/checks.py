"""The checks that sweep a model."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, PositiveInt

from logitproof.ablation.components import require_known
from logitproof.check import Check, Context, PromptedCheck
from logitproof.formats.sizes import parse_size
from logitproof.formats.validation import comma_separated
from logitproof.results.result import CheckResult


class _DeviceCheck(Check):
    device: str

    def decisive(self, context: Context) -> dict[str, Any]:
        """The kind of card counts, and its number does not."""
        if self.device == "cpu":
            return {}
        from logitproof.ablation.sweep.device import Device

        return {"check.device": Device(self.device).name}


class AblateSettings(_DeviceCheck, PromptedCheck):
    name: Literal["ablate"]
    max_tokens: PositiveInt
    components: Annotated[list[str], BeforeValidator(comma_separated), AfterValidator(require_known)]
    ablation: Literal["zero", "mean"]
    tf32: bool
    memory: Annotated[int | None, BeforeValidator(lambda size: None if size is None else parse_size(size))]
    html: str | None

    resumable = True

    def run(self, context: Context) -> CheckResult:
        from logitproof.ablation.ablate import ablate

        return ablate(context.native, self, context.resume_state)


class DeviceParitySettings(_DeviceCheck):
    name: Literal["device_parity"]

    def run(self, context: Context) -> CheckResult:
        from logitproof.ablation.device_parity import device_parity

        return device_parity(context.native.model, self.device)
