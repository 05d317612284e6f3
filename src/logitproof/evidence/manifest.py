"""The manifest: what a run was made from and what it made. It names files, never their folders."""

from pathlib import Path
from typing import Literal

from pydantic import AwareDatetime

from logitproof.evidence.identity import CodeIdentity, Environment, FileIdentity, Record
from logitproof.formats.files import read_json_object
from logitproof.formats.validation import Sha256, Text, validated
from logitproof.model.hub import Origin

MANIFEST_FILE = "manifest.json"

Role = Literal["model", "source", "prompts", "trace"]
Setting = str | int | float | list[str] | None


class Manifest(Record):
    format_version: Literal[1] = 1
    name: Text
    started: AwareDatetime
    finished: AwareDatetime
    command: Text
    """Repeats the run, in a folder that holds the files it names."""
    command_sha256: Sha256
    settings: dict[str, Setting]
    origin: Origin | None
    inputs: dict[Role, list[FileIdentity]]
    code: CodeIdentity
    environment: Environment
    outputs: list[FileIdentity]
    """Files written outside the result's folder, such as a GGUF."""
    artifacts: list[FileIdentity]


def read_manifest(folder: Path) -> Manifest:
    return validated(Manifest, read_json_object(folder / MANIFEST_FILE), folder / MANIFEST_FILE)
