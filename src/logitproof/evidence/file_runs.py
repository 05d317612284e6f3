"""Logs each file of a `quality` run as a run of its own beneath it, so that MLflow can sort and plot the files."""

import tempfile
from pathlib import Path
from typing import Any

from logitproof.evidence.database import store_errors
from logitproof.evidence.folders import write_artifacts
from logitproof.evidence.identity import identify_files
from logitproof.evidence.manifest import MANIFEST_FILE, Manifest
from logitproof.evidence.store import Store
from logitproof.formats.files import write_json
from logitproof.report.printable import printable
from logitproof.results.result import CheckResult


def log_file_runs(store: Store, parent: str) -> None:
    """Logs a run for each file. It and the parent derive from each other, so they are withdrawn together."""
    with tempfile.TemporaryDirectory() as folder:
        manifest, result = store.fetch(store.run(parent), Path(folder))
    files = iter(manifest.inputs["files"])
    for row, cells in zip(result.details["files"], result.table[1:], strict=True):
        shards = [next(files)]
        while sum(each.bytes for each in shards) < row["bytes"]:
            shards.append(next(files))
        name = printable(row["name"])
        changes = {
            "name": f"quality {name}",
            "key": None,
            "settings": manifest.settings | {"check.files": [name], "model.type": row["type"].lower()},
            "inputs": {"model": shards, "source": manifest.inputs["model"], "text": manifest.inputs["text"]},
            "derived_from": [parent],
        }
        child = _log(store, manifest.model_copy(update=changes), _result_of(row, [result.table[0], cells]), parent)
        with store_errors(store.workspace, "tag the run"):
            store.client.set_tag(parent, f"derived_from.{child}", "true")


def _result_of(row: dict[str, Any], table: list[tuple[str, ...]]) -> CheckResult:
    metrics = {key: value for key, value in row.items() if isinstance(value, int | float)}
    return CheckResult(
        f"mean KL {dict(zip(*table, strict=True))['Mean KL']}", row.get("verdict"), table=table, metrics=metrics
    )


def _log(store: Store, manifest: Manifest, result: CheckResult, parent: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        artifacts = identify_files(write_artifacts(manifest.name, result, Path(folder)))
        write_json(
            Path(folder, MANIFEST_FILE), manifest.model_copy(update={"artifacts": artifacts}).model_dump(mode="json")
        )
        return store.log(Path(folder), parent=parent)
