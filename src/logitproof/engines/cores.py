"""Decides how many threads are worth starting, and how they share the cores."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

import psutil
from threadpoolctl import threadpool_limits

# Beyond this, threads mostly wait for the interpreter's lock.
_MOST_WORKERS = 4


def usable_cores() -> int:
    """Counts the physical cores that this process may use. Numeric kernels gain nothing from sibling threads."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


def threads_of_a_worker() -> int:
    """Returns how many cores each thread of `side_by_side` may use for its products."""
    return max(1, _counted_cores() // _workers())


def _workers() -> int:
    return max(2, min(_counted_cores(), _MOST_WORKERS))


# Counting takes as long as a small product.
_counted_cores = cache(usable_cores)


@contextmanager
def side_by_side() -> Iterator[ThreadPoolExecutor]:
    """Yields threads that share the cores between them. NumPy's arithmetic other than products takes only one core."""
    with threadpool_limits(threads_of_a_worker(), "blas"), ThreadPoolExecutor(_workers()) as pool:
        try:
            yield pool
        finally:
            pool.shutdown(cancel_futures=True)
