"""Keeps a project's folder of links in step with the user's own model files."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from logitproof.errors import InputError
from logitproof.formats.gguf_reader import read_gguf
from logitproof.formats.safetensors_reader import read_checkpoint_tensors
from logitproof.model.checkpoint import checkpoint_files, readable_files


def links_to(original: Path, name: str) -> dict[str, Path]:
    """Names a link for each file that a check may read, so that DVC hashes nothing else of the user's folder.

    A checkpoint's files keep their names, and a GGUF's shards are named after `name`.
    """
    if not original.exists():
        raise InputError(f"{original}: no such file or folder; correct `links` in conf/model/{name}.yaml")
    if original.is_dir():
        files = {*readable_files(original), *checkpoint_files(original, read_checkpoint_tensors(original))}
        return {path.relative_to(original).as_posix(): path for path in files}
    shards = read_gguf(original).paths
    if len(shards) == 1:
        return {f"{name}.gguf": shards[0]}
    return {f"{name}-{number:05d}-of-{len(shards):05d}.gguf": path for number, path in enumerate(shards, 1)}


def refresh_links(folder: Path, originals: Iterable[Path], name: str) -> None:
    """Adds the links that `folder` lacks and removes those that are out of date. It never removes a real file."""
    if folder.is_symlink():
        raise InputError(f"{folder} is itself a link; remove it, or remove `links` from conf/model/{name}.yaml")
    wanted = {folder / link: path for original in originals for link, path in links_to(original, name).items()}
    for link in list(folder.rglob("*")):
        if link.is_symlink() and link.readlink() != wanted.get(link):
            link.unlink(missing_ok=True)
    for link, path in wanted.items():
        link.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            link.symlink_to(path)
        if not link.is_symlink():
            raise InputError(f"{link} hides {path}; move it away")
