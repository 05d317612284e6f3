"""Runs a backend beside whoever reads its taps, so that its trace is never held whole."""

from collections.abc import Callable, Collection, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from queue import Queue
from threading import Event

from threadpoolctl import threadpool_limits

from logitproof.engines.base import Backend
from logitproof.engines.cores import usable_cores
from logitproof.formats.stored import Array

Meet = Callable[[str, Array, Array], Array]
"""Sees a tap of the reference and of the other, and returns what the reference goes on with."""


class _Abandoned(Exception):
    pass


def streamed(
    backend: Backend, token_ids: Sequence[int], taps: Collection[str], ahead: int
) -> Generator[tuple[str, Array]]:
    """The backend's taps, computed up to `ahead` in advance. Closing this stops the backend."""
    handed: Queue[tuple[str, Array] | None] = Queue(maxsize=ahead)
    abandoned = Event()

    def hand_over(tap: str, value: Array) -> Array:
        if abandoned.is_set():
            raise _Abandoned
        handed.put((tap, value))
        return value

    def run() -> None:
        try:
            backend.forward(token_ids, hand_over, taps)
        finally:
            handed.put(None)

    items = iter(handed.get, None)
    # Both sides compute at once, and BLAS threads without a core of their own only get in the way.
    threads = max(1, usable_cores() // 2) if backend.computes_here else None
    with threadpool_limits(threads, "blas"), ThreadPoolExecutor(max_workers=1) as pool:
        running = pool.submit(run)
        try:
            yield from items
        finally:
            abandoned.set()
            for _ in items:
                pass
    running.result()


def lockstep(reference: Backend, other: Backend, token_ids: Sequence[int], taps: Collection[str], meet: Meet) -> None:
    """An exception on either side stops both, and is raised here."""
    early: dict[str, Array] = {}

    def visit(tap: str, value: Array) -> Array:
        # Engines order a block's steps in their own way.
        while tap not in early:
            early.update([next(theirs)])
        return meet(tap, value, early.pop(tap))

    with closing(streamed(other, token_ids, taps, ahead=4)) as theirs:
        reference.forward(token_ids, visit, taps)
        early.update(theirs)
