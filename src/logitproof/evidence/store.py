"""The MLflow store in a workspace's `mlruns/`."""

import logging
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import quote

from filelock import FileLock

from logitproof.errors import InputError
from logitproof.evidence.identity import identify_code
from logitproof.evidence.manifest import Manifest, read_manifest
from logitproof.evidence.runs import RESULT_FILE
from logitproof.formats.files import read_json_object, replacing

EXPERIMENT = "logitproof"
DATABASE = Path("mlruns") / "mlflow.db"

# MLflow reads these when it is imported, and would otherwise call home.
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["MLFLOW_MODEL_CATALOG_URI"] = ""


def database_uri(path: Path) -> str:
    return f"sqlite:///{quote(str(path))}"


def open_store(workspace: Path) -> Any:
    """An MlflowClient, on a database that is created if need be."""
    from mlflow import MlflowClient

    logging.getLogger("mlflow").setLevel(logging.WARNING)
    database = workspace / DATABASE
    database.parent.mkdir(parents=True, exist_ok=True)
    # Processes that create it at once ruin it, and so does one that is killed half way.
    with FileLock(database.with_suffix(".lock")):
        if not database.exists():
            with replacing(database) as scratch:
                _create(scratch, database.parent / "artifacts")
            # Where plain `mlflow ui` looks.
            with suppress(FileExistsError):
                (workspace / DATABASE.name).symlink_to(DATABASE)
    try:
        return MlflowClient(database_uri(database))
    except Exception as error:  # MLflow's own, SQLAlchemy's or Alembic's.
        raise InputError(f"{database}: MLflow cannot open it: {str(error).splitlines()[0]}") from error


def log_folder(workspace: Path, folder: Path) -> str:
    """Logs a result's folder as one run, and returns its id. The run is FINISHED only when all of it is in."""
    from mlflow.entities import Metric, Param

    manifest = read_manifest(folder)
    result = read_json_object(folder / RESULT_FILE)
    client = open_store(workspace)
    started, finished = (int(moment.timestamp() * 1000) for moment in (manifest.started, manifest.finished))
    experiment = client.get_experiment_by_name(EXPERIMENT).experiment_id
    run_id = str(client.create_run(experiment, started, _tags(manifest, result), manifest.name).info.run_id)
    series = {key: [value] for key, value in result["metrics"].items()} | result["layer_metrics"]
    metrics = [
        Metric(key, float("nan") if value is None else value, finished, step)
        for key, values in series.items()
        for step, value in enumerate(values)
    ]
    client.log_batch(run_id, metrics, [Param(key, str(value)) for key, value in manifest.settings.items()])
    client.log_artifacts(run_id, str(folder))
    client.set_terminated(run_id, end_time=finished)
    return run_id


@dataclass(frozen=True)
class Standing:
    """What a logged run counts for now."""

    run_id: str | None
    verdict: str
    """The run's own, or why it has none: missing, unfinished, invalidated or outdated."""
    check: str | None = None


def standings(workspace: Path, run_ids: Sequence[str | None]) -> list[Standing]:
    from mlflow.exceptions import MlflowException

    client, code = open_store(workspace), identify_code().sha256

    def standing(run_id: str | None) -> Standing:
        try:
            run = client.get_run(run_id or "")
        except MlflowException:
            return Standing(run_id, "missing")
        tags = run.data.tags
        if run.info.lifecycle_stage != "active" or "invalidated" in tags:
            verdict = "invalidated"
        elif run.info.status != "FINISHED":
            verdict = "unfinished"
        else:
            verdict = tags.get("verdict", "missing") if tags.get("code_sha256") == code else "outdated"
        return Standing(run_id, verdict, run.data.params.get("check.name"))

    return [standing(run_id) for run_id in run_ids]


def serve_ui(workspace: Path, port: int) -> NoReturn:
    """Becomes MLflow's UI, on loopback."""
    open_store(workspace)
    command = [
        sys.executable,
        "-m",
        "mlflow",
        "ui",
        "--backend-store-uri",
        database_uri(workspace / DATABASE),
    ]
    os.chdir(workspace)
    os.execv(sys.executable, [*command, "--host", "127.0.0.1", "--port", str(port), "--workers", "1"])


def _create(database: Path, artifacts: Path) -> None:
    from mlflow.entities import ExperimentTag
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    store = SqlAlchemyStore(database_uri(database), artifacts.as_uri())
    # Without this tag, the UI opens on its pages for language-model traces.
    store.create_experiment(EXPERIMENT, tags=[ExperimentTag("mlflow.experimentKind", "custom_model_development")])
    store.engine.dispose()


def _tags(manifest: Manifest, result: dict[str, Any]) -> dict[str, str]:
    causes = ", ".join(f"{found['blame']}: {found['cause']}" for found in result.get("findings", []))
    tags = {
        "verdict": result.get("verdict"),
        "causes": causes,
        "code_sha256": manifest.code.sha256,
        "mlflow.note.content": result["headline"] if "verdict" in result else None,
        "mlflow.source.name": "logitproof",
        "mlflow.source.git.commit": manifest.code.git_commit,
    }
    return {key: value for key, value in tags.items() if value}
