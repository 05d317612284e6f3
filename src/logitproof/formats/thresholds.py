"""Reads the thresholds that decide a verdict. No flag or override changes one."""

from functools import cache

from logitproof.formats.conf import read_conf


@cache
def thresholds() -> dict[str, float]:
    """Returns all of `conf/tolerance/thresholds.yaml`, under names such as `steps.router_tie`."""
    sections = read_conf("tolerance", "thresholds")
    return {f"{section}.{key}": value for section, values in sections.items() for key, value in values.items()}


def threshold(name: str) -> float:
    return thresholds()[name]
