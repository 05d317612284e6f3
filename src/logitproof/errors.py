"""The errors that end a run with one line instead of a traceback."""


class LogitproofError(Exception):
    """The run cannot go on, and the message says why."""


class InputError(LogitproofError):
    """A file, name or setting is missing, malformed or unsupported."""


class UnsupportedError(InputError):
    """The input may be sound, but it asks for something that is not implemented."""


class NoReferenceError(UnsupportedError):
    """The model has no native reference, though transformers and llama.cpp may both run it."""


class EngineError(LogitproofError):
    """The engine refused the model or crashed on it."""
