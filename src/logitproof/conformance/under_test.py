"""The engine under test, as something that can be given one model after another."""

import json
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from logitproof.conformance.command import written_trace
from logitproof.conformance.settings import CHECKPOINT, GGUF_TYPES, ConformSettings
from logitproof.engines.llamacpp.process import require_llamacpp
from logitproof.engines.llamacpp.trial import try_in_process
from logitproof.engines.registry import BackendSettings, RecordedSettings
from logitproof.errors import EngineError, InputError, LoadError, LogitproofError, UnsupportedError
from logitproof.formats.gguf_reader import read_gguf
from logitproof.formats.traces import read_trace
from logitproof.locations import user_path


class EngineUnderTest:
    """This one stands for the engines that `verify` opens by itself, in this process."""

    usual_types: tuple[str, ...] = GGUF_TYPES
    runs_side_by_side = False
    """Several processes may each give it a model at the same time."""

    def __init__(self, backend: BackendSettings, settings: ConformSettings) -> None:
        self.backend, self.settings, self.title = backend, settings, backend.title
        if backend.name == "transformers":
            self.usual_types = (CHECKPOINT,)

    @contextmanager
    def given(self, model: Path, tokens: Path) -> Iterator[BackendSettings]:
        """Gives the engine a model, and yields the settings with which `verify` judges it.

        It raises LoadError if the engine refuses the model, and any other EngineError if it crashes or hangs.
        """
        try:
            yield self.backend
        except UnsupportedError as error:
            raise LoadError(str(error)) from error


class _CommandUnderTest(EngineUnderTest):
    def __init__(self, backend: BackendSettings, settings: ConformSettings) -> None:
        super().__init__(backend, settings)
        self.title = "the command"

    @contextmanager
    def given(self, model: Path, tokens: Path) -> Iterator[BackendSettings]:
        assert self.settings.command
        with tempfile.TemporaryDirectory() as folder:
            trace = written_trace(self.settings.command, model, tokens, Path(folder), self.settings.timeout)
            try:
                # On other tokens, a pass would not cover what the kit was made to show.
                if read_trace(trace).token_ids != json.loads(tokens.read_bytes()):
                    raise InputError(f"its token_ids are not those of {tokens.name}")
                yield RecordedSettings(name="recorded", path=str(trace))
            except InputError as error:
                problem = str(error).removeprefix(f"{trace}: ").replace(str(trace), "the trace")
                raise EngineError(f"the command wrote a trace that cannot be judged: {problem}") from error


class _LlamaCppUnderTest(EngineUnderTest):
    runs_side_by_side = True

    def __init__(self, backend: BackendSettings, settings: ConformSettings) -> None:
        super().__init__(backend, settings)
        self._build = backend.build()
        if self._build is None:
            require_llamacpp("conform with no --engine or --command")
        self._program = self._build and str(self._build.tap_program())

    @contextmanager
    def given(self, model: Path, tokens: Path) -> Iterator[BackendSettings]:
        if model.is_dir():
            raise LoadError("llama.cpp takes only GGUF files")
        with self._time_limit():
            # A crash is left for `verify` to find, since older builds abort on an encoder that is tried as a decoder.
            if (problem := try_in_process(read_gguf(model), self._build).refusal) and "crashed with" not in problem:
                raise LoadError(problem)
            yield self.backend

    @contextmanager
    def _time_limit(self) -> Iterator[None]:
        """Ends the processes of a user's build once the time is over, so that whatever waits for them goes on."""
        has_ended, was_killed = threading.Event(), threading.Event()

        def watch() -> None:
            while not has_ended.wait(self.settings.timeout):
                for child in psutil.Process().children():
                    with suppress(psutil.Error):
                        if child.cmdline()[:1] == [self._program]:
                            was_killed.set()
                            child.kill()

        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        except LogitproofError as error:
            if was_killed.is_set():
                raise EngineError(f"llama.cpp did not end within {self.settings.timeout:g} seconds") from error
            raise
        finally:
            has_ended.set()


class _ServerUnderTest(EngineUnderTest):
    def __init__(self, backend: BackendSettings, settings: ConformSettings) -> None:
        super().__init__(backend, settings)
        assert backend.name == "server"
        self._server, self.title = backend, (server := backend.recognized()).title
        self.usual_types = GGUF_TYPES if "gguf" in server.formats else (CHECKPOINT,)

    @contextmanager
    def given(self, model: Path, tokens: Path) -> Iterator[BackendSettings]:
        with self._server.serving(model) as serving:
            yield serving


def open_engine(backend: BackendSettings, settings: ConformSettings) -> EngineUnderTest:
    if bool(settings.command) == (backend.name != "none"):
        raise InputError("conform takes either an engine or a command; with Hydra, a command needs backend=none")
    if backend.name == "recorded":
        read_trace(user_path(backend.path))
    kinds = {"none": _CommandUnderTest, "llamacpp": _LlamaCppUnderTest, "server": _ServerUnderTest}
    return kinds.get(backend.name, EngineUnderTest)(backend, settings)
