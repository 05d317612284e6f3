"""Where settings are read from and where runs are written."""

import os
from pathlib import Path
from typing import Any

import platformdirs
import yaml

from logitproof.errors import InputError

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


def _conf_files(group: str) -> dict[str, Path]:
    """A workspace may add model profiles, but cannot replace anything that is shipped."""
    roots = [workspace() / "conf", CONF] if group == "model" else [CONF]
    return {path.stem: path for root in roots for path in (root / group).glob("*.yaml")}


def conf_names(group: str) -> list[str]:
    return sorted(_conf_files(group))


def require_conf(group: str, name: str) -> str:
    if name not in conf_names(group):
        raise InputError(f"unknown {group} {name!r}; choose one of {', '.join(conf_names(group))}")
    return name


def read_conf(group: str, name: str) -> dict[str, Any]:
    """One file of `conf/`, read without Hydra."""
    path = _conf_files(group)[require_conf(group, name)]
    try:
        return dict(yaml.safe_load(path.read_bytes()))
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise InputError(f"{path}: not a YAML mapping: {' '.join(str(error).split())}") from error
