"""Lists the files of a release, which is a folder or a Hub repository of GGUF files, and tells what each one is."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import quote

from logitproof.errors import InputError
from logitproof.formats.gguf_reader import read_gguf, read_shard
from logitproof.formats.remote import open_header, size_of
from logitproof.locations import user_path
from logitproof.model.hub import current_commit, download_model, holds_checkpoint, list_repository
from logitproof.model.hub_names import HubName, hub_name_of, joined_shards, meant_models
from logitproof.model.stores import UNREADABLE, find_models, ollama_model, side_file_problem

MODEL, SOURCE = "model", "source"
_IMPORTANCE, _MACOS, _CHECKPOINT = "importance matrix", "macOS metadata", "checkpoint"
_OLDER_IMPORTANCE = re.compile(r"(?!\._)(?:[^/]*imatrix[^/]*\.dat|[^/]*\.imatrix)", re.IGNORECASE)
_APPLE_DOUBLE = b"\x00\x05\x16\x07"


@dataclass(frozen=True)
class ReleaseFile:
    name: str
    location: str
    """`verify` takes this as its model."""
    hub_name: HubName | None = None
    kind: str | None = None
    """Its name or its store already tells that it is no model. A colon and the reason may follow."""


@dataclass(frozen=True)
class Description:
    kind: str
    type: str | None = None
    bytes: int | None = None
    path: Path | None = None


def release_files(typed: str, *, beside_checkpoint: bool) -> list[ReleaseFile] | None:
    """Returns None if the name stands for one model, as a file, a checkpoint and a repository with one GGUF do.

    With `beside_checkpoint`, a place that holds both a checkpoint and GGUF files stands for those files.
    """
    if (path := user_path(typed)).exists():
        return _in_folder(path, beside_checkpoint=beside_checkpoint) if path.is_dir() else None
    name = None if ollama_model(typed) else hub_name_of(typed)
    return _on_hub(name, beside_checkpoint=beside_checkpoint) if name and not (name.names_a_file or name.tag) else None


def _in_folder(folder: Path, *, beside_checkpoint: bool) -> list[ReleaseFile] | None:
    others = _other_files(str(folder.absolute()), [each.name for each in folder.iterdir()])
    if any(each.kind == _CHECKPOINT for each in others) and not beside_checkpoint:
        return None
    files = [ReleaseFile(x.name, str(x.path.absolute()), kind=x.problem) for x in find_models([folder])]
    return sorted(files + others, key=lambda each: each.name) if files else None


def _on_hub(name: HubName, *, beside_checkpoint: bool) -> list[ReleaseFile] | None:
    listing = list_repository(name)
    inside = [each.removeprefix(name.folder) for each in listing.files if each.startswith(name.folder)]
    models, others = joined_shards(listing.files), _other_files(name.repository, inside)
    firsts = [shards[0] for model, shards in models.items() if model.startswith(name.folder)]
    has_checkpoint = not name.path and any(each.kind == _CHECKPOINT for each in others)
    if not firsts or (has_checkpoint and not beside_checkpoint):
        return None
    # A name alone does not tell an importance matrix from a model that was made with one.
    doubted = (replace(name, path=each) for each in firsts if "imatrix" in each.lower())
    if len(meant_models(name, models)) == 1 and not has_checkpoint and all(map(_is_importance, doubted)):
        return None
    if listing.failure:
        raise InputError(f"{listing.failure}. Without the Hub's list of its files, a release cannot be checked whole")
    # All files come from one commit, even if the branch moves while they are checked.
    commit = current_commit(name)
    address = f"hf://{name.repository}/resolve/{commit}/"
    files = [
        ReleaseFile(each.removeprefix(name.folder), address + quote(each), HubName(name.repository, commit, path=each))
        for each in firsts
    ]
    return sorted(files + others, key=lambda each: each.name)


def _other_files(location: str, names: Sequence[str]) -> list[ReleaseFile]:
    """Lists the files that belong to a release, and are no GGUF."""
    kinds = {name: _IMPORTANCE for name in names if _OLDER_IMPORTANCE.fullmatch(name)}
    kinds |= {name: _CHECKPOINT for name in names if holds_checkpoint([name])}
    return [ReleaseFile(name, f"{location}/{name}", kind=kind) for name, kind in kinds.items()]


def _is_importance(name: HubName) -> bool:
    try:
        return describe_file(ReleaseFile("", "", name), may_download=False).kind == _IMPORTANCE
    except InputError:
        return False


def _with_header(name: HubName, *, may_download: bool) -> Path:
    try:
        return download_model(name, with_weights=False)[0]
    except InputError:
        if not may_download:
            raise
    # Some mirrors serve only whole files.
    return download_model(name)[0]


def describe_file(file: ReleaseFile, *, may_download: bool) -> Description:
    """Goes by the header, since models too have names such as model-imatrix-Q4_K_M.gguf. It raises for a broken one."""
    if file.kind:
        if file.kind.startswith(UNREADABLE):
            raise InputError(f"it is {file.kind}")
        return Description(file.kind.partition(":")[0])
    path = _with_header(file.hub_name, may_download=may_download) if file.hub_name else Path(file.location)
    # Opening a pipe would wait for ever.
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    with open_header(path) as stream:
        if stream.read(len(_APPLE_DOUBLE)) == _APPLE_DOUBLE:
            return Description(_MACOS)
    try:
        header = read_gguf(path)
    except InputError:
        # An importance matrix names no architecture.
        with suppress(InputError):
            if read_shard(path).metadata.get("general.type") == "imatrix":
                return Description(_IMPORTANCE)
        raise
    kind = (side_file_problem(header.metadata) or MODEL).partition(":")[0]
    return Description(kind, header.file_type, sum(map(size_of, header.paths)), path)
