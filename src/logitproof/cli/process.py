"""How a command behaves as a process: its signals, its two streams, and what libraries may print on them."""

import errno
import io
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any, NoReturn, TextIO, cast

import psutil

_STOPPING = [each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP", "SIGBREAK")]


class Stopped(KeyboardInterrupt):
    """A signal to stop unwinds as Ctrl-C does, so that scratch files and child processes go too."""

    def __init__(self, number: int) -> None:
        self.number = number


class _Output:
    """Wraps a stream, so that a reader that leaves early, as `head` does, does not change the exit code."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as error:
            # What is left in the buffer would fail again when Python exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
            # Windows reports a closed pipe as an invalid argument.
            if error.errno not in (errno.EPIPE, errno.EINVAL):
                raise OSError(error.errno, error.strerror, "the output") from error
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _stop(number: int, _: object) -> NoReturn:
    raise Stopped(number)


@contextmanager
def as_a_command() -> Iterator[None]:
    with ExitStack() as stack:
        for redirect, stream in ((redirect_stdout, sys.stdout), (redirect_stderr, sys.stderr)):
            if isinstance(stream, io.TextIOWrapper):
                # Windows would write to a pipe or a file in a code page that lacks most of a vocabulary's letters.
                stream.reconfigure(encoding="utf-8" if psutil.WINDOWS else None, errors="backslashreplace")
            if stream:
                stack.enter_context(redirect(cast(TextIO, _Output(stream))))
        for number in _STOPPING if threading.current_thread() is threading.main_thread() else ():
            # `nohup` has asked for its signal to be ignored.
            if signal.getsignal(number) == signal.SIG_DFL:
                stack.callback(signal.signal, number, signal.signal(number, _stop))
        # Libraries would quote a model's files as they are, escape codes included. PYTHONWARNINGS brings warnings back.
        stack.enter_context(warnings.catch_warnings(action=None if sys.warnoptions else "ignore"))
        for name in ("TRANSFORMERS_VERBOSITY", "HF_HUB_VERBOSITY"):
            os.environ.setdefault(name, "critical")
        yield
