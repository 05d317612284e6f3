"""Runs the user's command that writes a trace: without a shell, under a time limit, and leaving no process behind."""

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import IO

from logitproof.conformance.settings import REFUSED
from logitproof.engines.programs import contained, fatal_signal, split_command
from logitproof.errors import EngineError, InputError, LoadError, message_of

_PLACES = ("model", "tokens", "trace")
_PLACE = re.compile(rf"\{{({'|'.join(_PLACES)})\}}")
_SHELL_OPERATOR = re.compile(r"[|&;]{1,2}|\d?[<>]{1,2}(&\d)?")
_QUOTED_BYTES, _QUOTED_CHARACTERS = 4096, 300
_SUFFIXES_BY_MAGIC = {b"PK": ".npz", b"GG": ".gguf"}


def command_words(line: str) -> list[str]:
    """Splits a command as a shell would, and refuses one that could not work."""
    try:
        words = split_command(line)
    except ValueError as error:
        raise InputError(f"--command cannot be split into words: {str(error).lower()}") from error
    if absent := [name for name in _PLACES if name not in _PLACE.findall(line)]:
        raise InputError(
            f"--command lacks {{{absent[0]}}}; write it as in 'python run.py {{model}} {{tokens}} {{trace}}'"
        )
    if operator := next(filter(_SHELL_OPERATOR.fullmatch, words), None):
        raise InputError(f"--command runs without a shell, so {operator} does nothing in it; put that in a script")
    program = os.path.expanduser(words[0])  # noqa: PTH111
    if not shutil.which(program):
        advice = "; to set a variable, start the command with env" if "=" in program else ""
        raise InputError(f"--command: there is no program {words[0]!r} that can be run{advice}")
    return [program, *words[1:]]


def written_trace(line: str, model: Path, tokens: Path, folder: Path, seconds: float) -> Path:
    """Returns the trace that the command wrote in `folder`.

    It raises LoadError if the engine refuses the model, and EngineError if the command goes wrong in any other way.
    """
    trace = folder / "trace.npz"
    places = dict(zip(_PLACES, (str(each.absolute()) for each in (model, tokens, trace)), strict=True))
    words = [_PLACE.sub(lambda found: places[found[1]], word) for word in command_words(line)]
    with tempfile.TemporaryFile() as errors, tempfile.TemporaryFile() as printed:
        status = _run(words, printed, errors, seconds)
        said = _last_line(errors) or _last_line(printed)
    if status == REFUSED:
        raise LoadError(said or f"the command exited with {REFUSED}")
    if status != 0 or not trace.is_file():
        raise EngineError(f"the command {_ending(status, seconds)}" + (f". It last said: {said}" if said else ""))
    # The command cannot choose its file's name, so the content says which format it is.
    with trace.open("rb") as file:
        start = file.read(9)
    suffix = ".safetensors" if start[8:] == b"{" else _SUFFIXES_BY_MAGIC.get(start[:2], ".npz")
    return trace.rename(trace.with_suffix(suffix))


def _run(words: list[str], printed: IO[bytes], errors: IO[bytes], seconds: float) -> int | None:
    """Returns the exit status, or None if the time ran out."""
    try:
        with contained(words, os.environ, printed, errors) as process:
            return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
    except OSError as error:
        raise InputError(f"--command does not start: {message_of(error)}") from error


def _ending(status: int | None, seconds: float) -> str:
    if status is None:
        return f"did not end within {seconds:g} seconds, and was stopped"
    if name := fatal_signal(status):
        return f"crashed with {name}"
    return f"failed with exit code {status}" if status else "ended without writing a trace"


def _last_line(file: IO[bytes]) -> str:
    file.seek(max(0, file.seek(0, os.SEEK_END) - _QUOTED_BYTES))
    return file.read().decode(errors="replace").strip().rpartition("\n")[2].strip()[:_QUOTED_CHARACTERS]
