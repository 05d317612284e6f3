"""Starts a process that runs llama.cpp, and turns its death into an error of ours."""

import atexit
import importlib.util
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Container, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
import psutil

from logitproof.engines.llamacpp.build import LIBRARY, Build
from logitproof.engines.llamacpp.node import EVERY_VALUE, VALUE, Node, NodeKey, Take
from logitproof.engines.llamacpp.protocol import Packet, receive, send
from logitproof.engines.programs import fatal_signal
from logitproof.errors import EngineError, LogitproofError, MissingExtraError
from logitproof.formats.stored import Array

HOW_TO_INSTALL = "install the `llamacpp` extra with `pip install llama-cpp-python==0.3.36`, which needs a C++ compiler"
_COMPLAINT = re.compile(r"error|fail|assert|what\(\)|invalid", re.IGNORECASE)
_ATTEMPTS = {"load": "load the file", "empty_context": "create a context", "control": "apply the control vector"}
_READ_BY_A_WORKER = re.compile(r"GGML_|LLAMA_|OMP_|PYTHON|(DY)?LD_")
_MOST_IDLE_WORKERS = 2
_LOAD_AND_WAIT = "import ctypes, sys; ctypes.CDLL(sys.argv[1]); print(flush=True); sys.stdin.read()"
_SEARCH_PATH = {"win32": "PATH", "darwin": "DYLD_LIBRARY_PATH"}.get(sys.platform, "LD_LIBRARY_PATH")
"""The variable that lists the folders in which the system looks for libraries."""


def llamacpp_installed() -> bool:
    return importlib.util.find_spec("llama_cpp") is not None


def require_llamacpp(purpose: str) -> None:
    if not llamacpp_installed():
        raise MissingExtraError(f"{purpose} needs llama.cpp; {HOW_TO_INSTALL}")


def library_folder() -> Path | None:
    """Returns the folder from which llama-cpp-python loads llama.cpp, if it is installed."""
    if (spec := importlib.util.find_spec("llama_cpp")) is None or spec.origin is None:
        return None
    return Path(os.environ.get("LLAMA_CPP_LIB_PATH", Path(spec.origin).parent / "lib"))


def library_files() -> set[Path]:
    """Returns the files of llama.cpp and ggml that a worker could load."""
    if (folder := library_folder()) is None:
        return set()
    found = sorted(folder.glob("*"))
    if main := next((path for path in found if re.match(r"(lib)?llama\.(so|dylib|dll)$", path.name)), None):
        found += _loaded_with(main)
    libraries = [path for path in found if LIBRARY.fullmatch(path.name)]
    return {path for path in (*libraries, Path(os.environ.get("GGML_BACKEND_PATH", ""))) if path.is_file()}


def _loaded_with(library: Path) -> list[Path]:
    """Loads a library in another process, since only the dynamic linker knows where its needs and preloads are."""
    if psutil.MACOS:
        # macOS shows no process's mappings, so all that it could find stands for what it would.
        folders = filter(None, os.environ.get(_SEARCH_PATH, "").split(os.pathsep))
        return [path for folder in folders for path in Path(folder).glob("*")]
    command, pipe = [sys.executable, "-I", "-S", "-c", _LOAD_AND_WAIT, str(library)], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL) as loading:
        if not (loading.stdout and loading.stdout.readline()):
            return []
        # In a virtual environment on Windows, Python is a launcher whose child does the work.
        processes = [process := psutil.Process(loading.pid), *(process.children() if psutil.WINDOWS else ())]
        return [Path(mapping.path) for each in processes for mapping in each.memory_maps()]


@dataclass(frozen=True)
class Child:
    """A process that takes requests on its standard input, and the file that receives its standard error."""

    process: subprocess.Popen[bytes]
    log: IO[bytes]

    @classmethod
    def start(cls, command: Sequence[str | Path], environment: Mapping[str, str] = {}) -> Self:
        log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            pipesize=2**20,
            # Threads that spin between nodes would starve the reference, and a backtrace would start a debugger.
            env={**os.environ, "OMP_WAIT_POLICY": "PASSIVE", "GGML_NO_BACKTRACE": "1", **environment},
        )
        return cls(process, log)

    def kill(self) -> None:
        self.process.kill()
        self.log.close()
        # Leaving the block closes the pipes and reaps the process.
        with suppress(OSError), self.process:
            pass


class Process:
    """A process that speaks `protocol.py`. llama.cpp aborts on some files, so it never runs in our own."""

    _WRONG_PROCESSOR = "llama.cpp was built for another processor, or its AMX kernels by GCC 12, which breaks them"

    def __init__(self, child: Child) -> None:
        self._child, self.process = child, child.process
        self.closed = self._busy = False

    def ask(
        self,
        request: str,
        *numbers: int,
        payload: Any = b"",
        watched: Set[NodeKey] = set(),
        take: Take = lambda *_: None,
    ) -> list[bytearray]:
        """Returns a request's data, and hands each watched node to `take`. Any exception kills the process."""
        assert not self.closed
        data, nodes, names = [], dict[int, Node](), Counter[str]()
        try:
            self._busy = True
            self._send(request, *numbers, payload=payload)
            while (reply := self._receive()).name != "end":
                if reply.name == "node":
                    nodes[reply.numbers[0]] = Node(reply, nodes, names)
                elif reply.name == "ask":
                    self._read(nodes[reply.numbers[0]], watched, take)
                elif reply.name == "data":
                    data.append(reply.payload)
                else:
                    raise EngineError(f"llama.cpp could not {_ATTEMPTS.get(request, request)}{self._complaint()}")
        except BaseException:
            self._kill()
            raise
        self._busy = False
        return data

    def decode(
        self,
        sequences: Sequence[Sequence[int]],
        start: int,
        watched: Set[NodeKey] = set(),
        take: Take = lambda *_: None,
        outputs: Container[int] | None = None,
    ) -> None:
        """Runs the sequences' tokens in one batch, each from position `start` on.

        With `outputs`, only those rows of each sequence get logits.
        """
        entries = [
            (token, start + row, number, outputs is None or row in outputs)
            for number, ids in enumerate(sequences)
            for row, token in enumerate(ids)
        ]
        self.ask("decode", bool(watched), payload=np.array(entries, np.int32), watched=watched, take=take)

    def tokenize(self, text: str, *, add_special: bool, parse_special: bool) -> list[int]:
        (ids,) = self.ask("tokenize", add_special, parse_special, payload=text.encode())
        return list(memoryview(ids).cast("i"))

    def close(self) -> None:
        self._kill()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _read(self, node: Node, watched: Set[NodeKey], take: Take) -> None:
        """Answers the process's question about the node that it is about to compute."""
        keys = node.keys() & watched
        if EVERY_VALUE in watched and node.holds_activations:
            keys.add((node.name, VALUE))
        if not (holders := {key: node.holder(key) for key in keys}):
            self._send("skip")
            return
        wanted = [each for each in dict.fromkeys([*holders.values(), node.mask]) if each and each.is_readable]
        self._send("read", *(each.address for each in wanted))
        values: dict[Node | None, Array] = {each: each.values(self._receive().payload) for each in wanted}
        for key, holder in holders.items():
            if holder in values:
                take(key, values[holder], (node.scale, values[node.mask]) if node.mask in values else None)

    def _send(self, name: str, *numbers: int, payload: Any = b"") -> None:
        assert self.process.stdin
        try:
            send(self.process.stdin, name, *numbers, payload=payload)
        except OSError:
            raise self._death() from None

    def _receive(self) -> Packet:
        try:
            return receive(self.process.stdout)
        except EOFError:
            raise self._death() from None

    def _kill(self) -> None:
        if not self.closed:
            self.closed = True
            self._child.kill()

    def _death(self) -> LogitproofError:
        status = self.process.wait()
        # Only a fault of its own is held against the engine: not a broken install, nor the system's kill.
        if not (name := fatal_signal(status)):
            return LogitproofError(f"the llama.cpp process ended with status {status}{self._complaint()}")
        if name in ("SIGKILL", "SIGTERM", "SIGINT"):
            return LogitproofError(f"the llama.cpp process was stopped by {name}; did memory run out?")
        if name == "SIGILL":
            return LogitproofError(self._WRONG_PROCESSOR)
        return EngineError(f"llama.cpp crashed with {name}{self._complaint()}")

    def _complaint(self) -> str:
        self._child.log.seek(0)
        lines = self._child.log.read().decode(errors="replace").strip().splitlines()
        line = next((line for line in lines if _COMPLAINT.search(line)), lines[-1] if lines else "")
        # An assertion starts with the path at which llama.cpp was built.
        return ": " + re.sub(r"^(\w:)?[/\\]\S*[/\\]|^\w+: error loading model: ", "", line.strip()) if line else ""


class Worker(Process):
    """The pinned build, through llama-cpp-python.

    Starting a process takes longer than checking a small model, so one that ends its work unharmed is used again.
    """

    _WRONG_PROCESSOR = "llama.cpp was built for another processor; reinstall llama-cpp-python with pip's --no-cache-dir"

    def __init__(self) -> None:
        self._conditions = _start_conditions()
        while child := _take_idle(self._conditions):
            super().__init__(child)
            # An idle process may have been killed meanwhile.
            with suppress(LogitproofError):
                self.ask("enter_folder", payload=bytes(Path.cwd()))
                return
        super().__init__(Child.start([sys.executable, "-P", "-m", "logitproof.engines.llamacpp.worker"]))

    def close(self) -> None:
        if self.closed or self._busy or len(_idle) >= _MOST_IDLE_WORKERS:
            self._kill()
            return
        with suppress(LogitproofError):
            self.ask("unload")
            # The complaints about this file must not be quoted for the next.
            self._child.log.truncate(self._child.log.seek(0))
            self.closed = True
            _idle.append((self._conditions, self._child))


def start_process(build: Build | None) -> Process:
    """Starts the user's own build of llama.cpp, or else the pinned one."""
    if build is None:
        return Worker()
    # A library's own search path may still name the folder in which it was built.
    path = os.pathsep.join(filter(None, [*map(str, build.folders), os.environ.get(_SEARCH_PATH)]))
    return Process(Child.start([build.tap_program(), *build.folders], {_SEARCH_PATH: path}))


def gpus_of(build: Build) -> list[str]:
    """Returns the names of the GPUs that the build finds on this machine."""
    with start_process(build) as process:
        return [name.decode(errors="replace") for name in process.ask("gpus")]


_idle: list[tuple[object, Child]] = []
"""Workers that hold no model, each with the conditions under which it was started."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def _start_conditions() -> object:
    """Returns what a new worker would depend on: the environment's switches and the state of its libraries."""
    switches = {name: value for name, value in os.environ.items() if _READ_BY_A_WORKER.match(name)}
    return switches, {path: path.stat().st_ctime_ns for path in library_files()}


def _take_idle(conditions: object) -> Child | None:
    """Returns an idle worker that was started under these conditions, and kills the others that it comes across."""
    with suppress(IndexError):
        while (spare := _idle.pop())[0] != conditions:
            spare[1].kill()
        return spare[1]
    return None


atexit.register(_take_idle, conditions=None)
