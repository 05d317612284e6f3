"""The checks that make, mend and measure a model's files."""

from pathlib import Path
from typing import Any, Literal

from pydantic import field_validator

from logitproof.check import MARKDOWN_FILE, QUALITY_PLOT, Check, Context, Inputs
from logitproof.engines.registry import BackendSettings
from logitproof.errors import InputError, suggestion
from logitproof.formats.importance import read_importance
from logitproof.formats.tensor_types import FILE_TYPES
from logitproof.locations import user_path
from logitproof.model.profile import ModelSettings
from logitproof.publish.chunks import read_long_text
from logitproof.publish.convert import convert, file_type
from logitproof.publish.fetch import fetch, profile_folder
from logitproof.publish.settings import (
    CALIBRATION_TEXT,
    QUALITY_TEXT,
    ConvertSettings,
    QualitySettings,
    QuantizeSettings,
    RepairSettings,
)
from logitproof.results.result import CheckResult


def gguf_path(profile: ModelSettings, type_name: str) -> Path:
    file_type(type_name)
    return profile_folder(profile) / f"{type_name.lower()}.gguf"


class FetchCheck(Check):
    name: Literal["fetch"] = "fetch"

    def decisive(self, context: Context) -> dict[str, Any]:
        profile = context.subject.profile
        return {"pin": profile and profile.model_dump(include={"hub"})}

    def run(self, context: Context) -> CheckResult:
        return fetch(context.native)


class ConvertCheck(ConvertSettings, Check):
    def type_name(self, context: Context) -> str:
        return context.type_name

    def outputs(self, context: Context) -> list[Path]:
        if self.out is not None:
            return [user_path(self.out)]
        if context.subject.profile is None:
            raise InputError("check.out must name the GGUF to write")
        return [gguf_path(context.subject.profile, context.type_name)]

    def decisive(self, context: Context) -> dict[str, Any]:
        return {"model.type": context.type_name.lower()}

    def run(self, context: Context) -> CheckResult:
        return convert(context.native.model, self.outputs(context)[0], context.type_name)


class _ReadingCheck(Check):
    """Reads a long text, an importance matrix, or both."""

    def require_inputs(self) -> None:
        for path in self.inputs().get("imatrix", ()):
            read_importance(path)
        for path in self.inputs().get("text", ()):
            read_long_text(path)


class QualityCheck(QualitySettings, _ReadingCheck):
    """The model is the source, and `files` are measured against it."""

    takes_generic_family = True

    def other_models(self) -> list[str]:
        return self.files

    def type_name(self, context: Context) -> None:
        return None

    def inputs(self) -> Inputs:
        return {"text": (self.text_path,)}

    def copies(self) -> dict[str, Path]:
        if self.markdown is None:
            return super().copies()
        table = user_path(self.markdown)
        return super().copies() | {MARKDOWN_FILE: table, QUALITY_PLOT: table.parent / f"{table.stem}-kl.png"}

    def decisive(self, context: Context) -> dict[str, Any]:
        """The files' names count, because the table shows them."""
        return super().decisive(context) | {"names": list(context.others)}

    def run(self, context: Context) -> CheckResult:
        from logitproof.publish.quality import quality

        return quality(context.subject.model, context.others, self)


def _importance(imatrix: str | None) -> Inputs:
    return {} if imatrix is None else {"imatrix": (user_path(imatrix),)}


class RepairCheck(RepairSettings, _ReadingCheck):
    takes_generic_family = True
    judges_files = True

    def needs_gguf(self, backend: BackendSettings) -> bool:
        return True

    def inputs(self) -> Inputs:
        return _importance(self.imatrix)

    def run(self, context: Context) -> CheckResult:
        from logitproof.publish.repair.repair import repair

        return repair(context.subject, self)


class QuantizeCheck(QuantizeSettings, _ReadingCheck):
    @field_validator("like")
    @classmethod
    def _quantized_preset(cls, name: str | None) -> str | None:
        presets = [each.lower() for each in FILE_TYPES if "Q" in each and not each.startswith(("TQ", "Q1_0", "Q2_0"))]
        if name is not None and name.lower() not in presets:
            raise ValueError(f"{name!r} is no preset to match; {suggestion(name, presets)}")
        return name and name.upper()

    def type_name(self, context: Context) -> None:
        return None

    def inputs(self) -> Inputs:
        texts = (CALIBRATION_TEXT, QUALITY_TEXT) if self.text is None else (user_path(self.text),)
        return _importance(self.imatrix) | {"text": texts}

    def outputs(self, context: Context) -> list[Path]:
        return list(self.written().values())

    def decisive(self, context: Context) -> dict[str, Any]:
        return super().decisive(context) | {
            "outputs": list(self.written()),
            "check.text": self.text is not None,
        }

    def run(self, context: Context) -> CheckResult:
        from logitproof.publish.quantize.quantize import quantize

        return quantize(context.native, self)
