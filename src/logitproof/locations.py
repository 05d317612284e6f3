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


def user_path(name: str) -> Path:
    """Path.expanduser() would raise on a name that merely starts with a tilde."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def workspace() -> Path:
    """The folder that holds `mlruns/` and fetched models."""
    if home := os.environ.get("LOGITPROOF_HOME"):
        return user_path(home).resolve()
    for folder in (Path.cwd(), *Path.cwd().parents):
        if (folder / WORKSPACE_MARKER).is_file():
            return folder
    return platformdirs.user_data_path("logitproof")


def conf_names(group: str) -> list[str]:
    return sorted(path.stem for path in (CONF / group).glob("*.yaml"))


def require_conf(group: str, name: str) -> str:
    if name not in conf_names(group):
        raise InputError(f"unknown {group} {name!r}; choose one of {', '.join(conf_names(group))}")
    return name


def read_conf(group: str, name: str) -> dict[str, Any]:
    """One file of `conf/`, read without Hydra."""
    return dict(yaml.safe_load((CONF / group / f"{require_conf(group, name)}.yaml").read_bytes()))
