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
PROJECT_TEMPLATE = _SHIPPED / "data" / "project"


def user_path(name: str) -> Path:
    """Path.expanduser() would raise on a name that merely starts with a tilde."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def workspace() -> Path:
    """The folder that holds `mlruns/` and fetched models."""
    if home := os.environ.get("LOGITPROOF_HOME"):
        return user_path(home).resolve()
    return enclosing_project() or platformdirs.user_data_path("logitproof")


def enclosing_project() -> Path | None:
    return next((each for each in (Path.cwd(), *Path.cwd().parents) if (each / WORKSPACE_MARKER).is_file()), None)


def cache_folder() -> Path:
    """Also for files too large for the system's temporary folder, which is often held in memory."""
    (cache := workspace() / "cache").mkdir(parents=True, exist_ok=True)
    return cache
