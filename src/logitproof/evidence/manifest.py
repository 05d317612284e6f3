"""The manifest: what a run was made from and what it made. It names files, never their folders."""

from pathlib import Path
from typing import Any, Literal

from pydantic import AwareDatetime

from logitproof.checks.settings import Settings
from logitproof.evidence.identity import CodeIdentity, Environment, FileIdentity, Record
from logitproof.model.hub import Origin

MANIFEST_FILE = "manifest.json"


class Manifest(Record):
    format_version: Literal[1] = 1
    name: str
    started: AwareDatetime
    finished: AwareDatetime
    settings: dict[str, str | int | float | list[str] | None]
    origin: Origin | None
    inputs: dict[Literal["model", "source", "prompts"], list[FileIdentity]]
    code: CodeIdentity
    environment: Environment
    outputs: list[FileIdentity]
    """Files written outside the result's folder, such as a GGUF."""
    artifacts: list[FileIdentity]


def effective_settings(settings: Settings, model_name: str, types: str) -> dict[str, Any]:
    """The settings that reach the result, flat. The model's files are listed by hash instead."""
    groups = {"model": {"name": model_name, "type": types}, "check": settings.check.model_dump()}
    if settings.check.name not in ("fetch", "convert"):
        groups["backend"] = settings.backend.model_dump()
    return {
        f"{group}.{key}": Path(value).name if key in ("out", "prompts") and value else value
        for group, values in groups.items()
        for key, value in values.items()
    }
