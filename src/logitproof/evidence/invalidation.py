"""Withdraws runs on record. A withdrawn run keeps all that it had, and its name and tags say that it is withdrawn."""

import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from logitproof.errors import InputError
from logitproof.evidence.changes import changes
from logitproof.evidence.database import store_errors
from logitproof.evidence.jobs import Job
from logitproof.evidence.runs import record
from logitproof.evidence.store import WITHDRAWN, Store, name_of, state_of
from logitproof.formats.files import read_json_object
from logitproof.locations import enclosing_project
from logitproof.results.result import CheckResult

MAX_REASON = 2000
_HASHES = ("key", "manifest_sha256", "code_sha256", "model_sha256")
_NOT_RESULTS = ("invalidate", "grid")


def invalidate(
    store: Store, chosen: Sequence[Any], reason: str, replacement: Any = None, dry_run: bool = False
) -> tuple[CheckResult, str | None]:
    """Withdraws runs, and returns a report and its run, if any. A rerun completes one that was cut off."""
    if not 0 < len(reason.strip()) <= MAX_REASON:
        raise InputError(f"a reason is needed, of at most {MAX_REASON:,} characters")
    everything = list(store.search())
    affected = _with_derived([run for run in chosen if run.data.tags.get("check") not in _NOT_RESULTS], everything)
    if any(run.data.tags.get("check") == "grid" for run in chosen):
        grids = {run.info.run_id for run in chosen}
        jobs = [run for run in everything if run.data.tags.get("mlflow.parentRunId") in grids]
        affected = _with_derived(jobs, everything) | affected
    receipts, now = list(_receipts(store.workspace, affected)), datetime.now(UTC)
    fresh = [run for run, _ in affected.values() if "invalidated" not in run.data.tags]
    result = _compared(store, chosen, replacement, affected) if replacement else CheckResult()
    verb = "would withdraw" if dry_run else "withdrew"
    result.headline = f"{verb} {len(fresh)} run{'' if len(fresh) == 1 else 's'}: {reason}"
    entries = [
        {"run_id": run_id, "name": name_of(run), "derived_from": origin, "already": "invalidated" in run.data.tags}
        | {key: run.data.tags.get(key) for key in _HASHES}
        for run_id, (run, origin) in affected.items()
    ]
    result.summary = [*map(_described, entries), *result.summary]
    result.summary += [f"{'Would delete' if dry_run else 'Deleted'} the receipt {path.name}." for path in receipts]
    replacement_id = replacement and replacement.info.run_id
    result.metrics = {"withdrawn": len(fresh)}
    result.details |= {"reason": reason, "time": now.isoformat(), "replacement": replacement_id, "dry_run": dry_run}
    result.details["invalidated"] = entries
    if dry_run:
        return result, None

    record_id = None
    if fresh or replacement:
        with tempfile.TemporaryDirectory() as folder:
            record(
                Job("invalidate", "logitproof invalidate", {"check.name": "invalidate"}), lambda: result, Path(folder)
            )
            record_id = store.log(Path(folder))
    moment = {"time": now.isoformat(), "time_ms": str(int(now.timestamp() * 1000)), "record": record_id}
    for run in fresh:
        facts = moment | {"derived_from": affected[run.info.run_id][1]}
        _tag(store, run, {"invalidated": reason, "validity": "invalid"} | _prefixed(facts))
    for run, _ in affected.values():
        _tag(store, run, {"mlflow.runName": (WITHDRAWN + name_of(run))[:250]})
    if replacement:
        _tag(store, chosen[0], _prefixed({"replacement": replacement_id, "comparison": record_id}))
        _tag(store, replacement, {f"replaces.{chosen[0].info.run_id}": "true"})
    for path in receipts:
        path.unlink(missing_ok=True)
    return result, record_id


def _with_derived(roots: Sequence[Any], everything: Sequence[Any]) -> dict[str, tuple[Any, str | None]]:
    """Finds all runs that sum up a root or read its outputs, at any remove, each with the run that it derives from."""
    users = defaultdict(list)
    for run in everything:
        named = [key.removeprefix("derived_from.") for key in run.data.tags if key.startswith("derived_from.")]
        for source in (*run.data.tags.get("reads", "").split(), *named):
            users[source].append(run)
    found: dict[str, tuple[Any, str | None]] = {run.info.run_id: (run, None) for run in roots}
    pending = list(roots)
    while pending:
        origin = pending.pop()
        # Once it was withdrawn, the same bytes can only have come from a run that made them again.
        until = int(origin.data.tags.get("invalidated.time_ms", 2**62))
        readers = [run for each in origin.data.tags.get("writes", "").split() for run in users[each]]
        for run in (*users[origin.info.run_id], *(run for run in readers if run.info.start_time < until)):
            if run.info.run_id not in found:
                found[run.info.run_id] = run, origin.info.run_id
                pending.append(run)
    return found


def _compared(store: Store, chosen: Sequence[Any], replacement: Any, affected: Collection[str]) -> CheckResult:
    if len(chosen) != 1:
        raise InputError(f"a replacement is for one run, and {len(chosen)} were chosen")
    if replacement.info.run_id in affected or state_of(replacement) != "valid":
        raise InputError("the replacement must be a finished run that is not itself withdrawn")
    if replacement.data.tags.get("check") != chosen[0].data.tags.get("check"):
        raise InputError("the replacement must be a run of the same check")
    with tempfile.TemporaryDirectory() as old, tempfile.TemporaryDirectory() as new:
        return changes(store.fetch(chosen[0], Path(old)), store.fetch(replacement, Path(new)))


def _receipts(workspace: Path, run_ids: Collection[str]) -> Iterator[Path]:
    """Yields the receipts of these runs. DVC cannot see MLflow, but it reruns a stage whose receipt is gone."""
    for root in {workspace, enclosing_project() or workspace}:
        for path in sorted((root / "results" / "checks").glob("*.json")):
            with suppress(InputError):
                if str(read_json_object(path).get("run_id")) in run_ids:
                    yield path


def _described(entry: dict[str, Any]) -> str:
    origin = f", derived from {entry['derived_from'][:8]}" if entry["derived_from"] else ""
    return f"{entry['run_id']} {entry['name']}{origin}{' (withdrawn before)' if entry['already'] else ''}"


def _prefixed(facts: dict[str, Any]) -> dict[str, str]:
    return {f"invalidated.{key}": value for key, value in facts.items() if value}


def _tag(store: Store, run: Any, tags: dict[str, str]) -> None:
    from mlflow.entities import RunTag

    # One that was deleted in the UI takes no tags, and already counts for nothing.
    if run.info.lifecycle_stage == "active":
        with store_errors(store.workspace, "tag the run"):
            store.client.log_batch(run.info.run_id, tags=[RunTag(*tag) for tag in tags.items()])
