"""The checks that make, mend and measure a model's files."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt, model_validator

from logitproof.check import MARKDOWN_FILE, QUALITY_PLOT, ByteCount, Check, Context, DeviceCheck, Inputs
from logitproof.engines.registry import BackendSettings
from logitproof.errors import InputError, suggestion
from logitproof.formats.importance import read_importance
from logitproof.formats.tensor_types import FILE_TYPES
from logitproof.formats.validation import causes_among, comma_separated
from logitproof.locations import user_path
from logitproof.model.profile import ModelSettings
from logitproof.publish.chunks import CALIBRATION_TEXT, QUALITY_TEXT, read_long_text
from logitproof.publish.convert import convert, file_type
from logitproof.publish.fetch import fetch, profile_folder
from logitproof.results.causes import CAUSES
from logitproof.results.result import CheckResult


def gguf_path(profile: ModelSettings, type_name: str) -> Path:
    file_type(type_name)
    return profile_folder(profile) / f"{type_name.lower()}.gguf"


class FetchSettings(Check):
    name: Literal["fetch"]

    def decisive(self, context: Context) -> dict[str, Any]:
        profile = context.subject.profile
        return {"pin": profile and profile.model_dump(include={"hub"})}

    def run(self, context: Context) -> CheckResult:
        return fetch(context.native)


class ConvertSettings(Check):
    name: Literal["convert"]
    out: str | None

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


class QualitySettings(DeviceCheck):
    """The model is the source, and `files` are measured against it."""

    name: Literal["quality"]
    files: Annotated[list[str], Field(min_length=1)]
    text: str | None
    context: Annotated[int, Field(ge=4)] | None
    chunks: PositiveInt | None
    max_kl: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None
    weights_only: bool
    markdown: str | None
    html: str | None

    takes_generic_family = True

    @property
    def text_path(self) -> Path:
        return QUALITY_TEXT if self.text is None else user_path(self.text)

    def other_models(self) -> list[str]:
        return self.files

    def type_name(self, context: Context) -> None:
        return None

    def inputs(self) -> Inputs:
        return {"text": (self.text_path,)}

    def require_inputs(self) -> None:
        read_long_text(self.text_path)

    def copies(self) -> dict[str, Path]:
        if self.markdown is None:
            return super().copies()
        table = user_path(self.markdown)
        return super().copies() | {MARKDOWN_FILE: table, QUALITY_PLOT: table.parent / f"{table.stem}-kl.png"}

    def decisive(self, context: Context) -> dict[str, Any]:
        """The table shows the files' names."""
        return super().decisive(context) | {"names": list(context.others)}

    def run(self, context: Context) -> CheckResult:
        from logitproof.publish.quality import quality

        return quality(context.subject.model, context.others, self)


class _ImportanceCheck(Check):
    imatrix: str | None

    def inputs(self) -> Inputs:
        return {} if self.imatrix is None else {"imatrix": (user_path(self.imatrix),)}

    def require_inputs(self) -> None:
        if self.imatrix is not None:
            read_importance(user_path(self.imatrix))


def _causes(given: list[str]) -> list[str]:
    return causes_among(given, CAUSES)


class RepairSettings(_ImportanceCheck):
    name: Literal["repair"]
    out: str
    keep: Annotated[list[str], BeforeValidator(comma_separated), AfterValidator(_causes)] = Field([])
    html: str | None

    takes_generic_family = True
    judges_files = True

    def needs_gguf(self, backend: BackendSettings) -> bool:
        return True

    def run(self, context: Context) -> CheckResult:
        from logitproof.publish.repair.repair import repair

        return repair(context.subject, self)


def _quantized_preset(name: str) -> str:
    presets = [each.lower() for each in FILE_TYPES if "Q" in each and not each.startswith(("TQ", "Q1_0", "Q2_0"))]
    if name.lower() not in presets:
        raise ValueError(f"{name!r} is no preset to match; {suggestion(name, presets)}")
    return name.upper()


class QuantizeSettings(DeviceCheck, _ImportanceCheck):
    name: Literal["quantize"]
    out: str
    size: ByteCount
    like: Annotated[str, AfterValidator(_quantized_preset)] | None
    text: str | None
    chunks: PositiveInt
    save_imatrix: str | None
    recipe: str | None
    memory: ByteCount
    html: str | None

    @model_validator(mode="after")
    def _one_of_each(self) -> Self:
        if (self.size is None) == (self.like is None):
            raise ValueError("give either a size, as in --size 4.2G, or a preset to match, as in --like Q4_K_M")
        if self.imatrix is not None and self.save_imatrix is not None:
            raise ValueError("with --imatrix, no importance matrix is made that --save-imatrix could save")
        return self

    def type_name(self, context: Context) -> None:
        return None

    def inputs(self) -> Inputs:
        texts = (CALIBRATION_TEXT, QUALITY_TEXT) if self.text is None else (user_path(self.text),)
        return super().inputs() | {"text": texts}

    def require_inputs(self) -> None:
        super().require_inputs()
        for path in self.inputs()["text"]:
            read_long_text(path)

    def written(self) -> dict[str, Path]:
        names = {"out": self.out, "recipe": self.recipe, "save_imatrix": self.save_imatrix}
        return {key: user_path(name) for key, name in names.items() if name is not None}

    def outputs(self, context: Context) -> list[Path]:
        return list(self.written().values())

    def decisive(self, context: Context) -> dict[str, Any]:
        return super().decisive(context) | {"outputs": list(self.written()), "check.text": self.text is not None}

    def run(self, context: Context) -> CheckResult:
        from logitproof.publish.quantize.quantize import quantize

        return quantize(context.native, self)
