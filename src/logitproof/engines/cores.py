"""Decides how many threads are worth starting, and how they share the cores."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
from threadpoolctl import threadpool_limits

# Beyond this, threads mostly wait for the interpreter's lock.
_MOST_WORKERS = 4


def usable_cores() -> int:
    """Counts the physical cores that this process may use. Numeric kernels gain nothing from sibling threads."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


@contextmanager
def side_by_side() -> Iterator[ThreadPoolExecutor]:
    """Yields threads that share the cores between them. NumPy's arithmetic other than products takes only one core."""
    workers = max(2, min(usable_cores(), _MOST_WORKERS))
    with threadpool_limits(max(1, usable_cores() // workers), "blas"), ThreadPoolExecutor(workers) as pool:
        try:
            yield pool
        finally:
            pool.shutdown(cancel_futures=True)
