"""The parent run of a multirun. The same command line always has the same one, so a rerun completes it."""

import shlex
from collections.abc import Sequence
from typing import Any

from logitproof.evidence.database import store_errors
from logitproof.evidence.store import PARENT_TAG, Store
from logitproof.formats.files import sha256_text
from logitproof.report.printable import printable


def open_grid(store: Store, overrides: Sequence[str]) -> str:
    """How the jobs are launched is no part of a grid."""
    words = sorted(word for word in overrides if "=" in word and not word.lstrip("+~").startswith("hydra"))
    tags = {"check": "grid", "grid": sha256_text(shlex.join(words))}
    if known := next((run for run in store.search(tags) if run.info.lifecycle_stage == "active"), None):
        return str(known.info.run_id)
    with store_errors(store.workspace, "log the grid"):
        name = printable(f"grid {' '.join(words)}")[:250]
        return str(store.client.create_run(store.experiment, tags=tags, run_name=name).info.run_id)


def adopt(store: Store, run: Any, parent: str) -> None:
    """A replayed run keeps a parent that it has."""
    if PARENT_TAG not in run.data.tags:
        with store_errors(store.workspace, "tag the run"):
            store.client.set_tag(run.info.run_id, PARENT_TAG, parent)


def close_grid(store: Store, run_id: str, whole: bool) -> None:
    with store_errors(store.workspace, "log the grid"):
        store.client.set_terminated(run_id, "FINISHED" if whole else "FAILED")
