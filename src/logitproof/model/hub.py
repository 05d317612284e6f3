"""Checkpoints from the Hugging Face Hub."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from logitproof.errors import InputError
from logitproof.formats.files import replacing, sha256_file
from logitproof.formats.hashes import content_hash
from logitproof.formats.validation import Sha256, Text
from logitproof.model.model import CHECKPOINT_SIDE_FILES

MODEL_CARD = "README.md"

Commit = Annotated[str, Field(pattern=r"^[0-9a-f]{40}$")]
FileName = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]


class Origin(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    repository: Text
    revision: Commit
    licence: Text | None
    licence_sha256: Sha256 | None
    """Of the model card, which states the licence."""


class Pin(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    repository: Text
    revision: Commit
    licence: Text
    files: dict[FileName, Sha256]

    @property
    def origin(self) -> Origin:
        return Origin(**self.model_dump(exclude={"files"}), licence_sha256=self.files.get(MODEL_CARD))


def fetch_pinned(pin: Pin, folder: Path) -> None:
    """Makes `folder` hold the pinned files. One that is there with the right hash needs no network."""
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


def download_checkpoint(name: str) -> tuple[Path, Origin]:
    """`name` is `owner/model`, with an optional `@revision`. Code and pickles are not downloaded."""
    from huggingface_hub import snapshot_download

    repository, _, revision = name.partition("@")
    patterns = [*CHECKPOINT_SIDE_FILES, "model*.safetensors"]
    with _hub_errors(f"{name}: no such file or folder, and the Hugging Face Hub did not supply it"):
        folder = Path(snapshot_download(repository, revision=revision or None, allow_patterns=patterns))
    return folder, Origin(repository=repository, revision=folder.name, licence=None, licence_sha256=None)


@contextmanager
def _hub_errors(context: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The client raises its own errors, its HTTP library's and the system's.
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"{context}: {reason}") from error
