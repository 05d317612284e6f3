"""The manifest: what a run was made from and what it made. It names files, never their folders."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AwareDatetime, Field

from logitproof.check import Role
from logitproof.errors import InputError
from logitproof.evidence.identity import CodeIdentity, Environment, FileIdentity
from logitproof.formats.files import read_json_object
from logitproof.formats.validation import Closed, Sha256, Text, validated
from logitproof.model.hub import Origin

MANIFEST_FILE = "manifest.json"

Setting = str | bool | int | float | list[str] | None


class Manifest(Closed):
    format_version: Literal[1] = 1
    name: Text
    key: Sha256 | None
    """This hashes all that decides the result. A run without one is never replayed."""
    started: AwareDatetime
    finished: AwareDatetime
    command: Text
    """Repeats the run, in a folder that holds the files it names."""
    command_sha256: Sha256
    settings: dict[str, Setting]
    origin: Origin | None
    family: str | None
    properties: list[str]
    inputs: dict[Role, list[FileIdentity]]
    derived_from: list[Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]]
    """This run sums up these runs."""
    code: CodeIdentity
    tolerances: dict[str, dict[str, Any]] = Field({})
    """The files of `conf/tolerance/`, for a run that has a verdict."""
    environment: Environment
    changes: list[str] = Field([])
    """These say in words how a repaired file differs from the one that was read."""
    outputs: list[FileIdentity]
    """Files written outside the result's folder, such as a GGUF."""
    artifacts: list[FileIdentity]


def read_manifest(folder: Path) -> Manifest:
    values = read_json_object(path := folder / MANIFEST_FILE)
    if (version := values.get("format_version")) != 1:
        raise InputError(f"{path}: it has format {version!r}, and this version of logitproof reads 1")
    return validated(Manifest, values, path)
