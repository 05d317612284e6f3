"""Finds a llama-server on this machine, identifies it, and runs it on loopback for as long as it is needed."""

import os
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from shutil import which

from logitproof.engines.llamacpp.build import Build
from logitproof.engines.programs import contained
from logitproof.errors import InputError
from logitproof.formats.hashes import content_hash

_PROGRAM = "llama-server"
_SECONDS_BETWEEN_LOOKS, _SECONDS_TO_END = 0.005, 1
_OPTIONS = ("--host", "127.0.0.1", "--port", "0", "--parallel", "1")
# An older build ignores a variable that it does not know, where it would refuse the option.
_ENVIRONMENT = {"LLAMA_ARG_DEVICE": "none", "LLAMA_ARG_FIT": "off", "GGML_NO_BACKTRACE": "1"}


class ServerEnded(InputError):
    """The llama-server did not get as far as listening, or it died later. The message is its log."""


def find_server(build: Build | None) -> Path | None:
    """Returns the build's own llama-server, or else the one on the PATH."""
    roots = [root for folder in (build.folders if build else ()) for root in (folder, folder.parent)]
    places = os.pathsep.join(str(place) for root in roots for place in (root, root / "bin"))
    found = which(_PROGRAM, path=places) or which(_PROGRAM)
    return Path(found) if found else None


def identify_server(program: Path) -> list[str]:
    """Returns the hashes of the program and of llama.cpp's libraries, which hold its loader and its template engine."""
    if libraries := _linked_libraries(program, program.stat().st_ctime_ns, os.environ.get("LD_LIBRARY_PATH")):
        return [_hash_at(path, path.stat().st_ctime_ns) for path in (program, *libraries)]
    # It may be a script that starts the real program, and then only its version tells of an upgrade.
    return [content_hash(program), *re.findall(r"version: .*", _output(program, "--version"))]


@contextmanager
def running_server(program: Path, model: Path, *options: str, seconds: float = 60) -> Iterator[str]:
    """Yields the server's address once it has loaded the model, which may take that many seconds."""
    # The user's own settings could name another model or template, or ask for a key.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")} | _ENVIRONMENT
    command: list[str | Path] = [program, "--model", model, *_OPTIONS, *options]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, ExitStack() as stack:
        output = stack.enter_context((log := Path(folder, "log")).open("wb"))
        try:
            process = stack.enter_context(contained(command, environment, output, output))
        except OSError as error:
            raise ServerEnded(str(error)) from error
        try:
            yield _address(process, log, seconds)
        except InputError as error:
            with suppress(subprocess.TimeoutExpired):
                process.wait(_SECONDS_TO_END)
                raise ServerEnded(log.read_text("utf-8", errors="replace")) from error
            raise


def _address(process: subprocess.Popen[bytes], log: Path, seconds: float) -> str:
    """Waits until the server's log names the port that the system gave it."""
    deadline = time.monotonic() + seconds
    while process.poll() is None and time.monotonic() < deadline:
        if found := re.search(rb"listening on (http://127\.0\.0\.1:\d+)\s", log.read_bytes()):
            return found[1].decode()
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    raise ServerEnded(log.read_text("utf-8", errors="replace"))


@cache
def _linked_libraries(program: Path, *_conditions: object) -> list[Path]:
    """Asks the dynamic linker. `_conditions` are what its answer depends on."""
    return [Path(path) for path in re.findall(r"=> (.*/libllama[^/]*) \(", _output("ldd", program))]


@cache
def _hash_at(path: Path, _changed: int) -> str:
    return content_hash(path)


def _output(*command: str | Path) -> str:
    """Returns all that a program prints, or nothing if it cannot be run."""
    with suppress(OSError, subprocess.TimeoutExpired):
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=60)
        return os.fsdecode(done.stdout + done.stderr)
    return ""
