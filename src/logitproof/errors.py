"""The errors that end a run with one line instead of a traceback."""

import difflib
from collections.abc import Iterable


class LogitproofError(Exception):
    """The run cannot go on, and the message says why."""


class InputError(LogitproofError):
    """A file, name or setting is missing, malformed or unsupported."""


class UnsupportedError(InputError):
    """The input may be sound, but it asks for something that is not implemented."""


class NoReferenceError(UnsupportedError):
    """The model has no native reference, though transformers and llama.cpp may both run it."""


class NetworkError(UnsupportedError):
    """transformers has loaded a model, and fails to run it."""


class VariantError(NoReferenceError):
    """The family is native, but this model has a key or a tensor that the reference does not implement."""


class EngineError(LogitproofError):
    """The engine refused the model or crashed on it."""


class LoadError(EngineError):
    """llama.cpp refused the file, or crashed, before it computed anything."""


class BuildLoadError(LoadError):
    """A user's own build of llama.cpp does not load a file that the pinned one does not refuse."""


class MissingExtraError(InputError):
    """The work needs llama.cpp, and the `llamacpp` extra is not installed."""


def suggestion(typed: object, known: Iterable[str]) -> str:
    """Suggests a known name for an unknown one, in words that end an error message."""
    known = sorted(known)
    close = difflib.get_close_matches(str(typed).lower()[:100], known, 1)
    return f"did you mean {close[0]!r}?" if close else f"choose one of {', '.join(known)}"


def message_of(error: LogitproofError | OSError) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error)
