"""The path that every run takes: resolve the model, identify the inputs, run the check, write the folder."""

import json
import shutil
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from importlib import import_module
from pathlib import Path

from filelock import FileLock

from logitproof.check import Check, Role, SuiteCheck
from logitproof.errors import InputError, message_of
from logitproof.evidence.folders import write_artifacts
from logitproof.evidence.identity import (
    CodeIdentity,
    FileIdentity,
    content_of,
    identify_code,
    identify_environment,
    identify_files,
)
from logitproof.evidence.jobs import Job, describe, describe_suite
from logitproof.evidence.manifest import MANIFEST_FILE, Manifest
from logitproof.evidence.resolve import resolve
from logitproof.evidence.settings import Settings
from logitproof.formats.files import (
    is_same_file,
    replacing,
    require_replaceable,
    require_writable,
    resolved,
    sha256_text,
    write_json,
)
from logitproof.formats.thresholds import all_tolerances
from logitproof.formats.traces import read_trace
from logitproof.locations import user_path, workspace
from logitproof.model.checkpoint import readable_files
from logitproof.results.result import CheckResult

_SECONDS_OF_SLOW_HASHING = 0.5
# A smaller model may never need PyTorch, whose import takes 250 MB.
_BYTES_WORTH_TORCH = 2**28


@dataclass(frozen=True)
class Identity:
    inputs: dict[Role, list[FileIdentity]]
    code: CodeIdentity
    key: str | None
    """A run is both stored and looked up under this."""


class UnwrittenCopyError(InputError):
    """The result is whole, and only the user's copy of its report could not be written."""

    def __init__(self, message: str, result: CheckResult) -> None:
        super().__init__(message)
        self.result = result


Replay = Callable[[Identity, list[Path], Path, bool], CheckResult | None]
"""Fills the folder from a stored run, if any. It is told where the outputs belong and if the page is wanted."""


def identify(job: Job) -> Identity:
    inputs, code = {role: identify_files(paths) for role, paths in job.inputs.items()}, identify_code(job.package)
    facts = {role: content_of(files) for role, files in inputs.items()}, job.decisive, job.derived_from, code.sha256
    return Identity(inputs, code, None if job.decisive is None else sha256_text(json.dumps(facts, sort_keys=True)))


def perform(settings: Settings, folder: Path, replay: Replay | None = None) -> CheckResult:
    check = settings.check
    # A bad file should not wait for a download, or for gigabytes of hashing.
    check.require_inputs()
    require_empty(folder)
    if settings.backend.name == "recorded":
        read_trace(user_path(settings.backend.path))
    job, outputs, also_read, run = _prepared(settings)
    copies, receipts = check.copies(), [Path(settings.receipt)] if settings.receipt else []
    read = [*also_read, *(path for paths in job.inputs.values() for path in paths)]
    _require_nothing_destroyed([*copies.values(), *receipts, *outputs], read)
    for path in copies.values():
        require_writable(path)

    is_large = sum(path.stat().st_size for paths in job.inputs.values() for path in paths) > _BYTES_WORTH_TORCH
    with _importing_torch_if_slow() if is_large and hasattr(check, "device") else nullcontext():
        identity = identify(job)
    result = replay(identity, outputs, folder, bool(copies)) if replay else None
    if result is None:
        with _resume_state(identity.key) if isinstance(check, Check) and check.resumable else nullcontext() as state:
            result = record(job, partial(run, state), folder, identity)
    try:
        for name, path in copies.items():
            with replacing(path) as scratch:
                scratch.write_bytes((folder / name).read_bytes())
    except (InputError, OSError) as error:
        raise UnwrittenCopyError(message_of(error), result) from error
    return result


def require_empty(folder: Path) -> None:
    if resolved(folder).exists() and any(resolved(folder).iterdir()):
        raise InputError(f"{folder} is not empty")


def _prepared(settings: Settings) -> tuple[Job, list[Path], list[Path], Callable[[Path | None], CheckResult]]:
    """Returns the job, the files that it writes, those that it reads besides its inputs, and its work.

    The work takes the file in which a resumable check saves its progress.
    """
    if isinstance(check := settings.check, SuiteCheck):
        return describe_suite(settings), [], check.model_files(), lambda _: check.run(settings.backend)
    context = resolve(settings)
    # transformers reads more of a checkpoint's files than we do.
    models = filter(None, (context.subject.model, context.subject.source))
    also_read = [path for each in models for path in (each.files if each.gguf else readable_files(each.path))]
    job, outputs = describe(settings, context), check.outputs(context)
    return job, outputs, also_read, lambda state: check.run(replace(context, resume_state=state))


@contextmanager
def _importing_torch_if_slow() -> Iterator[None]:
    """Hashing a large file takes seconds of one core, in which another can import what the check will need."""
    importing = threading.Timer(_SECONDS_OF_SLOW_HASHING, import_module, ["torch"])
    importing.start()
    try:
        yield
    finally:
        importing.cancel()
        importing.join()


def _require_nothing_destroyed(written: Sequence[Path], inputs: Sequence[Path]) -> None:
    """Refuses to write over a file that the run reads, or to write one file twice."""
    for number, path in enumerate(written):
        require_replaceable(path, inputs)
        if any(is_same_file(path, earlier) for earlier in written[:number]):
            raise InputError(f"{path} is named for two outputs")


def record(job: Job, run: Callable[[], CheckResult], folder: Path, identity: Identity | None = None) -> CheckResult:
    """Fills `folder` with a self-contained result. The manifest comes last, so it marks a whole one."""
    started, identity = datetime.now(UTC), identity or identify(job)
    result = run()
    for role, paths in job.inputs.items():
        if identify_files(paths) != identity.inputs[role]:
            raise InputError(f"the {role} changed while the check ran, so its result was not kept")
    manifest = Manifest(
        name=job.name,
        key=identity.key,
        started=started,
        finished=datetime.now(UTC),
        command=job.command,
        command_sha256=sha256_text(job.command),
        settings=job.settings,
        origin=job.origin,
        family=job.family,
        properties=list(job.properties),
        inputs=identity.inputs,
        derived_from=list(job.derived_from),
        code=identity.code,
        tolerances=all_tolerances() if result.verdict else {},
        environment=identify_environment(),
        changes=result.details.get("changes", []),
        outputs=identify_files(result.outputs, with_tensors=True),
        artifacts=identify_files(write_artifacts(job.name, result, folder)),
    )
    write_json(folder / MANIFEST_FILE, manifest.model_dump(mode="json"))
    return result


@contextmanager
def _resume_state(key: str | None) -> Iterator[Path | None]:
    """Yields the file that holds a check's progress until its result is written, or None if it is in use."""
    path = workspace() / "cache" / "unfinished" / str(key) / "place"
    with ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path.parent.with_suffix(".lock"), timeout=0))
        except OSError:
            held = False
        else:
            held = True
        yield path if held else None
        with suppress(OSError):
            if held:
                shutil.rmtree(path.parent)
