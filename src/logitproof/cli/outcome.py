"""Replays or runs one job, logs it and prints it."""

import shutil
import sys
import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from logitproof.cli.exit_codes import BAD_INPUT
from logitproof.cli.mlflow_process import mlflow_process
from logitproof.errors import InputError
from logitproof.evidence.database import may_have_key
from logitproof.evidence.file_runs import log_file_runs
from logitproof.evidence.grids import adopt
from logitproof.evidence.jobs import Job
from logitproof.evidence.replay import Replayer
from logitproof.evidence.runs import Identity, Replay, UnwrittenCopyError, identify, perform, record
from logitproof.evidence.settings import Settings
from logitproof.evidence.store import Store
from logitproof.formats.files import to_json, write_json
from logitproof.locations import workspace
from logitproof.report.printable import printable
from logitproof.report.terminal import render
from logitproof.results.result import CheckResult


@dataclass(frozen=True)
class Outcome:
    result: CheckResult
    run_id: str | None = None
    replayed: bool = False
    withdrawn_inputs: list[dict[str, str]] = field(default_factory=list)
    error: str | None = None
    """This went wrong after the result was whole."""

    def as_dict(self) -> dict[str, Any]:
        logged = {"run_id": self.run_id, "replayed": self.replayed} if self.run_id else {}
        withdrawn = {"withdrawn_inputs": self.withdrawn_inputs} if self.withdrawn_inputs else {}
        return self.result.as_dict() | logged | withdrawn | ({"error": self.error} if self.error else {})


def run_logged(settings: Settings, parent: str | None = None) -> Outcome:
    by_file = settings.check.name == "quality"
    return _logged(lambda folder, replay: perform(settings, folder, replay), settings.replay, parent, by_file=by_file)


def log_job(job: Job, run: Callable[[], CheckResult], replay: bool = True) -> Outcome:
    """Replays or runs a job that has no model of its own, and logs it."""

    def fill(folder: Path, replayer: Replay | None) -> CheckResult:
        identity = identify(job)
        return (replayer and replayer(identity, [], folder, False)) or record(job, run, folder, identity)

    return _logged(fill, replay, None)


def _logged(
    fill: Callable[[Path, Replay | None], CheckResult], replay: bool, parent: str | None, *, by_file: bool = False
) -> Outcome:
    """With `by_file`, each file of the result also gets a run of its own."""
    store = Store(workspace())
    replayed: Outcome | None = None
    with redirect_stdout(sys.stderr), mlflow_process() as call, tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)

        def look_up(identity: Identity, outputs: list[Path], folder: Path, page: bool) -> CheckResult | None:
            nonlocal replayed
            if identity.key and may_have_key(store.workspace, identity.key):
                replayed = call(_replay, store, identity, outputs, folder, page, parent)
            return replayed.result if replayed else None

        try:
            result, problem = fill(folder, look_up if replay else None), None
        except UnwrittenCopyError as error:
            result, problem = error.result, f"{error}. The run has the report; the same command will replay it"
        if replayed:
            return replace(replayed, error=problem)
        try:
            run_id = call(store.log, folder, result.outputs, parent)
        except InputError as error:
            kept = folder.rename(folder.with_name(f"logitproof-{folder.name}"))
            raise InputError(f"{error}. The result is kept; log it later with `logitproof import {kept}`") from error
        if by_file:
            call(log_file_runs, store, run_id)
        return Outcome(result, run_id, withdrawn_inputs=call(store.withdrawn_inputs, run_id), error=problem)


def _replay(
    store: Store, identity: Identity, outputs: list[Path], folder: Path, page: bool, parent: str | None
) -> Outcome | None:
    replayer = Replayer(store)
    if (result := replayer(identity, outputs, folder, page)) is None:
        return None
    if parent:
        adopt(store, replayer.run, parent)
    run_id = replayer.run.info.run_id
    return Outcome(result, run_id, replayed=True, withdrawn_inputs=store.withdrawn_inputs(run_id))


def show(outcome: Outcome, as_json: bool = False, *, verbose: bool = True) -> int:
    """Prints the result and returns its exit code."""
    if as_json:
        print(to_json(outcome.as_dict()))
    else:
        print(render(outcome.result, min(shutil.get_terminal_size((100, 24)).columns, 100), verbose))
        for run in outcome.withdrawn_inputs:
            source = f"run {run['run_id']} ({run['name']})"
            print("\n" + printable(f"warning: an input comes from {source}, which was withdrawn: {run['reason']}"))
        if outcome.run_id:
            note = " (replayed; --no-replay computes it again)" if outcome.replayed else ""
            print(f"\nrun {outcome.run_id}{note}")
    if outcome.error:
        print(f"error: {printable(outcome.error)}", file=sys.stderr)
    return BAD_INPUT if outcome.error else outcome.result.exit_code


def report(outcome: Outcome, receipt: str | None) -> int:
    """Prints the result of a Hydra job, writes its receipt if it has one, and returns its exit code."""
    code = show(outcome)
    if receipt is None or outcome.error:
        return code
    # DVC stops at a stage that fails, so the verdict is left for the last stage to judge.
    values = outcome.as_dict()
    write_json(Path(receipt), {key: values.get(key) for key in ("run_id", "verdict", "headline", "metrics")})
    return 0
