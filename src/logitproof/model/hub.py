"""Checkpoints from the Hugging Face Hub."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from pydantic import Field

from logitproof.errors import InputError
from logitproof.formats.files import replacing, sha256_file
from logitproof.formats.hashes import content_hash
from logitproof.formats.validation import Closed, Sha256, Text
from logitproof.model.model import ADAPTER_CONFIG, CHECKPOINT_SIDE_FILES

MODEL_CARD = "README.md"

Commit = Annotated[str, Field(pattern=r"^[0-9a-f]{40}$")]
FileName = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]


class Origin(Closed):
    repository: Text
    revision: Commit
    licence: Text | None
    licence_sha256: Sha256 | None
    """Of the model card, which states the licence."""


class Pin(Closed):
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
    patterns = [*CHECKPOINT_SIDE_FILES, ADAPTER_CONFIG, "model*.safetensors"]
    with _hub_errors(f"{name}: no such file or folder, and the Hugging Face Hub did not supply it"):
        folder = Path(snapshot_download(repository, revision=revision or None, allow_patterns=patterns))
    if not any((folder / each).is_file() for each in ("config.json", ADAPTER_CONFIG)):
        raise InputError(f"{name} holds no checkpoint. For a GGUF there, run `hf download {repository} FILE` first")
    return folder, Origin(repository=repository, revision=folder.name, licence=None, licence_sha256=None)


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
