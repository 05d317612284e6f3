"""Makes a command's calls to MLflow in a second process.

Importing MLflow takes as long as importing PyTorch, and two threads cannot do both at once.
"""

import multiprocessing
import operator
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any

import psutil

from logitproof.engines.cores import usable_cores
from logitproof.errors import InputError, LogitproofError

StoreRequest = Callable[..., Any]
"""Takes a function and its arguments, and returns its result. All of them must be picklable."""

# MLflow imports these if it finds them, for work that we do not ask of it.
_OPTIONAL_LIBRARIES = ("pandas", "pyarrow", "scipy")

_running: list[StoreRequest] = []
"""A command that logs several runs keeps one process open around them all."""


@contextmanager
def mlflow_process() -> Iterator[StoreRequest]:
    """Where a second process would save no time, or where forking is not safe, the calls are made in this one."""
    if _running:
        yield _running[0]
        return
    if not psutil.LINUX or usable_cores() < 2 or sys.modules.keys() & {"mlflow", "torch"}:
        yield operator.call
        return
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=_serve, args=(theirs, ours))
    child.start()
    theirs.close()

    def call(*request: Any) -> Any:
        try:
            ours.send(request)
            result, error = ours.recv()
        except (EOFError, ConnectionError):
            raise InputError("the process that runs MLflow was stopped; did memory run out?") from None
        except KeyboardInterrupt:
            # It unwinds as this process does, so that it leaves no file half written.
            child.terminate()
            ours.close()
            child.join()
            raise
        if error:
            raise error
        return result

    with ours:
        _running.append(call)
        try:
            yield call
        finally:
            _running.clear()
            child.kill()
            child.join()


def _serve(connection: Connection, other_end: Connection) -> None:
    """Answers calls until the command ends."""
    with suppress(KeyboardInterrupt, EOFError, ConnectionError):
        other_end.close()
        _import_mlflow()
        while True:
            connection.send(_answer(*connection.recv()))


def _answer(function: StoreRequest, *arguments: Any) -> tuple[Any, Exception | None]:
    try:
        return function(*arguments), None
    except (LogitproofError, OSError, MemoryError) as error:
        return None, error
    except Exception as error:
        # A library's error may not be picklable, and no error's traceback is.
        bug = RuntimeError(repr(error))
        bug.add_note(traceback.format_exc())
        return None, bug


def _import_mlflow() -> None:
    hidden = [name for name in _OPTIONAL_LIBRARIES if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    # After a failure here, the first call imports it in the ordinary way.
    with suppress(Exception):
        import_module("mlflow.store.tracking.sqlalchemy_store")
    for name in hidden:
        del sys.modules[name]
