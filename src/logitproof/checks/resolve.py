"""The one place where a model's name becomes files."""

import re
from dataclasses import dataclass
from pathlib import Path

from logitproof.checks.convert import convert, file_type
from logitproof.checks.settings import ModelSettings, Settings
from logitproof.errors import InputError
from logitproof.formats.validation import validated
from logitproof.locations import conf_names, read_conf, user_path, workspace
from logitproof.model.hub import Origin, download_checkpoint, fetch_pinned
from logitproof.model.model import Model, open_model
from logitproof.model.synthetic import generate

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\S+)?")


@dataclass(frozen=True)
class Subject:
    name: str
    model: Model
    source: Model | None
    origin: Origin | None
    """Where the checkpoint among the two came from."""
    profile: ModelSettings | None


def resolve(settings: Settings) -> Subject:
    """A profile stands for its checkpoint, or for its GGUF and that checkpoint where the check needs a GGUF."""
    given = settings.model
    if sum(each is not None for each in (given.path, given.hub, given.generated)) != 1:
        raise InputError("a model needs exactly one of model.path, model.hub and model.generated")
    subject = _from_profile(given) if given.path is None else resolve_name(given.path)
    check = settings.check.name
    if subject.profile and (check in ("verify", "parity") or (check, settings.backend.name) == ("trace", "llamacpp")):
        path = gguf_path(subject.name, given.type)
        if not path.exists():
            convert(subject.model, path, given.type)
        subject = Subject(subject.name, open_model(path), subject.model, subject.origin, subject.profile)
    if given.source is None:
        return subject
    source = resolve_name(given.source)
    if source.model.gguf or not subject.model.gguf:
        raise InputError("with a source, the model must be a GGUF file and the source a checkpoint")
    return Subject(subject.name, subject.model, source.model, source.origin, subject.profile)


def gguf_path(profile_name: str, type_name: str) -> Path:
    file_type(type_name)
    return _home(profile_name) / f"{type_name.lower()}.gguf"


def _home(profile_name: str) -> Path:
    return workspace() / "data" / "models" / profile_name


def resolve_name(name: str) -> Subject:
    path = user_path(name)
    if not path.exists():
        if name in conf_names("model") and "path" not in (values := read_conf("model", name)):
            return _from_profile(validated(ModelSettings, values, f"model {name}"))
        # A mistyped path must not turn into a request to the Hub.
        if _HUB_ID.fullmatch(name) and path.suffix.lower() != ".gguf" and not Path(path.parts[0]).exists():
            folder, origin = download_checkpoint(name)
            return Subject(origin.repository, open_model(folder), None, origin, None)
    return Subject(path.absolute().name, open_model(path), None, None, None)


def _from_profile(profile: ModelSettings) -> Subject:
    if profile.name is None:
        raise InputError("a model profile needs a name")
    folder = _home(profile.name) / "source"
    if profile.hub:
        fetch_pinned(profile.hub, folder)
    if profile.generated:
        generate(profile.generated, folder)
    return Subject(profile.name, open_model(folder), None, profile.hub.origin if profile.hub else None, profile)
