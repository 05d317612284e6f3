"""Starts other people's programs so that none outlives us, and says how one ended, on any system."""

import os
import shlex
import signal
import subprocess
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import psutil

_MARK = "LOGITPROOF_PROGRAM"
"""Every process that a program starts inherits this variable, even one that outlives its parent."""
# Windows has no signals, and reports these faults as exit codes. Its abort() ends in the last.
_WINDOWS_FAULTS = {0xC0000005: "SIGSEGV", 0xC00000FD: "SIGSEGV", 0xC0000094: "SIGFPE", 0xC000001D: "SIGILL"}
_WINDOWS_FAULTS |= {0xC0000374: "SIGABRT", 0xC0000409: "SIGABRT"}


def split_command(line: str) -> list[str]:
    """Splits a line into words as a shell would. On Windows a backslash is part of a path, and escapes nothing."""
    words = shlex.shlex(line, posix=True)
    words.whitespace_split, words.commenters, words.escape = True, "", "" if psutil.WINDOWS else "\\"
    return list(words)


def fatal_signal(status: int) -> str | None:
    """Names the signal that ended a process with this status, or returns None if it exited by itself."""
    names = {-each.value: each.name for each in signal.Signals}
    return names.get(status, f"signal {-status}") if status < 0 else _WINDOWS_FAULTS.get(status)


@contextmanager
def contained(
    command: Sequence[str | Path], environment: Mapping[str, str], output: IO[bytes], errors: IO[bytes]
) -> Iterator[subprocess.Popen[bytes]]:
    """Yields the running program. At the end it is killed, with all the processes that it has started."""
    mark, earlier = uuid.uuid4().hex, set(psutil.pids())
    marked = {**environment, _MARK: mark}
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=output, stderr=errors, env=marked, start_new_session=True
    ) as process:
        try:
            yield process
        finally:
            _kill_all(process, mark, earlier)


def _kill_all(process: subprocess.Popen[bytes], mark: str, earlier: set[int]) -> None:
    """Looks again after each round of kills, since a process may just have started another."""
    children: set[int] = set()
    with suppress(psutil.Error):
        if process.poll() is None:
            children = {each.pid for each in psutil.Process(process.pid).children(recursive=True)}
    process.kill()
    process.wait()
    has_killed = True
    while has_killed:
        has_killed = False
        for pid in set(psutil.pids()) - earlier:
            with suppress(psutil.Error, OSError):
                other, is_in_session = psutil.Process(pid), psutil.POSIX and os.getsid(pid) == process.pid
                if pid in children or is_in_session or other.environ().get(_MARK) == mark:
                    other.kill()
                    earlier, has_killed = earlier | {pid}, True
