"""Verifies each model of a release in a run of its own, so that a rerun replays the files that have not changed."""

import os
import shlex
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from logitproof.check import HTML_FILE, RELEASE_FILE
from logitproof.errors import InputError, LogitproofError, message_of
from logitproof.evidence.jobs import Job
from logitproof.evidence.resolve import source_files
from logitproof.evidence.runs import perform, record, require_empty
from logitproof.evidence.settings import Settings
from logitproof.formats.files import is_same_file, replacing, require_replaceable, require_writable, to_json
from logitproof.formats.gguf_cursor import MalformedGGUF
from logitproof.formats.gguf_reader import MissingShard
from logitproof.formats.options import PathOption, options_of
from logitproof.locations import user_path
from logitproof.model.releases import MODEL, SOURCE, Description, ReleaseFile, describe_file, release_files
from logitproof.model.sharing import sharing_between_files
from logitproof.report.html import render_html
from logitproof.report.markdown import render_markdown
from logitproof.report.printable import printable
from logitproof.results.findings import finding
from logitproof.results.result import CheckResult
from logitproof.verify.checks import VerifyCheck
from logitproof.verify.release_table import ReleaseRow, release_result

RunOne = Callable[[ReleaseFile, Settings], tuple[CheckResult, str | None]]
"""Runs or replays `verify` on one file. Returns the result, and the run's id if it was logged."""

_COPY_AGAIN = "Copy or download the file again, with all its shards. If that does not help, convert again."


@dataclass(frozen=True)
class Release:
    settings: Settings
    files: Sequence[ReleaseFile]
    copies: dict[str, Path]
    """Maps each report that the user wants a copy of to where it goes."""

    @property
    def _check(self) -> VerifyCheck:
        assert isinstance(self.settings.check, VerifyCheck)
        return self.settings.check

    @property
    def _name(self) -> str:
        return _without_folders(self.settings.model.path or "")

    def verify(self, run_one: RunOne) -> tuple[Job, CheckResult]:
        """Runs all files. Returns the result that sums them up, and the job to record it under."""
        with sharing_between_files():
            sources, errors = self._require_inputs(), list[Exception]()
            verdicts = [self._verify_file(each, sources, run_one, errors) for each in self.files]
        if not (models := [each for each in verdicts if each.result]):
            kinds = ", ".join(f"{each.name} ({each.description.kind})" for each in verdicts)
            raise InputError(f"{self.settings.model.path} holds no model to check, only {kinds}")
        # What stops every file in the same words is no verdict on any of them.
        if len(errors) == len(models) and len(set(map(str, errors))) == 1:
            raise errors[0]
        source = self.settings.model.source and _without_folders(self.settings.model.source)
        result = release_result(verdicts, source, headers_only=self._check.headers_only)
        job = Job(
            name=f"release {self._name}",
            command=self._command(source),
            settings={"check.name": "release", "model.name": self._name},
            decisive={"result": to_json(result.as_dict())},
            derived_from=tuple(dict.fromkeys(each.run_id for each in verdicts if each.run_id)),
        )
        return job, result

    def write_copies(self, result: CheckResult) -> None:
        for name, path in self.copies.items():
            text = render_html(f"release {self._name}", result, {}) if name == HTML_FILE else render_markdown(result)
            with replacing(path) as scratch:
                scratch.write_text(f"{text}\n", encoding="utf-8")

    def _require_inputs(self) -> Sequence[Path]:
        """Refuses what would make every file fail, before any is read. Returns the source's files."""
        if self.settings.backend.is_external:
            raise InputError("a trace or a server shows one model, so name that file and not the whole release")
        self._check.require_inputs()
        sources = source_files(self.settings)
        for path in self.copies.values():
            if path.suffix.lower() == ".gguf":
                raise InputError(f"{path}: a report is not written under a model's name")
            inputs = [*sources, *(Path(each.location) for each in self.files), *self._check.inputs()["prompts"]]
            require_replaceable(path, inputs)
            require_writable(path)
        if len(self.copies) > 1 and is_same_file(*self.copies.values()):
            raise InputError(f"{self.copies[RELEASE_FILE]} is named for two outputs")
        return sources

    def _verify_file(
        self, file: ReleaseFile, sources: Sequence[Path], run_one: RunOne, errors: list[Exception]
    ) -> ReleaseRow:
        """Turns whatever stops this file into a verdict, and adds to `errors` what says nothing about the file."""
        about = Description(MODEL)
        try:
            about = describe_file(file, may_download=self._check.reads_weights)
            if about.path and any(is_same_file(about.path, each) for each in sources):
                about = replace(about, kind=SOURCE)
            if about.kind != MODEL:
                return ReleaseRow(file.name, about)
            model = self.settings.model.model_copy(update={"path": file.location, "label": file.name})
            # The page that was asked for is the release's, and not each file's.
            check = self._check.model_copy(update={"html": None})
            return ReleaseRow(
                file.name, about, *run_one(file, self.settings.model_copy(update={"model": model, "check": check}))
            )
        except (MalformedGGUF, MissingShard) as error:
            detail = f"The file cannot be read. {_reason(error, [error.path])}"
            found = finding("file", "metadata", detail, remedy=_COPY_AGAIN)
            return ReleaseRow(file.name, about, CheckResult(verdict="fail", findings=[found]))
        except Exception as error:  # Even a bug of ours must not cost the other files their verdicts.
            errors.append(error)
            reason = f"The whole file. {_reason(error, [about.path or Path(file.location), *sources])}"
            result = CheckResult(verdict="inconclusive", not_checked=[reason], inconclusive_because=reason)
            return ReleaseRow(file.name, about, result)

    def _command(self, source: str | None) -> str:
        backend = self.settings.backend
        engine = _without_folders(getattr(backend, "folder", None) or "") if backend.build() else backend.name
        words = ["logitproof", "verify", self._name, *(("--source", source) if source else ()), "--engine", engine]
        if cache_type := getattr(backend, "cache_type", None):
            words += ["--cache-type", cache_type]
        options = options_of(VerifyCheck)
        for name, value in self._check.model_dump(exclude_defaults=True).items():
            for each in value if isinstance(value, list) else [value]:
                shown = Path(each).name if isinstance(options[name], PathOption) else str(each)
                words += ["--" + name.replace("_", "-"), *(() if each is True else (shown,))]
        return printable(shlex.join(words))


def open_release(settings: Settings, markdown: str | None) -> Release | None:
    """Returns None if the settings name one model."""
    # llama.cpp's converter writes into the checkpoint's folder, and that is then named as the source too.
    beside_checkpoint = settings.model.source is not None and not settings.backend.is_external
    if (files := release_files(settings.model.path or "", beside_checkpoint=beside_checkpoint)) is None:
        if markdown is not None:
            raise InputError(f"--markdown writes the table of several files, and {settings.model.path} is one model")
        return None
    table = {} if markdown is None else {RELEASE_FILE: user_path(markdown)}
    return Release(settings, files, settings.check.copies() | table)


def perform_release(release: Release, folder: Path) -> CheckResult:
    """Verifies a release without logging it, and fills `folder` with the result that sums up its files."""

    def run_one(_: ReleaseFile, settings: Settings) -> tuple[CheckResult, None]:
        with tempfile.TemporaryDirectory() as scratch:
            return perform(settings, Path(scratch)), None

    require_empty(folder)
    job, result = release.verify(run_one)
    release.write_copies(record(job, lambda: result, folder))
    return result


def _without_folders(name: str) -> str:
    return printable(path.resolve().name if (path := user_path(name)).exists() else name)


def _reason(error: Exception, paths: Iterable[Path]) -> str:
    """Words an error for a table that may be published, and so names no folder of this machine."""
    if isinstance(error, LogitproofError | OSError):
        text = message_of(error)
    else:
        text = "out of memory" if isinstance(error, MemoryError) else f"this is a bug in logitproof: {error!r}"
    # A message names a file, or the folder of a checkpoint.
    folders = {str(each) + os.sep for path in paths for each in path.parents[:2] if each.name}
    for folder in sorted(folders, key=len, reverse=True):
        text = text.replace(folder, "")
    return text.rstrip(".") + "."
