"""Progress, on standard error: bars in a terminal, and elsewhere a line now and then."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from rich.console import Console
from rich.progress import Progress

Advance = Callable[[float], None]

_SECONDS_BETWEEN_LINES = 30

_shown: list[Progress] = []
"""A bar that starts while another is shown joins it."""


@contextmanager
def progress_bar(description: str, total: float | None) -> Iterator[Advance]:
    console, last_line = Console(stderr=True), time.monotonic()
    with ExitStack() as stack:
        if not _shown:
            own = Progress(console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal)
            _shown.append(stack.enter_context(own))
            stack.callback(_shown.clear)
        bars, done = _shown[0], 0.0
        task = bars.add_task(description, total=total)
        stack.callback(bars.remove_task, task)

        def advance(amount: float) -> None:
            nonlocal done, last_line
            bars.advance(task, amount)
            done += amount
            if not console.is_terminal and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
                last_line = time.monotonic()
                console.out(
                    f"{description}: {min(done / total, 1):.0%}" if total else f"{description}...", highlight=False
                )

        yield advance
