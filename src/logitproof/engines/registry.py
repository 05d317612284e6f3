"""Opens a backend from its settings, importing its library only then."""

from pathlib import Path
from typing import Annotated, Literal, get_args

from pydantic import Field, PositiveFloat, PositiveInt

from logitproof.engines.base import Backend
from logitproof.engines.llamacpp.build import Build, find_build
from logitproof.engines.llamacpp.server_program import find_server
from logitproof.engines.server_client import ServerClient, api_key
from logitproof.errors import InputError, suggestion
from logitproof.formats.conf import conf_files, read_conf
from logitproof.formats.traces import SUFFIXES, CacheType
from logitproof.formats.validation import Closed
from logitproof.locations import user_path
from logitproof.model.model import NativeModel


class NumpySettings(Closed):
    name: Literal["numpy"]
    dtype: Literal["float32", "float64"]


class LlamaCppSettings(Closed):
    name: Literal["llamacpp"]
    cache_type: CacheType
    flash_attention: bool = False
    context_shift: bool = False
    folder: str | None = None

    def build(self) -> Build | None:
        return None if self.folder is None else find_build(user_path(self.folder))


class RecordedSettings(Closed):
    name: Literal["recorded"]
    path: str
    cache_type: CacheType | None = None


class ServerSettings(Closed):
    name: Literal["server"]
    url: str
    top: PositiveInt
    positions: PositiveInt
    timeout: PositiveFloat
    model: str | None = None
    cache_type: CacheType | None = None
    always_proxy: bool = False


class PlainSettings(Closed):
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
    return find_server(settings.build() if settings.name == "llamacpp" else None)


def _located(engine: str) -> tuple[str, dict[str, str]]:
    if engine.lower().startswith(("http://", "https://")):
        url, _, model = engine.partition("#")
        return "server", {"url": url} | ({"model": model} if model else {})
    if engine not in conf_files("backend") and user_path(engine).is_dir():
        return "llamacpp", {"folder": engine}
    if engine.lower().endswith(SUFFIXES) or (engine not in conf_files("backend") and user_path(engine).is_file()):
        return "recorded", {"path": engine}
    return engine, {}


def open_backend(settings: BackendSettings, model: NativeModel) -> Backend:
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
        from logitproof.engines.server import ServerBackend

        client = ServerClient(settings.url, settings.timeout, settings.model, api_key(), settings.always_proxy)
        return ServerBackend(model, client, settings.top, settings.positions, settings.cache_type)
    raise InputError("this check runs the model, so its backend cannot be none")
