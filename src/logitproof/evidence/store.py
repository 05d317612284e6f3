"""Results as MLflow runs: logged whole, found by their tags, and fetched back only if unaltered."""

import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from logitproof.errors import InputError
from logitproof.evidence.database import EXPERIMENT, open_store, store_errors
from logitproof.evidence.folders import read_folder
from logitproof.evidence.identity import FileIdentity, code_hash, code_paths, content_of
from logitproof.evidence.manifest import MANIFEST_FILE, Manifest
from logitproof.formats.files import sha256_file, to_json
from logitproof.report.printable import printable
from logitproof.results.result import EXIT_CODES, CheckResult

OUTPUTS = "outputs"
LARGEST_KEPT_OUTPUT = 2**28
"""A larger output is not copied into the store, and is made again if it is gone."""
PARENT_TAG = "mlflow.parentRunId"
WITHDRAWN = "WITHDRAWN: "


@dataclass(frozen=True)
class Standing:
    """Says what a logged run counts for now."""

    run_id: str | None
    verdict: str
    """This is the run's own, `done` if it judges nothing, or missing, unfinished, invalidated, outdated or altered."""
    check: str | None = None


def state_of(run: Any) -> str:
    if run.info.lifecycle_stage != "active" or "invalidated" in run.data.tags:
        return "invalidated"
    return "valid" if run.info.status == "FINISHED" else "unfinished"


def name_of(run: Any) -> str:
    """Returns a run's name without the verdict or WITHDRAWN, which stand before it in MLflow's list of runs."""
    return str(run.info.run_name.removeprefix(WITHDRAWN).removeprefix(f"{run.data.tags.get('verdict')}: "))


class Store:
    def __init__(self, workspace: Path) -> None:
        self.workspace = workspace

    @cached_property
    def client(self) -> Any:
        return open_store(self.workspace)

    @cached_property
    def experiment(self) -> str:
        return str(self.client.get_experiment_by_name(EXPERIMENT).experiment_id)

    def log(self, folder: Path, outputs: Sequence[Path] = (), parent: str | None = None) -> str:
        """Returns the run's id. It is FINISHED only when all of it is in."""
        from mlflow.entities import Metric, Param

        manifest, result = read_folder(folder)
        facts = _tags(manifest, result) | {"manifest_sha256": sha256_file(folder / MANIFEST_FILE), PARENT_TAG: parent}
        if withdrawn := self._withdrawn_writers(facts):
            facts |= {"reads_withdrawn": "true", "withdrawn_inputs": " ".join(withdrawn)}
        tags = {key: value for key, value in facts.items() if value}
        started, finished = (int(moment.timestamp() * 1000) for moment in (manifest.started, manifest.finished))
        title = f"{result.verdict}: {manifest.name}" if result.verdict else manifest.name
        series = {key: [value] for key, value in result.metrics.items()} | result.layer_metrics
        metrics = [
            Metric(key, float("nan") if value is None else value, finished, step)
            for key, values in series.items()
            for step, value in enumerate(values)
        ]
        with store_errors(self.workspace, "log the run"):
            run_id = str(self.client.create_run(self.experiment, started, tags, title).info.run_id)
            self._log_inputs(run_id, _inputs(manifest))
            self.client.log_batch(run_id, metrics, [Param(key, str(value)) for key, value in manifest.settings.items()])
            for name in (*(artifact.name for artifact in manifest.artifacts), MANIFEST_FILE):
                self.client.log_artifact(run_id, str(folder / name))
            for number, (path, file) in enumerate(zip(outputs, manifest.outputs, strict=False)):
                # An output that is also an input, as a fetched file is, will be in place at any replay.
                if file.bytes <= LARGEST_KEPT_OUTPUT and file.sha256[:16] not in tags.get("reads", ""):
                    self.client.log_artifact(run_id, str(path), f"{OUTPUTS}/{number}")
            self.client.set_terminated(run_id, end_time=finished)
        return run_id

    def _log_inputs(self, run_id: str, inputs: Sequence[Any]) -> None:
        from mlflow.exceptions import MlflowException

        # MLflow looks for an input and then inserts it, which fails if another run has just done so.
        # That can happen only once for each input.
        for _ in inputs:
            with suppress(MlflowException):
                self.client.log_inputs(run_id, inputs)
                return
        self.client.log_inputs(run_id, inputs)

    def search(self, tags: Mapping[str, str] = {}, limit: int | None = None) -> Iterator[Any]:
        """Yields the runs with these tags, newest first, deleted ones too. A tag must be our own hash or word."""
        from mlflow.entities import ViewType

        assert all(re.fullmatch(r"[\w.-]+", text) for item in tags.items() for text in item)
        query, page = " AND ".join(f"tags.`{key}` = '{value}'" for key, value in tags.items()), None
        while page is None or page.token:
            with store_errors(self.workspace, "search it"):
                page = self.client.search_runs(
                    [self.experiment], query, ViewType.ALL, min(limit or 1000, 1000), page_token=page and page.token
                )
            yield from page

    def run(self, name: str) -> Any:
        """Finds a run by its id, or by six or more digits that start only one."""
        from mlflow.exceptions import MlflowException

        name = name.strip().lower()
        if re.fullmatch(r"[0-9a-f]{32}", name):
            with suppress(MlflowException):
                return self.client.get_run(name)
        elif re.fullmatch(r"[0-9a-f]{6,}", name):
            found = [run for run in self.search() if run.info.run_id.startswith(name)]
            if len(found) > 1:
                raise InputError(f"{len(found)} runs start with {name}; give more of the id")
            if found:
                return found[0]
        raise InputError(f"there is no run {name!r}; `logitproof runs` lists them")

    def fetch(self, run: Any, folder: Path) -> tuple[Manifest, CheckResult]:
        """Copies its folder, and holds that to the hash that the database has of its manifest."""
        run_id = run.info.run_id
        if run.info.status != "FINISHED" or "manifest_sha256" not in run.data.tags:
            raise InputError(f"run {run_id} has no whole result")
        with store_errors(self.workspace, f"read run {run_id}"):
            for artifact in self.client.list_artifacts(run_id):
                if not artifact.is_dir:
                    self.client.download_artifacts(run_id, artifact.path, str(folder))
        manifest = folder / MANIFEST_FILE
        if not manifest.is_file() or sha256_file(manifest) != run.data.tags["manifest_sha256"]:
            raise InputError(f"run {run_id}: its manifest is missing or was altered since the run")
        return read_folder(folder, f"run {run_id}")

    def fetch_output(self, run: Any, number: int, target: Path) -> bool:
        """Says whether the store had kept it."""
        with store_errors(self.workspace, f"read run {run.info.run_id}"), tempfile.TemporaryDirectory() as scratch:
            for artifact in self.client.list_artifacts(run.info.run_id, f"{OUTPUTS}/{number}"):
                shutil.move(self.client.download_artifacts(run.info.run_id, artifact.path, scratch), target)
                return True
        return False

    def withdrawn_inputs(self, run_id: str) -> list[dict[str, str]]:
        """Lists the withdrawn runs whose outputs this run read, directly or through other runs."""
        return [
            {"run_id": each.info.run_id, "name": name_of(each), "reason": each.data.tags["invalidated"]}
            for each in self._withdrawn_writers(self.run(run_id).data.tags).values()
        ]

    def _withdrawn_writers(self, tags: Mapping[str, str | None]) -> dict[str, Any]:
        suspects = [*self.search({"validity": "invalid"}), *self.search({"reads_withdrawn": "true"})]
        pending = list(_hashes(tags, "reads") - _hashes(tags, "writes"))
        found = {}
        for file in pending:
            for run in (run for run in suspects if file in _hashes(run.data.tags, "writes")):
                if "invalidated" not in run.data.tags:
                    pending += _hashes(run.data.tags, "reads") - set(pending)
                elif not self._made_again(file, run):
                    found[run.info.run_id] = run
        return dict(sorted(found.items()))

    def _made_again(self, file: str, withdrawn: Any) -> bool:
        """The same bytes are trusted again once a valid run has written them since, or as the named replacement."""
        tags = withdrawn.data.tags
        since, replacement = int(tags.get("invalidated.time_ms", 0)), tags.get("invalidated.replacement")
        return any(
            state_of(run) == "valid" and (run.info.start_time >= since or run.info.run_id == replacement)
            for run in self.search({"check": tags["check"]})
            if file in _hashes(run.data.tags, "writes")
        )

    def standings(self, run_ids: Sequence[str | None]) -> list[Standing]:
        code = cache(lambda package: code_hash(code_paths(package)))
        return [self._standing(run_id, code) for run_id in run_ids]

    def _standing(self, run_id: str | None, code: Callable[[str | None], str]) -> Standing:
        assert self.client
        try:
            run = self.run(run_id or "")
        except InputError:
            return Standing(run_id, "missing")
        verdict, tags = state_of(run), run.data.tags
        if verdict == "valid":
            # A run with `strict` or `allow` counts as what it exits with.
            counted = {str(number): name for name, number in EXIT_CODES.items() if name}.get(tags.get("exit_code"))
            try:
                with tempfile.TemporaryDirectory() as folder:
                    current = tags.get("code_sha256") == code(self.fetch(run, Path(folder))[0].code.package)
                verdict = (counted or tags.get("verdict", "done")) if current else "outdated"
            except InputError:
                verdict = "altered"
        return Standing(run_id, verdict, run.data.params.get("check.name"))


def _hashes(tags: Mapping[str, str | None], key: str) -> set[str]:
    return set((tags.get(key) or "").split())


def _inputs(manifest: Manifest) -> list[Any]:
    """MLflow takes a run's inputs as datasets, each known by its name and a digest of at most 36 characters."""
    from mlflow.entities import Dataset, DatasetInput, InputTag

    def dataset(role: str, files: Sequence[FileIdentity]) -> Any:
        own = manifest.settings.get("model.name") if role == "model" else None
        name = printable(str(own or (files[0].name if len(files) == 1 else f"{role} ({len(files)} files)")))
        return Dataset(name, content_of(files)[:32], "local", to_json({"uri": name}))

    return [
        DatasetInput(dataset(role, files), [InputTag("mlflow.data.context", role)])
        for role, files in manifest.inputs.items()
        if files
    ]


def _tags(manifest: Manifest, result: CheckResult) -> dict[str, str | None]:
    return {
        "check": str(manifest.settings.get("check.name")),
        "verdict": result.verdict,
        "validity": "valid",
        "causes": ", ".join(f"{found.blame}: {found.cause}" for found in result.findings),
        "warnings": ", ".join(f"{found.blame}: {found.cause}" for found in result.warnings),
        "exit_code": str(result.exit_code) if result.verdict else None,
        "key": manifest.key,
        "code_sha256": manifest.code.sha256,
        "report_sha256": manifest.code.report_sha256,
        "family": manifest.family,
        "repository": manifest.origin.repository if manifest.origin else None,
        **{f"has.{name}": "true" for name in manifest.properties},
        **{f"{role}_sha256": content_of(files) for role, files in manifest.inputs.items()},
        # Shortened, because a tag holds 8,000 characters and a checkpoint may have hundreds of shards.
        "reads": " ".join(file.sha256[:16] for files in manifest.inputs.values() for file in files),
        "writes": " ".join(file.sha256[:16] for file in manifest.outputs),
        **{f"derived_from.{run_id}": "true" for run_id in manifest.derived_from},
        "mlflow.note.content": f"`` {result.headline.replace('`', '')} ``",
        "mlflow.source.name": "logitproof",
        "mlflow.source.git.commit": manifest.code.git_commit,
    }
