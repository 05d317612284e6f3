"""Turns an engine that calls back with each value into one that is asked for the next."""

from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from queue import Queue
from threading import Event

from logitproof.formats.stored import Array


class _Abandoned(Exception):
    pass


def handed_over(run: Callable[[Callable[[str, Array], Array]], object], ahead: int) -> Generator[tuple[str, Array]]:
    """Yields the named values that `run` hands to its argument, in a thread that gets up to `ahead` in advance.

    Closing this stops the run. An error of the run is raised after its last value.
    """
    handed: Queue[tuple[str, Array] | None] = Queue(maxsize=ahead)
    abandoned = Event()

    def hand_over(name: str, value: Array) -> Array:
        if abandoned.is_set():
            raise _Abandoned
        handed.put((name, value))
        return value

    def run_to_end() -> None:
        try:
            run(hand_over)
        finally:
            handed.put(None)

    items = iter(handed.get, None)
    with ThreadPoolExecutor(max_workers=1) as pool:
        running = pool.submit(run_to_end)
        try:
            yield from items
        finally:
            abandoned.set()
            for _ in items:
                pass
    running.result()
