"""Checkpoints and GGUF files from the Hugging Face Hub."""

import glob
import logging
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from http import HTTPStatus
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import Field

from logitproof.errors import InputError
from logitproof.formats.adapter_config import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from logitproof.formats.files import replacing, resolved, sha256_file
from logitproof.formats.hashes import content_hash
from logitproof.formats.remote import RemoteFile
from logitproof.formats.safetensors_reader import INDEX_FILE, SINGLE_FILE, indexed_shards
from logitproof.formats.validation import Closed, Sha256, Text
from logitproof.model.checkpoint import CHECKPOINT_SIDE_FILES, NAMED_TEMPLATES
from logitproof.model.hub_names import HubName, chosen_gguf
from logitproof.model.modules import module_files
from logitproof.model.sharing import shared

MODEL_CARD = "README.md"
_REQUESTS_AT_ONCE = 8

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


def download_model(name: HubName, gguf_only: bool = False, *, with_weights: bool = True) -> tuple[Path, Origin]:
    """Returns a checkpoint's folder, or a GGUF's first shard. Code and pickles are not downloaded.

    Without weights, the files that hold them stay on the Hub, and have placeholders through which headers are read.
    """
    files, shards = list_repository(name).files, []
    is_checkpoint = holds_checkpoint(files)
    has_only_gguf = not is_checkpoint and any(file.lower().endswith(".gguf") for file in files)
    if gguf_only or name.tag or name.path or has_only_gguf:
        shards = chosen_gguf(name, files)
    elif not is_checkpoint:
        raise InputError(f"{name.repository} holds no {SINGLE_FILE}, no {INDEX_FILE} and no GGUF file")
    # A checkpoint's small files come first, because they name its shards and the folders of further modules.
    folder = _snapshot(name, [] if shards else [*CHECKPOINT_SIDE_FILES, ADAPTER_CONFIG, NAMED_TEMPLATES])
    origin = Origin(repository=name.repository, revision=folder.name, licence=None, licence_sha256=None)
    # The branch may move meanwhile, so the rest comes from the same commit.
    name, rest = replace(name, revision=origin.revision), shards or _further_files(folder, files)
    left = [] if with_weights else [file for file in rest if shards or file.endswith(".safetensors")]
    folder = _snapshot(name, [glob.escape(file) for file in rest if file not in left])
    if not all((folder / file).is_file() for file in left):
        folder = _with_placeholders(name.repository, folder, tuple(left)).folder
    return (folder / shards[0] if shards else folder), origin


def holds_checkpoint(files: Iterable[str]) -> bool:
    return not {SINGLE_FILE, INDEX_FILE, ADAPTER_CONFIG}.isdisjoint(files)


def current_commit(name: HubName) -> str:
    return _snapshot(name, []).name


def _further_files(folder: Path, files: list[str]) -> list[str]:
    """Returns those of a repository's files that the small ones in `folder` name."""
    # The single file wins over an index, as in transformers.
    weights = indexed_shards(folder) if INDEX_FILE in files and SINGLE_FILE not in files else [SINGLE_FILE]
    return [file for file in (*weights, ADAPTER_WEIGHTS, *module_files(folder)) if file in files]


class _Placeholders:
    """A temporary folder with placeholders for some files of a commit, and copies of a checkpoint's small files."""

    def __init__(self, repository: str, snapshot: Path, files: tuple[str, ...]) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        self.folder = Path(self._scratch.name, repository)
        if odd := next((x for x in files if not resolved(self.folder / x).is_relative_to(resolved(self.folder))), None):
            raise InputError(f"{repository}: the name of its file {odd!r} leads out of the repository")
        if files[0].endswith(".safetensors"):
            shutil.copytree(snapshot, self.folder, ignore=shutil.ignore_patterns("*.safetensors", "*.gguf", "*.bin"))

        def placed(file: str) -> RemoteFile:
            return RemoteFile(self.folder / file, partial(_read_range, repository, snapshot.name, file))

        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            self._files = list(pool.map(placed, files))


# This keeps a run's model and source alive, and lets the files of a release share the source's headers.
_with_placeholders = lru_cache(maxsize=8)(_Placeholders)


def _read_range(repository: str, commit: str, file: str, offset: int, length: int) -> tuple[bytes, int]:
    """The client's own HfFileSystem would take in all the gigabytes from a mirror that ignores the range."""
    from huggingface_hub import constants, hf_hub_url
    from huggingface_hub.utils import (  # type: ignore[attr-defined]
        build_hf_headers,
        hf_raise_for_status,
        http_stream_backoff,
    )

    url, timeout = hf_hub_url(repository, file, revision=commit), constants.HF_HUB_DOWNLOAD_TIMEOUT
    headers = build_hf_headers() | {"Range": f"bytes={offset}-{offset + length - 1}", "Accept-Encoding": "identity"}
    with (
        _hub_errors(f"could not read {file} of {repository}"),
        http_stream_backoff("GET", url, headers=headers, timeout=timeout, follow_redirects=True) as reply,
    ):
        # No range of an empty file can be given.
        if reply.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE and not offset:
            return b"", 0
        hf_raise_for_status(reply)
        if stated := re.fullmatch(rf"bytes {offset}-(\d+)/(\d+)", reply.headers.get("Content-Range", "")):
            wanted = min(length, (size := int(stated[2])) - offset)
            if int(stated[1]) + 1 - offset == wanted and len(data := next(reply.iter_bytes(wanted), b"")) == wanted:
                return data, size
        raise InputError("the server does not send the range of bytes that it is asked for")


class RepositoryFiles(NamedTuple):
    files: list[str]
    failure: InputError | None = None
    """If the Hub did not answer, this says why, and the files are only those in the cache."""


def list_repository(name: HubName) -> RepositoryFiles:
    return shared((list_repository, name.repository, name.revision), partial(_listed, name))


def _listed(name: HubName) -> RepositoryFiles:
    from huggingface_hub import list_repo_files

    try:
        with _hub_errors(name.repository):
            return RepositoryFiles(list_repo_files(name.repository, revision=name.revision))
    except InputError as error:
        cached = _snapshot(name, [])
        return RepositoryFiles(
            [path.relative_to(cached).as_posix() for path in cached.rglob("*") if path.is_file()], error
        )


def _snapshot(name: HubName, patterns: list[str]) -> Path:
    """A release asks once, so all its files have the same commit as their source."""
    return shared((_snapshot, name.repository, name.revision, *patterns), partial(_downloaded, name, patterns))


def _downloaded(name: HubName, patterns: list[str]) -> Path:
    from huggingface_hub import constants, snapshot_download
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    with ExitStack() as stack:
        # It would draw a bar even for no files.
        if not (patterns or are_progress_bars_disabled()) and constants.HF_HUB_DISABLE_PROGRESS_BARS is None:
            disable_progress_bars()
            stack.callback(enable_progress_bars)
        problem = "no such file or folder, and the Hugging Face Hub did not supply it"
        stack.enter_context(_hub_errors(f"{name.repository}: {problem}"))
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
