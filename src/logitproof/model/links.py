"""Keeps a project's folder of links in step with the user's own model files."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from logitproof.errors import InputError
from logitproof.formats.gguf_reader import read_gguf
from logitproof.formats.safetensors_reader import read_checkpoint_tensors
from logitproof.formats.scratch import scratch_folder
from logitproof.model.checkpoint import checkpoint_files, name_within, readable_files


def links_to(original: Path, name: str) -> dict[str, Path]:
    """Names a link for each file that a check may read, so that DVC hashes nothing else of the user's folder.

    A checkpoint's files keep their names, and a GGUF's shards are named after `name`.
    """
    if not original.exists():
        raise InputError(f"{original}: no such file or folder; correct `links` in conf/model/{name}.yaml")
    if original.is_dir():
        files = {*readable_files(original), *checkpoint_files(original, read_checkpoint_tensors(original))}
        return {name_within(original, path): path for path in files}
    shards = read_gguf(original).paths
    if len(shards) == 1:
        return {f"{name}.gguf": shards[0]}
    return {f"{name}-{number:05d}-of-{len(shards):05d}.gguf": path for number, path in enumerate(shards, 1)}


def require_links(folder: Path) -> None:
    """Refuses a folder in which no symbolic link can be made."""
    with scratch_folder(folder) as scratch:
        try:
            (scratch / "link").symlink_to(folder)
        except OSError as error:
            raise InputError(
                f"{folder}: a project links to your files, and no symbolic link can be made here. "
                "On Windows, turn on Developer Mode; on a FAT or exFAT disk, choose another disk"
            ) from error


def refresh_links(folder: Path, originals: Sequence[Path], name: str) -> None:
    """Adds the links that `folder` lacks and removes those that are out of date. What the user put there stays."""
    if folder.is_symlink():
        raise InputError(f"{folder} is itself a link; remove it, or remove `links` from conf/model/{name}.yaml")
    for original in originals:
        if (original.parent.resolve() / original.name).is_relative_to(folder.resolve()):
            raise InputError(f"{original} is in the folder of links; name the original in conf/model/{name}.yaml")
    wanted = {folder / link: path for original in originals for link, path in links_to(original, name).items()}
    for link in _our_links(folder, name):
        if _target(link) != wanted.get(link):
            link.unlink(missing_ok=True)
    for link, path in wanted.items():
        link.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            link.symlink_to(path)
        if not (link.is_symlink() and _target(link) == path):
            raise InputError(f"{link} hides {path}; move it away")


def _target(link: Path) -> Path:
    """Returns what a link was made to lead to, without the prefix that Windows adds."""
    return Path(str(link.readlink()).replace("\\\\?\\UNC", "\\").removeprefix("\\\\?\\"))


def _our_links(folder: Path, name: str) -> list[Path]:
    """Lists the links to the model's GGUF, those that lead nowhere, and those into one checkpoint together."""
    links = [each for each in folder.rglob("*") if each.is_symlink()]
    homes = {link: _target(link).as_posix().removesuffix(link.relative_to(folder).as_posix()) for link in links}
    checkpoints = [home for home, count in Counter(homes.values()).most_common(1) if count > 1]
    is_gguf = re.compile(rf"{re.escape(name)}(-\d{{5}}-of-\d{{5}})?\.gguf").fullmatch
    return [link for link in links if homes[link] in checkpoints or is_gguf(link.name) or not link.exists()]
