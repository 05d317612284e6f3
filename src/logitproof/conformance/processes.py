"""Spreads a kit's models over the cores. Judging a small model is mostly Python's work, so threads would not help."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from threadpoolctl import threadpool_limits

from logitproof.engines.cores import usable_cores
from logitproof.errors import InputError

_Job = TypeVar("_Job")
_Done = TypeVar("_Done")
# Each process may hold a context on the same GPU.
_MOST_PROCESSES = 4


@contextmanager
def in_processes(work: Callable[[_Job], _Done], jobs: Sequence[_Job]) -> Iterator[Iterator[_Done]]:
    """Yields the results in order. Where forking is not safe, the work is done in this process."""
    count = min(usable_cores(), len(jobs), _MOST_PROCESSES)
    # Any other way to start a process would run the caller's script again.
    if count < 2 or sys.platform != "linux" or threading.active_count() > 1 or "torch" in sys.modules:
        yield map(work, jobs)
        return
    others = set(multiprocessing.active_children())
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _start)
    try:
        yield pool.map(work, jobs)
    except BrokenProcessPool:
        raise InputError("a process that judged a model was stopped; did memory run out?") from None
    except BaseException:
        # Shutting down would wait for the models that are under way.
        for process in set(multiprocessing.active_children()) - others:
            process.kill()
        raise
    finally:
        pool.shutdown(cancel_futures=True)


def _start() -> None:
    # Progress and Ctrl-C are for the parent to report.
    sys.stderr = Path(os.devnull).open("w", encoding="utf-8")  # noqa: SIM115
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threadpool_limits(1)
