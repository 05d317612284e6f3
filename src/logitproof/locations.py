"""Where settings are read from and where runs are written."""

import os
from pathlib import Path

import platformdirs

WORKSPACE_MARKER = ".logitproof"
PACKAGE = Path(__file__).resolve().parent
CHECKOUT = PACKAGE.parents[1] if (PACKAGE.parents[1] / WORKSPACE_MARKER).is_file() else None

_SHIPPED = CHECKOUT or PACKAGE / "_bundled"
CONF = _SHIPPED / "conf"
PROMPTS = _SHIPPED / "data" / "prompts"
EXAMPLES = _SHIPPED / "examples"
PROJECT_TEMPLATE = _SHIPPED / "data" / "project"


def user_path(name: str) -> Path:
    """Expands `~`. Path.expanduser() would raise on a name that merely starts with a tilde."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def workspace() -> Path:
    """Returns the folder that holds `mlruns/` and `cache/`."""
    if home := os.environ.get("LOGITPROOF_HOME"):
        return user_path(home).resolve()
    return enclosing_project() or platformdirs.user_data_path("logitproof")


def models_home() -> Path:
    """Returns the folder that holds `conf/model/` and `data/models/`. Only an experiment's is not the workspace."""
    return _experiment_copy() or workspace()


def enclosing_project() -> Path | None:
    """Returns the marked folder that the command runs in. An experiment's copy stands for its original."""
    start = Path(os.environ["DVC_ROOT"]) if _experiment_copy() else Path.cwd()
    return next((each for each in (start, *start.parents) if (each / WORKSPACE_MARKER).is_file()), None)


def _experiment_copy() -> Path | None:
    """Returns the copy of a project that `dvc exp run --temp` or `--queue` runs in, and deletes afterwards."""
    original = os.environ.get("DVC_ROOT")
    if not original or not Path(original, WORKSPACE_MARKER).is_file():
        return None
    copies = Path(original, ".dvc", "tmp").resolve()
    folders = (each for each in (Path.cwd(), *Path.cwd().parents) if each.is_relative_to(copies))
    return next((each for each in folders if (each / ".dvc").is_dir()), None)


def cache_folder() -> Path:
    """Returns the workspace's cache. Large scratch files go there too, as /tmp is often held in memory."""
    (cache := workspace() / "cache").mkdir(parents=True, exist_ok=True)
    return cache
