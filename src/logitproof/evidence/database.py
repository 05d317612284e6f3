"""Opens the MLflow store: the workspace's `mlruns/`, or the one that `MLFLOW_TRACKING_URI` names."""

import logging
import os
import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from filelock import FileLock

from logitproof.errors import InputError, LogitproofError
from logitproof.formats.files import replacing

EXPERIMENT = "logitproof"
DATABASE = Path("mlruns") / "mlflow.db"
FORMAT_TAG, FORMAT_VERSION = "logitproof.format_version", "1"
# Without the first, the UI opens on its pages for language-model traces.
_EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development", FORMAT_TAG: FORMAT_VERSION}

# MLflow reads these when it is imported, and would otherwise call home.
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["MLFLOW_MODEL_CATALOG_URI"] = ""
os.environ["MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR"] = "false"
# Its own seven tries wait four minutes for a server that is not there.
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")


def database_uri(path: Path) -> str:
    return f"sqlite:///{quote(path.as_posix(), safe='/:')}"


def tracking_uri() -> str | None:
    return os.environ.get("MLFLOW_TRACKING_URI") or None


@contextmanager
def store_errors(workspace: Path, doing: str) -> Iterator[None]:
    try:
        yield
    except LogitproofError:
        raise
    except Exception as error:  # MLflow's own, SQLAlchemy's, Alembic's or the system's.
        # The address is not repeated, as it may hold a password.
        place = "the store of MLFLOW_TRACKING_URI" if tracking_uri() else workspace / DATABASE
        cause: BaseException | None = error
        while cause and not isinstance(cause, sqlite3.Error):
            cause = cause.__cause__ or cause.__context__
        reason = (str(cause or error).strip().splitlines() or [repr(error)])[0]
        raise InputError(f"{place}: MLflow cannot {doing}: {re.sub(r'//[^/@ ]*@', '//', reason)[:400]}") from error


def open_store(workspace: Path) -> Any:
    """Returns an MlflowClient, and creates the store and our experiment if they are absent."""
    from mlflow import MlflowClient
    from mlflow.exceptions import MlflowException

    # They log what they then raise, with its traceback.
    for name in ("mlflow", "sqlalchemy", "urllib3"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    with store_errors(workspace, "open it"):
        client = MlflowClient(tracking_uri() or database_uri(_local_database(workspace)))
        if (experiment := client.get_experiment_by_name(EXPERIMENT)) is None:
            # Another process may be doing the same.
            with suppress(MlflowException):
                client.create_experiment(EXPERIMENT, tags=_EXPERIMENT_TAGS)
            experiment = client.get_experiment_by_name(EXPERIMENT)
        if (version := experiment.tags.get(FORMAT_TAG, FORMAT_VERSION)) != FORMAT_VERSION:
            raise InputError(f"the store has format {version!r}, and this version reads {FORMAT_VERSION}; upgrade")
    return client


def may_have_key(workspace: Path, key: str) -> bool:
    """Returns False only if no run has this replay key. It reads the local database without MLflow."""
    if tracking_uri():
        return True
    address = f"{(workspace / DATABASE).absolute().as_uri()}?mode=ro"
    with suppress(sqlite3.Error), closing(sqlite3.connect(address, uri=True)) as connection:
        return bool(connection.execute("SELECT 1 FROM tags WHERE key = 'key' AND value = ?", [key]).fetchone())
    return True


def _local_database(workspace: Path) -> Path:
    database = workspace / DATABASE
    database.parent.mkdir(parents=True, exist_ok=True)
    artifacts = (database.parent / "artifacts").as_uri()
    # Processes that create it at once ruin it, and so does one that is killed half way.
    with FileLock(database.with_suffix(".lock")):
        if not database.exists():
            with replacing(database) as scratch:
                _create(scratch, artifacts)
        # Where plain `mlflow ui` looks.
        with suppress(OSError):
            (workspace / DATABASE.name).symlink_to(DATABASE)
        _follow_a_move(database, artifacts)
    return database


def _create(database: Path, artifacts: str) -> None:
    from mlflow.entities import ExperimentTag
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    store = SqlAlchemyStore(database_uri(database), artifacts)
    store.create_experiment(EXPERIMENT, tags=[ExperimentTag(*tag) for tag in _EXPERIMENT_TAGS.items()])
    store.engine.dispose()


def _follow_a_move(database: Path, artifacts: str) -> None:
    """Rewrites the artifacts' absolute paths after the workspace has moved. MLflow has no call for that."""
    with closing(sqlite3.connect(database, timeout=60)) as connection, connection:
        query = "SELECT experiment_id, artifact_location FROM experiments WHERE name = ?"
        for number, old in connection.execute(query, [EXPERIMENT]).fetchall():
            if unquote(old) != unquote(new := f"{artifacts}/{number}"):
                values = {"number": number, "new": new}
                connection.execute(
                    "UPDATE experiments SET artifact_location = :new WHERE experiment_id = :number", values
                )
                connection.execute(
                    "UPDATE runs SET artifact_uri = :new || '/' || run_uuid || '/artifacts' "
                    "WHERE experiment_id = :number",
                    values,
                )
