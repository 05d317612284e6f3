"""The checks that judge or trace a model."""

from pathlib import Path
from typing import Any

from logitproof.check import Check, Context
from logitproof.engines.registry import BackendSettings
from logitproof.results.result import CheckResult
from logitproof.verify.settings import ParitySettings, TraceSettings, VerifySettings


class _EngineCheck(Check):
    uses_backend = True

    def needs_gguf(self, backend: BackendSettings) -> bool:
        return True


class TraceCheck(TraceSettings, _EngineCheck):
    takes_generic_family = True

    def needs_gguf(self, backend: BackendSettings) -> bool:
        return backend.name == "llamacpp"

    def decisive(self, context: Context) -> dict[str, Any]:
        return {"format": Path(self.out).suffix.lower()}

    def run(self, context: Context) -> CheckResult:
        from logitproof.verify.trace import trace

        return trace(context.subject, context.backend, self)


class VerifyCheck(VerifySettings, _EngineCheck):
    takes_generic_family = True
    judges_files = True

    @property
    def reads_weights(self) -> bool:
        return not self.headers_only

    def is_replayable(self) -> bool:
        # A file that is not read has no hash by which its run could be found.
        return self.reads_weights

    def run(self, context: Context) -> CheckResult:
        if self.headers_only:
            from logitproof.verify.headers import verify_headers

            return verify_headers(context.subject, context.backend, self)
        from logitproof.verify.verify import verify

        return verify(context.subject, context.backend, self)


class ParityCheck(ParitySettings, _EngineCheck):
    def run(self, context: Context) -> CheckResult:
        from logitproof.verify.parity import parity

        return parity(context.native, context.backend, self)
