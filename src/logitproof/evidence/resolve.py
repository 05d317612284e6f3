"""The one place where a model's name becomes files."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from logitproof.check import Check, Context
from logitproof.errors import InputError
from logitproof.evidence.settings import Settings
from logitproof.formats.adapter_config import is_adapter
from logitproof.formats.conf import conf_files, read_conf
from logitproof.formats.gguf_reader import first_shard
from logitproof.formats.validation import validated
from logitproof.locations import models_home, user_path, workspace
from logitproof.model.adapter_base import with_base_fetched
from logitproof.model.hub import Origin, download_model, fetch_pinned
from logitproof.model.hub_names import hub_name_of
from logitproof.model.links import refresh_links
from logitproof.model.model import ModelFiles, open_model
from logitproof.model.opening import open_subject
from logitproof.model.profile import ModelSettings
from logitproof.model.stores import ollama_model
from logitproof.model.subject import Subject
from logitproof.model.synthetic import generate
from logitproof.publish.checks import gguf_path
from logitproof.publish.convert import convert
from logitproof.publish.fetch import profile_folder


@dataclass(frozen=True)
class _Place:
    name: str
    path: Path
    origin: Origin | None = None
    profile: ModelSettings | None = None
    """It is set for a checkpoint that has its place in the workspace."""
    source: str | None = None


def resolve(settings: Settings) -> Context:
    """Opens a run's model. Where the check needs a GGUF, a profile stands for that, with its checkpoint as source."""
    given, check = settings.model, settings.check
    assert isinstance(check, Check)
    place = _from_profile(given, with_weights=check.reads_weights)
    name = given.label or place.name
    path, source = place.path, None
    if place.profile and check.needs_gguf(settings.backend):
        path, source = gguf_path(place.profile, given.type), place
        if not path.exists():
            convert(open_model(place.path), path, given.type)
    if place.source is not None:
        source = _locate_source(place.source, check)
        if path.is_dir() and not (check.name == "verify" and source.path.is_dir()):
            raise InputError(f"{path} is a folder; only verify takes one with a source, and that must be a checkpoint")
        if not source.path.is_dir() and not check.judges_files:
            raise InputError(f"{source.path} is a file; for {check.name}, the source must be a checkpoint")
    origin = (source or place).origin
    subject = open_subject(name, path, source.path if source else None, check.admits, origin, place.profile)
    return Context(subject, settings.backend, given.type, others=_other_models(check.other_models()))


def _locate_source(name: str, check: Check) -> _Place:
    source = _locate(name, with_weights=check.reads_weights)
    if not check.reads_weights and is_adapter(source.path):
        raise InputError(f"{name} is an adapter, which changes only weights; for --headers-only, name its base model")
    return source


def source_files(settings: Settings) -> tuple[Path, ...]:
    """Opens the source that the settings name, if any, and lists its files."""
    assert isinstance(settings.check, Check)
    if settings.model.source is None:
        return ()
    source = _locate_source(settings.model.source, settings.check)
    return open_subject(source.name, source.path, None, "generic").model.files


def _other_models(names: Sequence[str]) -> dict[str, ModelFiles]:
    """Opens each model, and names it by its file, with as many folders as it takes to tell them all apart."""
    # A shell's `*.gguf` names every shard of a model.
    firsts = (_first_shard_of(place) for name in names for place in _files_in(_locate(name)))
    places = list({place.path.absolute(): place for place in firsts}.values())
    labels, depth = [place.name for place in places], 1
    while len(set(labels)) < len(labels):
        depth += 1
        labels = [Path(*place.path.absolute().parts[-depth:]).as_posix() for place in places]
    return {
        label: open_subject(label, place.path, None, "generic").model
        for label, place in zip(labels, places, strict=True)
    }


def _files_in(place: _Place) -> list[_Place]:
    """A folder with GGUF files stands for all of them."""
    return [_Place(path.name, path) for path in sorted(place.path.glob("*.gguf"))] or [place]


def _first_shard_of(place: _Place) -> _Place:
    return place if (first := first_shard(place.path)) == place.path else _Place(first.name, first)


def resolve_name(name: str) -> Subject:
    place = _locate(name)
    return Subject(place.name, open_model(place.path), None, place.origin, place.profile)


def read_profile(name: str) -> ModelSettings:
    return validated(ModelSettings, {"name": name} | read_conf("model", name), conf_files("model")[name])


def link_originals(profile: ModelSettings) -> None:
    """Brings the profile's `source` folder up to date with the user's files that its `links` name."""
    if profile.links and profile.name:
        originals = [workspace() / user_path(each) for each in profile.links]
        refresh_links(profile_folder(profile) / "source", originals, profile.name)


def local_files(name: str) -> tuple[Path, ...]:
    """Returns the files behind a name, without downloading any."""
    return open_subject(name, _locate(name, download=False).path, None, "generic").model.files


def _locate(name: str, via: tuple[str, ...] = (), download: bool = True, *, with_weights: bool = True) -> _Place:
    """Finds what a name stands for. `via` lists the profiles that led here, whose paths start at the workspace."""
    path = models_home() / user_path(name) if via else user_path(name)
    if path.exists():
        return _Place(path.absolute().name, with_base_fetched(path) if download and with_weights else path)
    if name in conf_files("model") and name != "local":
        if name in via:
            raise InputError(f"the profiles {', '.join(via)} name each other in a circle")
        return _from_profile(read_profile(name), (*via, name), download, with_weights=with_weights)
    if blob := ollama_model(name):
        return _Place(name, blob)
    if download and (hub_name := hub_name_of(name)):
        fetched, origin = download_model(hub_name, with_weights=with_weights)
        fetched = with_base_fetched(fetched) if with_weights else fetched
        return _Place(origin.repository if fetched.is_dir() else f"{origin.repository}/{fetched.name}", fetched, origin)
    close = difflib.get_close_matches(name[:100], conf_files("model").keys() - {"local", *via}, 1, 0.8)
    raise InputError(f"{path}: no such file or folder" + "".join(f"; did you mean {each!r}?" for each in close))


def _from_profile(
    profile: ModelSettings, via: tuple[str, ...] = (), download: bool = True, *, with_weights: bool = True
) -> _Place:
    if sum(each is not None for each in (profile.path, profile.upstream_model, profile.hub, profile.generated)) > 1:
        raise InputError("a model takes only one of path, upstream_model, hub and generated")
    if profile.links and (profile.hub or profile.generated or not profile.name):
        raise InputError("a model with links needs a name, and takes neither hub nor generated")
    if download:
        link_originals(profile)
    if (other := profile.upstream_model if profile.path is None else profile.path) is not None:
        is_profile = bool(via or profile.name or profile.upstream_model)
        place = _locate(
            other, (profile.name or "",) if is_profile and not via else via, download, with_weights=with_weights
        )
        beside = profile.source and is_profile and (models_home() / user_path(profile.source)).exists()
        source = str(models_home() / user_path(profile.source or "")) if beside else profile.source
        return replace(place, name=profile.name or place.name, source=source or place.source)
    if profile.name is None:
        raise InputError("a model profile needs a name")
    folder = profile_folder(profile) / "source"
    if profile.hub and download:
        fetch_pinned(profile.hub, folder)
    if profile.generated:
        generate(profile.generated, folder)
    return _Place(profile.name, folder, profile.hub.origin if profile.hub else None, profile, profile.source)
