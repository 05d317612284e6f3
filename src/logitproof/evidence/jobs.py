"""Describes a run before it starts, in terms that hold on any machine."""

import json
import math
import os
import re
import shlex
import shutil
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from logitproof.check import Check, Context, Inputs
from logitproof.engines.llamacpp.process import gpus_of
from logitproof.engines.llamacpp.server_program import identify_server
from logitproof.engines.programs import split_command
from logitproof.engines.registry import server_at_hand
from logitproof.engines.servers.connection import server_address
from logitproof.evidence.identity import identify_layout, identify_libraries, identify_processor
from logitproof.evidence.manifest import Setting
from logitproof.evidence.settings import Settings
from logitproof.formats.options import Option, PathOption, options_of
from logitproof.formats.safetensors_reader import read_checkpoint_tensors
from logitproof.formats.tensor_types import is_quantized
from logitproof.graph.operators import Route
from logitproof.graph.rope import Rope
from logitproof.locations import user_path
from logitproof.model.hub import Origin
from logitproof.model.model import ModelFiles, NativeModel
from logitproof.model.subject import GenericSubject, Subject
from logitproof.report.printable import printable

PROPERTIES = ("tied_head", "untied_head", "experts", "sliding_window", "rope_scaling", "biases", "quantized")
_LONGEST_NAME = 100


@dataclass(frozen=True)
class Job:
    name: str
    command: str
    settings: dict[str, Setting]
    origin: Origin | None = None
    inputs: Inputs = field(default_factory=dict)
    decisive: dict[str, Any] | None = None
    """This decides the result, along with the inputs and the code. A run without it is never replayed."""
    family: str | None = None
    properties: tuple[str, ...] = ()
    derived_from: tuple[str, ...] = ()
    package: str | None = None
    """The check is defined in this package. Without one, the code hash covers all code."""


def describe(settings: Settings, context: Context) -> Job:
    check, subject, model = settings.check, context.subject, context.subject.model
    assert isinstance(check, Check)
    type_name = check.type_name(context) or _stored_type(model)
    inputs: Inputs = {"model": model.files}
    if subject.source:
        inputs["source"] = subject.source.files
    if not check.reads_weights:
        # Only what is read whole is hashed, which is a checkpoint's small files.
        small = inputs["source"] if subject.source and not subject.source.gguf else ()
        inputs = {"source": tuple(path for path in small if path.suffix != ".safetensors")} if small else {}
    if context.others:
        inputs["files"] = tuple(path for each in context.others.values() for path in each.files)
    flat = _flat(settings, {"name": printable(subject.name), "type": type_name.lower()})
    if (decisive := _decisive(settings, flat, asks_llama_server=check.judges_files)) is not None:
        decisive["layouts"] = [identify_layout(each) for each in (model, subject.source) if each]
        decisive |= check.decisive(context)
    family = model.family.architecture if isinstance(model, NativeModel) else None
    return Job(
        name=_name(flat, "check.name", "model.name", "model.type", "backend.name"),
        command=_command(flat, _model_overrides(settings, subject)),
        settings=flat,
        origin=subject.origin,
        inputs=inputs | _other_inputs(settings),
        decisive=decisive,
        family=printable(model.gguf.architecture) if model.gguf else family,
        properties=_properties(model),
        package=check.package,
    )


def describe_suite(settings: Settings) -> Job:
    flat = _flat(settings, {})
    engine = (
        "check.label" if flat.get("check.label") else "check.command" if flat.get("check.command") else "backend.name"
    )
    return Job(
        name=printable(_name(flat, "check.name", engine))[:_LONGEST_NAME],
        command=_command(flat, {}),
        settings=flat,
        inputs=_other_inputs(settings),
        decisive=_decisive(settings, flat, asks_llama_server=True),
        package=settings.check.package,
    )


def _name(flat: dict[str, Setting], *keys: str) -> str:
    return " ".join(str(flat[key]) for key in keys if key in flat)


def _options(settings: Settings) -> dict[str, Option]:
    return options_of(type(settings.check), "check.") | options_of(type(settings.backend), "backend.")


def _flat(settings: Settings, model: dict[str, str]) -> dict[str, Setting]:
    """Returns the settings under Hydra's names, with no folder and no password."""
    groups = {"check": settings.check.model_dump(), "model": model}
    if settings.check.uses_backend:
        groups["backend"] = settings.backend.model_dump()
        if settings.backend.name == "server":
            groups["backend"]["url"] = server_address(settings.backend.url)
    flat = {f"{group}.{key}": value for group, values in groups.items() for key, value in values.items()}
    if isinstance(command := flat.get("check.command"), str):
        flat["check.command"] = _without_arguments(command)
    paths = [key for key, option in _options(settings).items() if isinstance(option, PathOption) and flat.get(key)]
    return flat | {key: _without_folders(flat[key]) for key in paths}


def _without_arguments(command: str) -> str:
    """Names only a command's programs and scripts, because any other word may be a key."""
    named = (word for word in split_command(command) if shutil.which(word) or os.path.isfile(word))  # noqa: PTH113
    return " ".join(printable(Path(word).name) for word in named) + " ..."


def _without_folders(value: str | list[str]) -> str | list[str]:
    return printable(Path(value).name) if isinstance(value, str) else [printable(Path(each).name) for each in value]


def _other_inputs(settings: Settings) -> Inputs:
    """Lists the files of the check and of its engine."""
    inputs, backend = settings.check.inputs(), settings.backend
    if settings.check.uses_backend:
        if backend.name == "recorded":
            inputs["trace"] = (user_path(backend.path),)
        if build := backend.build():
            inputs["engine"] = build.libraries
    return inputs


def _decisive(settings: Settings, flat: dict[str, Setting], *, asks_llama_server: bool) -> dict[str, Any] | None:
    """Collects what decides the result besides the inputs and the code. It returns None if nothing may be replayed."""
    # A server may have been restarted with other options.
    if flat.get("backend.name") == "server" or not settings.check.is_replayable():
        return None
    decisive: dict[str, Any] = {}
    options = _options(settings)
    for key, value in flat.items():
        decides = options[key].decides if key in options else "nothing" if key.startswith("model.") else "value"
        if decides != "nothing":
            # Of a file's name, only the suffix says how it is read.
            decisive[key] = (Path(str(value)).suffix.lower() or ".txt") if value and decides == "suffix" else value
    decisive["libraries"] = identify_libraries()
    decisive["processor"] = identify_processor()
    if flat.get("backend.folder") and (build := settings.backend.build()):
        decisive["gpus"] = gpus_of(build)
    # A llama-server may be asked whether a file loads, and how it renders chats.
    if asks_llama_server and (program := server_at_hand(settings.backend)):
        decisive["llama-server"] = identify_server(program)
    return decisive


def _properties(model: ModelFiles) -> tuple[str, ...]:
    if not isinstance(model, NativeModel):
        return ()
    graph, weights = model.graph, model.weights.lazy
    facts = (
        model.settings.tied_head,
        not model.settings.tied_head,
        graph.ops(Route),
        graph.window,
        any(op != op.unscaled() for op in graph.ops(Rope).values()),
        any(name.endswith(".bias") for name in weights),
        any(is_quantized(weight.stored.type) or weight.stored.is_packed for weight in weights.values()),
    )
    return tuple(name for name, holds in zip(PROPERTIES, facts, strict=True) if holds)


def _stored_type(model: ModelFiles) -> str:
    """Returns the type that a GGUF declares, or else the one that holds most weights."""
    if model.gguf and model.gguf.file_type:
        return model.gguf.file_type
    sizes: Counter[str] = Counter()
    for tensor in (model.gguf.tensors if model.gguf else read_checkpoint_tensors(model.path)).values():
        sizes[tensor.type_on_disk] += math.prod(tensor.shape)
    return sizes.most_common(1)[0][0]


def _model_overrides(settings: Settings, subject: Subject | GenericSubject) -> dict[str, Setting]:
    def portable(name: str) -> str:
        path = user_path(name)
        return printable(path.absolute().name if path.exists() else name)

    overrides: dict[str, Setting] = {}
    if settings.model.name is None and not subject.profile:
        overrides |= {"model": "local", "model.path": portable(settings.model.path or subject.name)}
    if settings.model.source:
        overrides["++model.source"] = portable(settings.model.source)
    return overrides


def _command(flat: dict[str, Setting], of_model: dict[str, Setting]) -> str:
    overrides = {key.removesuffix(".name"): value for key, value in flat.items() if value is not None} | of_model
    return shlex.join(["logitproof", "run", *(f"{key}={_override(value)}" for key, value in overrides.items())])


def _override(value: Setting) -> str:
    plain = isinstance(value, str) and re.fullmatch(r"[a-zA-Z][\w.-]*", value, re.ASCII)
    return str(value) if plain else json.dumps(value, ensure_ascii=False).replace("${", "\\${")
