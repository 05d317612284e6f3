"""Opens a backend from its settings, importing its library only then."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self, get_args

from pydantic import Field, PositiveFloat, PositiveInt

from logitproof.engines.base import Backend
from logitproof.engines.engine import AnyFamilyEngine, ValueEngine
from logitproof.engines.llamacpp.build import Build, find_build
from logitproof.engines.llamacpp.engine import LlamaCppEngine
from logitproof.engines.llamacpp.process import llamacpp_installed
from logitproof.engines.llamacpp.server_program import find_server
from logitproof.engines.server import Served, ServerBackend, ServerValues
from logitproof.engines.servers.adapter import Server
from logitproof.engines.servers.connection import Connection, api_key, server_address
from logitproof.engines.servers.recognition import recognize
from logitproof.errors import InputError, suggestion
from logitproof.formats.conf import conf_files, read_conf
from logitproof.formats.options import PathOption
from logitproof.formats.traces import SUFFIXES, CacheType
from logitproof.formats.validation import Closed
from logitproof.locations import user_path
from logitproof.model.model import ModelFiles, NativeModel


class _EngineSettings(Closed):
    """States what can be said of an engine before it is opened."""

    name: str

    is_external: ClassVar[bool] = False
    """The engine is not ours to start, so a llama-server on this machine says nothing about it."""
    takes_any_family: ClassVar[bool] = False

    @property
    def title(self) -> str:
        """Names the engine in a verdict. It holds no path, since a result is replayed for files under other names."""
        return "transformers" if self.name == "transformers" else f"logitproof's own {self.name} reference"

    def is_installed(self) -> bool:
        return True

    def build(self) -> Build | None:
        """Returns the user's own build of llama.cpp, if that is the engine."""
        return None

    def open_any_family(self, model: ModelFiles, source: ModelFiles | None = None) -> ValueEngine:
        """Opens an engine that `takes_any_family`, on a model that has no built-in steps."""
        raise NotImplementedError


class NumpySettings(_EngineSettings):
    name: Literal["numpy"]
    dtype: Literal["float32", "float64"]


class LlamaCppSettings(_EngineSettings):
    name: Literal["llamacpp"]
    cache_type: CacheType
    flash_attention: bool = False
    context_shift: bool = False
    folder: Annotated[str | None, PathOption("Your own build of llama.cpp.")] = None

    takes_any_family = True

    @property
    def title(self) -> str:
        return "llama.cpp" if self.folder is None else "your build of llama.cpp"

    def is_installed(self) -> bool:
        return self.folder is not None or llamacpp_installed()

    def build(self) -> Build | None:
        return None if self.folder is None else find_build(user_path(self.folder))

    def open_any_family(self, model: ModelFiles, source: ModelFiles | None = None) -> AnyFamilyEngine:
        return LlamaCppEngine(model, self.cache_type, self.flash_attention, self.build())


class RecordedSettings(_EngineSettings):
    name: Literal["recorded"]
    path: Annotated[str, PathOption("The trace that an engine wrote.", decides="suffix")]
    cache_type: CacheType | None = None

    is_external = takes_any_family = True

    @property
    def title(self) -> str:
        return "the engine that wrote the trace"

    def open_any_family(self, model: ModelFiles, source: ModelFiles | None = None) -> ValueEngine:
        from logitproof.engines.recorded_values import RecordedValues

        return RecordedValues(model, user_path(self.path), self.cache_type)


class ServerSettings(_EngineSettings):
    name: Literal["server"]
    url: str
    top: PositiveInt
    positions: PositiveInt
    timeout: PositiveFloat
    model: str | None = None
    cache_type: CacheType | None = None
    always_proxy: bool = False

    is_external = takes_any_family = True

    @property
    def title(self) -> str:
        return f"the server at {server_address(self.url)}"

    def recognized(self) -> Server:
        """Asks the server what it is, and returns its adapter."""
        return recognize(Connection(self.url, self.timeout, api_key(), self.always_proxy), self.model)

    def served(self, source: ModelFiles | None) -> Served:
        server, top, positions = self.recognized(), self.top, self.positions
        return Served(server=server, top=top, positions=positions, cache_type=self.cache_type, source=source)

    def open_any_family(self, model: ModelFiles, source: ModelFiles | None = None) -> ValueEngine:
        return ServerValues(model, self.served(source))

    @contextmanager
    def serving(self, path: Path) -> Iterator[Self]:
        """Makes the server load a GGUF or a checkpoint for a while, and yields the settings that reach that model.

        It raises LoadError if the server refuses the model, and another EngineError if the server crashes on it.
        """
        with self.recognized().serving(path) as name:
            yield self.model_copy(update={"model": name})


class PlainSettings(_EngineSettings):
    name: Literal["torch", "transformers", "none"]


BackendSettings = Annotated[
    NumpySettings | LlamaCppSettings | RecordedSettings | ServerSettings | PlainSettings, Field(discriminator="name")
]


def engine_choice(engine: str, cache_type: str | None = None) -> tuple[str, dict[str, str]]:
    """Returns the backend that `--engine` means, and the settings that it and `--cache-type` give."""
    name, settings = _located(engine)
    if cache_type is None:
        return name, settings
    if "cache_type" not in read_conf("backend", name):
        raise InputError(
            f"--cache-type states the KV cache of llama.cpp, a server or a trace, and means nothing for --engine {name}"
        )
    if cache_type.lower() not in (known := get_args(CacheType)):
        raise InputError(f"{cache_type!r} is no cache type; {suggestion(cache_type, known)}")
    return name, settings | {"cache_type": cache_type.lower()}


def server_at_hand(settings: BackendSettings) -> Path | None:
    """Returns the llama-server of the build that the settings name, or else the one on the PATH."""
    return find_server(settings.build())


def _located(engine: str) -> tuple[str, dict[str, str]]:
    if engine.lower().startswith(("http://", "https://")):
        url, _, model = engine.partition("#")
        return "server", {"url": url} | ({"model": model} if model else {})
    if engine not in conf_files("backend") and user_path(engine).is_dir():
        return "llamacpp", {"folder": engine}
    if engine.lower().endswith(SUFFIXES) or (engine not in conf_files("backend") and user_path(engine).is_file()):
        return "recorded", {"path": engine}
    return engine, {}


def open_backend(settings: BackendSettings, model: NativeModel, source: ModelFiles | None = None) -> Backend:
    if "logits" not in model.graph and getattr(settings, "cache_type", None) not in (None, "f32"):
        raise InputError(f"{model.path} is an encoder, which has no KV cache; leave out --cache-type")
    if settings.name == "numpy":
        from logitproof.engines.numpy_backend import NumpyBackend

        return NumpyBackend(model, settings.dtype)
    if settings.name == "llamacpp":
        from logitproof.engines.llamacpp.backend import LlamaCppBackend

        return LlamaCppBackend(
            model, settings.cache_type, settings.flash_attention, settings.context_shift, settings.build()
        )
    if settings.name == "torch":
        from logitproof.engines.torch_backend import TorchBackend

        return TorchBackend(model)
    if settings.name == "transformers":
        from logitproof.engines.transformers_backend import TransformersBackend

        return TransformersBackend(model)
    if settings.name == "recorded":
        from logitproof.engines.recorded import RecordedBackend

        return RecordedBackend(model, user_path(settings.path), settings.cache_type)
    if settings.name == "server":
        return ServerBackend(model, settings.served(source))
    raise InputError("this check runs the model, so its backend cannot be none")
