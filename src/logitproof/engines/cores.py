"""How many threads are worth starting."""

import os

import psutil


def usable_cores() -> int:
    """Physical cores, within this process's affinity. Numeric kernels gain nothing from sibling threads."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)
