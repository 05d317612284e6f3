"""The checks that sweep a model."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, PositiveInt, model_validator

from logitproof.ablation.components import require_known
from logitproof.ablation.task import Ablation, Positions
from logitproof.check import ByteCount, Context, DeviceCheck, PromptedCheck
from logitproof.formats.validation import comma_separated
from logitproof.results.result import CheckResult


class AblateSettings(DeviceCheck, PromptedCheck):
    name: Literal["ablate"]
    max_tokens: PositiveInt
    components: Annotated[list[str], BeforeValidator(comma_separated), AfterValidator(require_known)]
    top: PositiveInt | None = None
    greedy: PositiveInt | None = None
    ablation: Ablation
    positions: Positions | None = None
    tf32: bool
    memory: ByteCount
    html: str | None

    resumable = True

    @model_validator(mode="after")
    def _can_be_afforded(self) -> Self:
        if "neuron" in self.components and not self.top:
            raise ValueError("a model has too many neurons to measure each; add --top K, or name one: blk.3.neuron.17")
        if self.greedy and self.top:
            raise ValueError("--greedy looks for the smallest effects and --top for the largest, so give only one")
        return self

    def run(self, context: Context) -> CheckResult:
        from logitproof.ablation.ablate import ablate

        return ablate(context.native, self, context.resume_state)


class DeviceParitySettings(DeviceCheck):
    name: Literal["device_parity"]

    def run(self, context: Context) -> CheckResult:
        from logitproof.ablation.device_parity import device_parity

        return device_parity(context.native.model, self.device)
