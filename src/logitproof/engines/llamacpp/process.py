"""Starts a process that runs llama.cpp, and turns its death into an error of ours."""

import importlib.util
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from logitproof.errors import EngineError, LogitproofError, MissingExtraError

HOW_TO_INSTALL = "install the `llamacpp` extra with `pip install llama-cpp-python==0.3.36`, which needs a C++ compiler"
_COMPLAINT = re.compile(r"error|fail|assert|what\(\)|invalid", re.IGNORECASE)
_PRINT_MAPPINGS = (
    "import ctypes, sys; ctypes.CDLL(sys.argv[1]); sys.stdout.buffer.write(open('/proc/self/maps', 'rb').read())"
)


def llamacpp_installed() -> bool:
    return importlib.util.find_spec("llama_cpp") is not None


def require_llamacpp(purpose: str) -> None:
    if not llamacpp_installed():
        raise MissingExtraError(f"{purpose} needs llama.cpp; {HOW_TO_INSTALL}")


def library_folder() -> Path | None:
    """The folder from which llama-cpp-python loads llama.cpp, if it is installed."""
    if (spec := importlib.util.find_spec("llama_cpp")) is None or spec.origin is None:
        return None
    return Path(os.environ.get("LLAMA_CPP_LIB_PATH", Path(spec.origin).parent / "lib"))


def library_files() -> set[Path]:
    """The files of llama.cpp and ggml that a worker could load."""
    if (folder := library_folder()) is None:
        return set()
    # Only the dynamic linker knows what LD_LIBRARY_PATH, LD_PRELOAD and the library's own search path lead to.
    command = [sys.executable, "-I", "-S", "-c", _PRINT_MAPPINGS, str(folder / "libllama.so")]
    mapped = re.findall(r" (/.*)", os.fsdecode(subprocess.run(command, capture_output=True).stdout))
    found = [*folder.glob("*"), *map(Path, mapped)]
    libraries = [path for path in found if path.name.startswith(("libllama", "libggml"))]
    return {path for path in (*libraries, Path(os.environ.get("GGML_BACKEND_PATH", ""))) if path.is_file()}


class Process(ABC):
    """llama.cpp aborts on some files, so it never runs in our own process."""

    _WRONG_PROCESSOR = "llama.cpp was built for another processor, or its AMX kernels by GCC 12, which breaks them"

    def __init__(self, command: Sequence[str | Path], environment: Mapping[str, str] = {}) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            pipesize=2**20,
            # Threads that spin between nodes would starve the reference, and a backtrace would start a debugger.
            env={**os.environ, "OMP_WAIT_POLICY": "PASSIVE", "GGML_NO_BACKTRACE": "1", **environment},
        )

    def call(self, method: str, *arguments: Any, on_item: Callable[[Any], None] | None = None) -> None:
        """Calls a method of `worker.Session`. After any exception, the process is closed."""
        try:
            for item in self._answers(method, arguments):
                assert on_item
                on_item(item)
        except BaseException:
            self.close()
            raise

    @abstractmethod
    def _answers(self, method: str, arguments: tuple[Any, ...]) -> Iterable[Any]: ...

    @property
    def closed(self) -> bool:
        return self._log.closed

    def close(self) -> None:
        self.process.kill()
        self._log.close()
        # Leaving the block closes the pipes and reaps the process.
        with suppress(BrokenPipeError), self.process:
            pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _write(self, request: bytes) -> None:
        assert self.process.stdin
        try:
            self.process.stdin.write(request)
            self.process.stdin.flush()
        except BrokenPipeError:
            raise self._death() from None

    def _refusal(self, what: str) -> EngineError:
        return EngineError(f"llama.cpp {what}{self._complaint()}")

    def _death(self) -> LogitproofError:
        status = self.process.wait()
        # Only a fault of its own is held against the engine: not a broken install, nor the system's kill.
        if status >= 0:
            return LogitproofError(f"the llama.cpp process ended with status {status}{self._complaint()}")
        name = signal.Signals(-status).name
        if name in ("SIGKILL", "SIGTERM", "SIGINT"):
            return LogitproofError(f"the llama.cpp process was stopped by {name}; did memory run out?")
        if name == "SIGILL":
            return LogitproofError(self._WRONG_PROCESSOR)
        return EngineError(f"llama.cpp crashed with {name}{self._complaint()}")

    def _complaint(self) -> str:
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        line = next((line for line in lines if _COMPLAINT.search(line)), lines[-1] if lines else "")
        # An assertion starts with the path at which llama.cpp was built.
        return ": " + re.sub(r"^/\S*/|^\w+: error loading model: ", "", line.strip()) if line else ""


class Worker(Process):
    """The pinned build, through llama-cpp-python."""

    _WRONG_PROCESSOR = "llama.cpp was built for another processor; reinstall llama-cpp-python with pip's --no-cache-dir"

    def __init__(self) -> None:
        super().__init__([sys.executable, "-P", "-m", "logitproof.engines.llamacpp.worker"])

    def _answers(self, method: str, arguments: tuple[Any, ...]) -> Iterator[Any]:
        self._write(pickle.dumps((method, arguments)))
        while (reply := self._reply())[0] == "item":
            yield reply[1]
        if reply[0] == "refused":
            raise self._refusal(reply[1])

    def _reply(self) -> tuple[str, Any]:
        assert self.process.stdout
        try:
            kind, payload = pickle.load(self.process.stdout)
        except (EOFError, pickle.UnpicklingError):
            raise self._death() from None
        return kind, payload
