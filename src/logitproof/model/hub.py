"""Checkpoints and GGUF files from the Hugging Face Hub."""

import glob
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from pydantic import Field

from logitproof.errors import InputError
from logitproof.formats.files import replacing, sha256_file
from logitproof.formats.hashes import content_hash
from logitproof.formats.safetensors_reader import INDEX_FILE, SINGLE_FILE, indexed_shards
from logitproof.formats.validation import Closed, Sha256, Text
from logitproof.model.checkpoint import ADAPTER_CONFIG, CHECKPOINT_SIDE_FILES, NAMED_TEMPLATES
from logitproof.model.hub_names import HubName, chosen_gguf
from logitproof.model.modules import module_files

MODEL_CARD = "README.md"

Commit = Annotated[str, Field(pattern=r"^[0-9a-f]{40}$")]
FileName = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]


class Origin(Closed):
    repository: Text
    revision: Commit
    licence: Text | None
    licence_sha256: Sha256 | None
    """This hashes the model card, which states the licence."""


class Pin(Closed):
    repository: Text
    revision: Commit
    licence: Text
    files: dict[FileName, Sha256]

    @property
    def origin(self) -> Origin:
        return Origin(**self.model_dump(exclude={"files"}), licence_sha256=self.files.get(MODEL_CARD))


def fetch_pinned(pin: Pin, folder: Path) -> None:
    """Downloads the pinned files to `folder`. A file that is already there with the right hash needs no network."""
    for name, expected in pin.files.items():
        target = folder / name
        if target.is_file() and content_hash(target) == expected:
            continue
        from huggingface_hub import hf_hub_download

        with _hub_errors(f"could not fetch {name} of {pin.repository}"):
            cached = hf_hub_download(pin.repository, name, revision=pin.revision)
        with replacing(target) as scratch:
            shutil.copyfile(cached, scratch)
            if (found := sha256_file(scratch)) != expected:
                raise InputError(f"{name} of {pin.repository} has SHA-256 {found}, but {expected} is pinned")


def download_model(name: HubName, gguf_only: bool = False) -> tuple[Path, Origin]:
    """Returns a checkpoint's folder, or a GGUF's first shard. Code and pickles are not downloaded."""
    files, shards = _repository_files(name), []
    is_checkpoint = not {SINGLE_FILE, INDEX_FILE, ADAPTER_CONFIG}.isdisjoint(files)
    has_only_gguf = not is_checkpoint and any(file.lower().endswith(".gguf") for file in files)
    if gguf_only or name.tag or name.path or has_only_gguf:
        shards = chosen_gguf(name, files)
    elif not is_checkpoint:
        raise InputError(f"{name.repository} holds no {SINGLE_FILE}, no {INDEX_FILE} and no GGUF file")
    folder = _snapshot(name, [glob.escape(shard) for shard in shards]) if shards else _checkpoint(name, files)
    origin = Origin(repository=name.repository, revision=folder.name, licence=None, licence_sha256=None)
    return (folder / shards[0] if shards else folder), origin


def _checkpoint(name: HubName, files: list[str]) -> Path:
    """Downloads the small files first, because they name the shards and the folders of further modules."""
    folder = _snapshot(name, [*CHECKPOINT_SIDE_FILES, ADAPTER_CONFIG, NAMED_TEMPLATES])
    # The single file wins over an index, as in transformers.
    weights = indexed_shards(folder) if INDEX_FILE in files and SINGLE_FILE not in files else [SINGLE_FILE]
    # The branch may move meanwhile, so the rest comes from the same commit.
    return _snapshot(replace(name, revision=folder.name), list(map(glob.escape, [*weights, *module_files(folder)])))


def _repository_files(name: HubName) -> list[str]:
    """Lists the repository's files. If the Hub does not answer, it lists those in the cache."""
    from huggingface_hub import list_repo_files

    try:
        with _hub_errors(name.repository):
            return list_repo_files(name.repository, revision=name.revision)
    except InputError:
        cached = _snapshot(name, [])
        return [path.relative_to(cached).as_posix() for path in cached.rglob("*") if path.is_file()]


def _snapshot(name: HubName, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    with _hub_errors(f"{name.repository}: no such file or folder, and the Hugging Face Hub did not supply it"):
        return Path(snapshot_download(name.repository, revision=name.revision, allow_patterns=patterns))


@contextmanager
def _hub_errors(context: str) -> Iterator[None]:
    from huggingface_hub import errors

    reasons = {
        errors.GatedRepoError: "it is gated; accept its terms on the Hub, then run `hf auth login`",
        errors.RevisionNotFoundError: "the repository has no such revision",
        errors.RepositoryNotFoundError: "there is no such repository, or it is private and needs `hf auth login`",
        errors.LocalEntryNotFoundError: "the Hub cannot be reached, or HF_HUB_OFFLINE is set, and nothing is cached",
    }
    logger = logging.getLogger("huggingface_hub")
    level = logger.level
    # It would report each retry.
    logger.setLevel(logging.ERROR)
    try:
        yield
    except Exception as error:  # The client raises its own errors, its HTTP library's and the system's.
        # A refusal can come wrapped in the error that means "offline".
        cause = error.__cause__ if isinstance(error.__cause__, errors.HfHubHTTPError) else error
        known = (reason for kind, reason in reasons.items() if isinstance(cause, kind))
        raise InputError(f"{context}: {next(known, None) or ' '.join(str(cause).split())[:300]}") from error
    finally:
        logger.setLevel(level)
