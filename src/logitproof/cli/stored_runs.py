"""The commands that work on stored runs: `runs`, `diff`, `explain`, `invalidate` and `import`."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import Any

from logitproof.ablation.explain import explain
from logitproof.cli.outcome import Outcome, show
from logitproof.errors import InputError
from logitproof.evidence.changes import Stored, changes
from logitproof.evidence.folders import read_folder
from logitproof.evidence.invalidation import invalidate
from logitproof.evidence.manifest import MANIFEST_FILE
from logitproof.evidence.selection import Selection
from logitproof.evidence.store import PARENT_TAG, Store, name_of, state_of
from logitproof.formats.files import sha256_file
from logitproof.locations import user_path, workspace
from logitproof.results.result import CheckResult


def list_runs(selection: Selection, limit: int, as_json: bool) -> int:
    page = limit if selection == Selection() else None
    runs = [_listed(run) for run in islice(selection.runs(Store(workspace()), page), limit)]
    rows = [
        (run["run_id"][:8], run["started"][:16].replace("T", " "), run["name"], run["verdict"] or "", run["state"])
        for run in runs
    ]
    more = "; raise --limit for older ones" if len(runs) == limit else ""
    result = CheckResult(f"{len(runs)} run{'' if len(runs) == 1 else 's'}{more}", details={"runs": runs})
    result.table = [("run", "started (UTC)", "name", "verdict", "state"), *rows] if rows else []
    return show(Outcome(result), as_json)


def diff_runs(first: str, second: str, as_json: bool) -> int:
    with _opened(first) as (_, before, notes), _opened(second) as (_, after, more):
        result = changes(before, after)
    result.summary += notes + more
    return show(Outcome(result), as_json)


def explain_run(name: str, prompt: int, position: int | None, top: int, as_json: bool) -> int:
    with _opened(name) as (folder, (_, swept), notes):
        result = explain(folder, swept, prompt, position, top)
    result.summary += notes
    return show(Outcome(result), as_json)


def invalidate_runs(
    names: Sequence[str],
    selection: Selection,
    reason: str | None,
    replacement: str | None,
    dry_run: bool,
    as_json: bool,
) -> int:
    if bool(names) == (selection != Selection()):
        raise InputError("name runs, or select them with --code, --model, --family, --check or --property; not both")
    store = Store(workspace())
    chosen = [store.run(name) for name in names] or [
        run for run in selection.runs(store) if run.data.tags.get("check") not in ("invalidate", "grid")
    ]
    if not chosen:
        raise InputError("no run matches the selection")
    if any(run.data.tags.get("check") == "invalidate" for run in chosen):
        raise InputError("the record of an invalidation cannot be withdrawn")
    if reason is None:
        reason = "no reason given" if dry_run else chosen[0].data.tags.get("invalidated", "") if replacement else ""
    successor = None if replacement is None else store.run(replacement)
    return show(Outcome(*invalidate(store, chosen, reason, successor, dry_run)), as_json)


def import_folder(name: str, as_json: bool) -> int:
    """Logs a result's folder. One that was logged before keeps its run, so a withdrawn result cannot come back."""
    folder, store = user_path(name), Store(workspace())
    _, result = read_folder(folder)
    same = store.search({"manifest_sha256": sha256_file(folder / MANIFEST_FILE)})
    known = next((run for run in same if run.info.status == "FINISHED"), None)
    result.summary += _withdrawal(known) if known else []
    run_id = known.info.run_id if known else store.log(folder)
    show(Outcome(result, run_id, known is not None, store.withdrawn_inputs(run_id)), as_json)
    return 0


@contextmanager
def _opened(name: str) -> Iterator[tuple[Path, Stored, list[str]]]:
    """Opens a result's folder or a stored run, and adds a note if the run was withdrawn."""
    if user_path(name).is_dir():
        yield user_path(name), read_folder(user_path(name)), []
        return
    store = Store(workspace())
    run = store.run(name)
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder), store.fetch(run, Path(folder)), _withdrawal(run)


def _withdrawal(run: Any) -> list[str]:
    reason = run.data.tags.get("invalidated", "deleted in MLflow")
    return [f"Run {run.info.run_id} was invalidated: {reason}"] if state_of(run) == "invalidated" else []


def _listed(run: Any) -> dict[str, Any]:
    tags = run.data.tags
    return {
        "run_id": run.info.run_id,
        "name": name_of(run),
        "started": datetime.fromtimestamp(run.info.start_time / 1000, UTC).isoformat(),
        "state": state_of(run),
        "model": run.data.params.get("model.name"),
        **{key: tags.get(key) for key in ("check", "verdict", "family", "model_sha256", "code_sha256")},
        "parent": tags.get(PARENT_TAG),
        "reason": tags.get("invalidated"),
        "replacement": tags.get("invalidated.replacement"),
    }
