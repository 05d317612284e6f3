"""Progress, on standard error: bars in a terminal, and elsewhere a line now and then."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from rich.console import Console
from rich.progress import Progress

Advance = Callable[[float], None]

_SECONDS_BEFORE_A_LINE, _SECONDS_BETWEEN_LINES = 5, 15

_shown: list[Progress] = []
"""A bar that starts while another is shown joins it."""


@contextmanager
def progress_bar(description: str, total: float | None) -> Iterator[Advance]:
    with ExitStack() as stack:
        if not _shown:
            console = Console(stderr=True)
            own = Progress(console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal)
            _shown.append(stack.enter_context(own))
            stack.callback(_shown.clear)
            if not console.is_terminal:
                stack.enter_context(_printing_lines(own))
        bars = _shown[0]
        task = bars.add_task(description, total=total)
        stack.callback(bars.remove_task, task)
        yield partial(bars.advance, task)


@contextmanager
def _printing_lines(bars: Progress) -> Iterator[None]:
    """A thread prints them, so that they also come during one long step."""
    ended = threading.Event()

    def report() -> None:
        wait = _SECONDS_BEFORE_A_LINE
        while not ended.wait(wait):
            parts = (f"{x.description}: {x.percentage:.0f}%" if x.total else f"{x.description}..." for x in bars.tasks)
            bars.console.out("; ".join(parts), highlight=False)
            wait = _SECONDS_BETWEEN_LINES

    (thread := threading.Thread(target=report, daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
