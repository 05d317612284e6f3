"""The checks that make a model's files."""

from pathlib import Path
from typing import Any, Literal

from logitproof.check import Check, Context
from logitproof.errors import InputError
from logitproof.locations import user_path
from logitproof.model.profile import ModelSettings
from logitproof.publish.convert import convert, file_type
from logitproof.publish.fetch import fetch, profile_folder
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
