"""Describes a run before it starts, in terms that hold on any machine."""

import json
import re
import shlex
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from logitproof.backends.server import server_address
from logitproof.checks.probes import prompt_file
from logitproof.checks.resolve import ForeignSubject, Subject
from logitproof.checks.settings import Settings
from logitproof.evidence.manifest import Role, Setting
from logitproof.formats.safetensors_reader import read_checkpoint_tensors
from logitproof.locations import user_path
from logitproof.model.hub import Origin
from logitproof.report.printable import printable


@dataclass(frozen=True)
class Job:
    name: str
    command: str
    settings: dict[str, Setting]
    origin: Origin | None = None
    inputs: dict[Role, tuple[Path, ...]] = field(default_factory=dict)


def describe(settings: Settings, subject: Subject | ForeignSubject) -> Job:
    check = settings.check
    groups = {
        "check": check.model_dump(),
        "model": {"name": printable(subject.name), "type": _type_name(settings, subject)},
    }
    if check.name in ("trace", "verify", "parity"):
        groups["backend"] = settings.backend.model_dump()
    if settings.backend.name == "server" and "backend" in groups:
        groups["backend"]["url"] = server_address(settings.backend.url)
    flat = {
        f"{group}.{key}": printable(Path(value).name) if key in ("out", "prompts", "path", "html") and value else value
        for group, values in groups.items()
        for key, value in values.items()
    }
    inputs: dict[Role, tuple[Path, ...]] = {"model": subject.model.files}
    if subject.source:
        inputs["source"] = subject.source.files
    if hasattr(check, "prompts"):
        inputs["prompts"] = (prompt_file(check.prompts),)
    if settings.backend.name == "recorded" and "backend" in groups:
        inputs["trace"] = (user_path(settings.backend.path),)
    name = " ".join(str(flat[key]) for key in ("check.name", "model.name", "model.type", "backend.name") if key in flat)
    return Job(name, _command(settings, subject, flat), flat, subject.origin, inputs)


def _type_name(settings: Settings, subject: Subject | ForeignSubject) -> str:
    """The type that was asked for, or else the one that holds most of the model's bytes."""
    if subject.profile or settings.check.name == "convert":
        return settings.model.type.lower()
    sizes: Counter[str] = Counter()
    model = subject.model
    for tensor in (model.gguf.tensors if model.gguf else read_checkpoint_tensors(model.path)).values():
        sizes[tensor.type] += tensor.nbytes
    return sizes.most_common(1)[0][0].lower()


def _command(settings: Settings, subject: Subject | ForeignSubject, flat: dict[str, Setting]) -> str:
    def portable(name: str) -> str:
        path = user_path(name)
        return printable(path.absolute().name if path.exists() else name)

    overrides = {key.removesuffix(".name"): value for key, value in flat.items() if value is not None}
    if not subject.profile:
        overrides |= {"model": "local", "model.path": portable(settings.model.path or "")}
    if settings.model.source:
        overrides["++model.source"] = portable(settings.model.source)
    return shlex.join(["logitproof", "run", *(f"{key}={_override(value)}" for key, value in overrides.items())])


def _override(value: Setting) -> str:
    plain = isinstance(value, str) and re.fullmatch(r"[a-zA-Z][\w.-]*", value, re.ASCII)
    return str(value) if plain else json.dumps(value, ensure_ascii=False).replace("${", "\\${")
