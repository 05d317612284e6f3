"""The checks that judge or trace a model."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveInt

from logitproof.check import Context, DeviceCheck, PromptedCheck
from logitproof.engines.registry import BackendSettings
from logitproof.formats.validation import causes_among, comma_separated
from logitproof.results.causes import CAUSES
from logitproof.results.result import CheckResult

OPTIMIZED_ROUNDING = "optimized_rounding"


def _allowable(given: list[str]) -> list[str]:
    return causes_among(given, {*CAUSES, "inconclusive", OPTIMIZED_ROUNDING})


class _EngineCheck(PromptedCheck):
    uses_backend = True

    def needs_gguf(self, backend: BackendSettings) -> bool:
        return True


class TraceSettings(_EngineCheck):
    name: Literal["trace"]
    out: str
    index: NonNegativeInt
    taps: list[str]
    max_tokens: PositiveInt

    def needs_gguf(self, backend: BackendSettings) -> bool:
        return backend.name == "llamacpp"

    def decisive(self, context: Context) -> dict[str, Any]:
        return {"format": Path(self.out).suffix.lower()}

    def run(self, context: Context) -> CheckResult:
        from logitproof.verify.trace import trace

        return trace(context.native, context.backend, self)


class VerifySettings(DeviceCheck, _EngineCheck):
    name: Literal["verify"]
    html: str | None
    max_tokens: PositiveInt
    allow: Annotated[list[str], BeforeValidator(comma_separated), AfterValidator(_allowable)] = Field([])
    strict: bool = False

    takes_generic_family = True
    judges_files = True

    def run(self, context: Context) -> CheckResult:
        from logitproof.verify.verify import verify

        return verify(context.subject, context.backend, self)


class ParitySettings(_EngineCheck):
    name: Literal["parity"]

    def run(self, context: Context) -> CheckResult:
        from logitproof.verify.parity import parity

        return parity(context.native, context.backend, self)
