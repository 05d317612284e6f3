"""Lists the files of a release, which is a folder or a Hub repository of GGUF files, and tells what each one is."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from logitproof.errors import InputError
from logitproof.formats.gguf_reader import read_gguf, read_shard
from logitproof.formats.remote import open_header, size_of
from logitproof.locations import user_path
from logitproof.model.hub import current_commit, download_model, holds_checkpoint, repository_files
from logitproof.model.hub_names import HubName, hub_name_of, joined_shards, meant_models
from logitproof.model.stores import find_models, ollama_model, side_file_problem

MODEL, SOURCE = "model", "source"
_IMPORTANCE, _MACOS = "importance matrix", "macOS metadata"
_OLDER_IMPORTANCE = re.compile(r"(?!\._)(?:[^/]*imatrix[^/]*\.dat|[^/]*\.imatrix)", re.IGNORECASE)
_APPLE_DOUBLE = b"\x00\x05\x16\x07"


@dataclass(frozen=True)
class ReleaseFile:
    name: str
    location: str
    """`verify` takes this as its model."""
    hub_name: HubName | None = None


@dataclass(frozen=True)
class Description:
    kind: str
    type: str | None = None
    bytes: int | None = None
    path: Path | None = None


def release_files(typed: str) -> list[ReleaseFile] | None:
    """Returns None if the name stands for one model, as a file, a checkpoint and a repository with one GGUF do."""
    if (path := user_path(typed)).exists():
        return _in_folder(path) if path.is_dir() else None
    name = None if ollama_model(typed) else hub_name_of(typed)
    return _on_hub(name) if name and not (name.names_a_file or name.tag) else None


def _in_folder(folder: Path) -> list[ReleaseFile] | None:
    if holds_checkpoint(each.name for each in folder.iterdir()):
        return None
    if not (paths := {each.name: each.path for each in find_models([folder])}):
        return None
    paths |= {each.name: each for each in folder.iterdir() if _OLDER_IMPORTANCE.fullmatch(each.name)}
    return [ReleaseFile(name, str(path.absolute())) for name, path in sorted(paths.items())]


def _on_hub(name: HubName) -> list[ReleaseFile] | None:
    models = joined_shards(files := repository_files(name))
    firsts = [shards[0] for model, shards in models.items() if model.startswith(name.folder)]
    if not firsts or len(meant_models(name, models)) == 1 or (holds_checkpoint(files) and not name.path):
        return None
    inside = (each for each in files if each.startswith(name.folder))
    firsts += [each for each in inside if _OLDER_IMPORTANCE.fullmatch(each.removeprefix(name.folder))]
    # All files come from one commit, even if the branch moves while they are checked.
    commit = current_commit(name)
    address = f"hf://{name.repository}/resolve/{commit}/"
    return [
        ReleaseFile(each.removeprefix(name.folder), address + quote(each), HubName(name.repository, commit, path=each))
        for each in sorted(firsts)
    ]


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
    if _OLDER_IMPORTANCE.fullmatch(file.name):
        return Description(_IMPORTANCE)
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
