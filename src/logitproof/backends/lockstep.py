"""Runs two backends side by side, so that neither's trace is ever held whole."""

from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import Queue
from threading import Event

from threadpoolctl import threadpool_limits

from logitproof.backends.base import Backend
from logitproof.backends.cores import usable_cores
from logitproof.formats.stored import Array

Meet = Callable[[str, Array, Array], Array]
"""Sees a tap of the reference and of the other, and returns what the reference goes on with."""


class _Abandoned(Exception):
    pass


def lockstep(reference: Backend, other: Backend, token_ids: Sequence[int], taps: Collection[str], meet: Meet) -> None:
    """An exception on either side stops both, and is raised here."""
    handed: Queue[tuple[str, Array] | None] = Queue(maxsize=4)
    abandoned = Event()
    early: dict[str, Array] = {}
    finished = False

    def hand_over(tap: str, value: Array) -> Array:
        if abandoned.is_set():
            raise _Abandoned
        handed.put((tap, value))
        return value

    def run_other() -> None:
        try:
            other.forward(token_ids, hand_over, taps)
        finally:
            handed.put(None)

    def receive() -> None:
        nonlocal finished
        item = handed.get()
        if item is None:
            finished = True
        else:
            early[item[0]] = item[1]

    def visit(tap: str, value: Array) -> Array:
        # Engines order a block's steps in their own way.
        while tap not in early and not finished:
            receive()
        if tap not in early:
            running.result()
        return meet(tap, value, early.pop(tap))

    # Both sides compute at once, and BLAS threads without a core of their own only get in the way.
    with threadpool_limits(max(1, usable_cores() // 2), "blas"), ThreadPoolExecutor(max_workers=1) as pool:
        running = pool.submit(run_other)
        try:
            reference.forward(token_ids, visit, taps)
        finally:
            abandoned.set()
            while not finished:
                receive()
    running.result()
