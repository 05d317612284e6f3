"""The one place where a model's name becomes files."""

import re
from dataclasses import dataclass
from pathlib import Path

from logitproof.checks.convert import convert, file_type
from logitproof.checks.settings import ModelSettings, Settings
from logitproof.errors import InputError, NoReferenceError
from logitproof.formats.validation import validated
from logitproof.locations import conf_names, read_conf, user_path, workspace
from logitproof.model.foreign import open_foreign
from logitproof.model.hub import Origin, download_checkpoint, fetch_pinned
from logitproof.model.model import MissingWeight, Model, ModelFiles, open_model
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


@dataclass(frozen=True)
class ForeignSubject:
    """One that the native reference cannot run. Only `verify` takes it."""

    name: str
    model: ModelFiles
    source: ModelFiles | None
    origin: Origin | None
    reason: str
    missing_weight: str | None = None
    profile: None = None


@dataclass(frozen=True)
class _Place:
    name: str
    path: Path
    origin: Origin | None = None
    profile: ModelSettings | None = None


def resolve(settings: Settings) -> Subject | ForeignSubject:
    """A profile stands for its checkpoint, or for its GGUF and that checkpoint where the check needs a GGUF."""
    given, check = settings.model, settings.check.name
    if sum(each is not None for each in (given.path, given.hub, given.generated)) != 1:
        raise InputError("a model needs exactly one of model.path, model.hub and model.generated")
    place = _from_profile(given) if given.path is None else _locate(given.path)
    path, source = place.path, None
    if place.profile and (check in ("verify", "parity") or (check, settings.backend.name) == ("trace", "llamacpp")):
        path, source = gguf_path(place.name, given.type), place
        if not path.exists():
            convert(open_model(place.path), path, given.type)
    if given.source is not None:
        source = _locate(given.source)
        if not source.path.is_dir() or path.is_dir():
            raise InputError("with a source, the model must be a GGUF file and the source a checkpoint")
    origin = (source or place).origin
    try:
        return Subject(place.name, open_model(path), open_model(source.path) if source else None, origin, place.profile)
    except (NoReferenceError, MissingWeight) as error:
        missing = error.weight if isinstance(error, MissingWeight) else None
        # Only a source can tell a tensor that was lost from a file that miscounts its blocks.
        if check != "verify" or (missing and not source):
            raise
        return ForeignSubject(
            place.name, open_foreign(path), open_foreign(source.path) if source else None, origin, str(error), missing
        )


def gguf_path(profile_name: str, type_name: str) -> Path:
    file_type(type_name)
    return _home(profile_name) / f"{type_name.lower()}.gguf"


def resolve_name(name: str) -> Subject:
    place = _locate(name)
    return Subject(place.name, open_model(place.path), None, place.origin, place.profile)


def _home(profile_name: str) -> Path:
    return workspace() / "data" / "models" / profile_name


def _locate(name: str) -> _Place:
    path = user_path(name)
    if path.exists():
        return _Place(path.absolute().name, path)
    if name in conf_names("model") and "path" not in (values := read_conf("model", name)):
        return _from_profile(validated(ModelSettings, values, f"model {name}"))
    # A mistyped path must not turn into a request to the Hub.
    if _HUB_ID.fullmatch(name) and path.suffix.lower() != ".gguf" and not Path(path.parts[0]).exists():
        folder, origin = download_checkpoint(name)
        return _Place(origin.repository, folder, origin)
    raise InputError(f"{path}: no such file or folder")


def _from_profile(profile: ModelSettings) -> _Place:
    if profile.name is None:
        raise InputError("a model profile needs a name")
    folder = _home(profile.name) / "source"
    if profile.hub:
        fetch_pinned(profile.hub, folder)
    if profile.generated:
        generate(profile.generated, folder)
    return _Place(profile.name, folder, profile.hub.origin if profile.hub else None, profile)
