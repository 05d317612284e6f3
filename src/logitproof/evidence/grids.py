"""The parent run of a multirun, and its table. One command line always has one parent, which a rerun completes."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from logitproof.evidence.database import store_errors
from logitproof.evidence.store import PARENT_TAG, Store, name_of
from logitproof.formats.files import sha256_text, to_json
from logitproof.report.markdown import render_markdown
from logitproof.report.printable import printable, table
from logitproof.results.result import EXIT_CODES, CheckResult

_LONGEST_NAME, _LONGEST_DESCRIPTION = 250, 5000


@dataclass(frozen=True)
class GridJob:
    number: int
    settings: dict[str, str]
    """The overrides that Hydra gave the job."""
    exit_code: int
    verdict: str
    """This is the run's verdict, `done` if it judges nothing, or else `error` or `unfinished`."""
    run_id: str | None = None
    figures: dict[str, float | None] = field(default_factory=dict)


def open_grid(store: Store, overrides: Sequence[str]) -> str:
    """Returns the parent's id. How the jobs are launched is no part of a grid."""
    words = sorted(word for word in overrides if "=" in word and not word.lstrip("+~").startswith("hydra"))
    tags = {"check": "grid", "grid": sha256_text(shlex.join(words))}
    if known := next((run for run in store.search(tags) if run.info.lifecycle_stage == "active"), None):
        return str(known.info.run_id)
    with store_errors(store.workspace, "log the grid"):
        name = _shown(f"grid {' '.join(words)}")[:_LONGEST_NAME]
        return str(store.client.create_run(store.experiment, tags=tags, run_name=name).info.run_id)


def adopt(store: Store, run: Any, parent: str) -> None:
    """Puts a replayed run under `parent`, unless it has a parent already."""
    if PARENT_TAG not in run.data.tags:
        with store_errors(store.workspace, "tag the run"):
            store.client.set_tag(run.info.run_id, PARENT_TAG, parent)


def close_grid(store: Store, parent: str, jobs: Sequence[GridJob], ended: bool) -> str:
    """Keeps the table of the jobs in the parent run, and returns it. `ended` says that Hydra ran them all."""
    keys = dict.fromkeys(key for job in jobs for key in job.settings)
    varied = [key for key in keys if len({job.settings.get(key) for job in jobs}) > 1]
    records = [_record(job, varied, jobs) for job in jobs]
    rows = [("job", *varied, "verdict", "figure", "value", "run"), *map(_cells, records)]
    markdown = render_markdown(CheckResult(table=rows))
    with store_errors(store.workspace, "log the grid"):
        _name_apart(store, parent, records)
        store.client.log_text(parent, table(rows) + "\n", "jobs.txt")
        store.client.log_text(parent, to_json(records, indent=2) + "\n", "jobs.json")
        description = markdown if len(markdown) <= _LONGEST_DESCRIPTION else "The table of the jobs is in jobs.txt."
        store.client.set_tag(parent, "mlflow.note.content", description)
        is_whole = ended and all(job.exit_code in EXIT_CODES.values() for job in jobs)
        store.client.set_terminated(parent, "FINISHED" if is_whole else "FAILED")
    return table(rows)


def _record(job: GridJob, varied: Sequence[str], jobs: Sequence[GridJob]) -> dict[str, Any]:
    """A job's main figure is its first that differs within the grid: a file's KL says nothing in a grid of engines."""
    differing = (key for key in job.figures if len({each.figures[key] for each in jobs if key in each.figures}) > 1)
    figure = next(differing, next(iter(job.figures), None))
    settings = {key: _shown(job.settings.get(key, "")) for key in varied}
    return asdict(job) | {"settings": settings, "figure": figure}


def _cells(record: dict[str, Any]) -> tuple[str, ...]:
    value = record["figures"].get(record["figure"], "")
    shown = "not finite" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
    outcome = record["verdict"], record["figure"] or "", shown, (record["run_id"] or "")[:8]
    return str(record["number"]), *record["settings"].values(), *outcome


def _name_apart(store: Store, parent: str, records: Sequence[dict[str, Any]]) -> None:
    """Adds the settings that varied to the names of the parent's runs, if two of them would otherwise be alike."""
    endings = {
        record["run_id"]: " (" + ", ".join(f"{key}={value[-60:]}" for key, value in record["settings"].items()) + ")"
        for record in reversed(records)
        if record["run_id"]
    }
    runs = {run_id: run for run_id in endings if (run := store.run(run_id)).data.tags.get(PARENT_TAG) == parent}
    if len({name_of(run).removesuffix(endings[run_id]) for run_id, run in runs.items()}) < len(runs):
        for run_id, run in runs.items():
            name = run.info.run_name.removesuffix(endings[run_id]) + endings[run_id]
            store.client.update_run(run_id, name=name[:_LONGEST_NAME])


def _shown(override: str) -> str:
    """Leaves out the password that a server's address may hold."""
    return printable(re.sub(r"://[^/@ ]*@", "://", override))
