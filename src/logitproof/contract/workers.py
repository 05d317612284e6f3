"""Spreads the contract's long checks over the cores."""

import multiprocessing
import signal
from concurrent.futures import ProcessPoolExecutor

from threadpoolctl import threadpool_limits

from logitproof.engines.cores import usable_cores


def worker_pool(jobs: int) -> ProcessPoolExecutor:
    """Returns a process for each core, or for each job if there are fewer. Each computes with one thread."""
    return ProcessPoolExecutor(max(1, min(usable_cores(), jobs)), multiprocessing.get_context("spawn"), _start_worker)


def _start_worker() -> None:
    # Ctrl-C is for the parent to report.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    import torch

    torch.set_num_threads(1)
    threadpool_limits(1)
