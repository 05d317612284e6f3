"""Reads the limits and thresholds that decide a verdict. No flag or override changes one."""

from functools import cache
from typing import Any

from logitproof.formats.conf import conf_files, read_conf


@cache
def tolerance_file(name: str) -> dict[str, Any]:
    return read_conf("tolerance", name)


def all_tolerances() -> dict[str, dict[str, Any]]:
    """Returns every file of `conf/tolerance/`, by its name."""
    return {name: tolerance_file(name) for name in sorted(conf_files("tolerance"))}


def threshold(name: str) -> float:
    """Returns a value of `thresholds.yaml`, whose name has the form `section.key`."""
    section, key = name.split(".")
    value: float = tolerance_file("thresholds")[section][key]
    return value
