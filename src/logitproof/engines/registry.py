"""Opens a backend from its settings, importing its library only then."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from logitproof.engines.base import Backend
from logitproof.errors import InputError
from logitproof.formats.conf import conf_files
from logitproof.formats.traces import SUFFIXES
from logitproof.formats.validation import Closed
from logitproof.locations import user_path
from logitproof.model.model import NativeModel


class NumpySettings(Closed):
    name: Literal["numpy"]
    dtype: Literal["float32", "float64"]


class LlamaCppSettings(Closed):
    name: Literal["llamacpp"]
    cache_type: Literal["f32", "f16"]


class RecordedSettings(Closed):
    name: Literal["recorded"]
    path: str


class ServerSettings(Closed):
    name: Literal["server"]
    url: str
    top: PositiveInt
    positions: PositiveInt
    timeout: PositiveFloat


class PlainSettings(Closed):
    name: Literal["torch", "transformers", "none"]


BackendSettings = Annotated[
    NumpySettings | LlamaCppSettings | RecordedSettings | ServerSettings | PlainSettings, Field(discriminator="name")
]


def engine_choice(engine: str) -> tuple[str, dict[str, str]]:
    """The backend that `--engine` means, and the settings that it gives."""
    if engine.lower().startswith(("http://", "https://")):
        return "server", {"url": engine}
    if engine.lower().endswith(SUFFIXES) or (engine not in conf_files("backend") and user_path(engine).is_file()):
        return "recorded", {"path": engine}
    return engine, {}


def open_backend(settings: BackendSettings, model: NativeModel) -> Backend:
    if settings.name == "numpy":
        from logitproof.engines.numpy_backend import NumpyBackend

        return NumpyBackend(model, settings.dtype)
    if settings.name == "llamacpp":
        from logitproof.engines.llamacpp.backend import LlamaCppBackend

        return LlamaCppBackend(model, settings.cache_type)
    if settings.name == "torch":
        from logitproof.engines.torch_backend import TorchBackend

        return TorchBackend(model)
    if settings.name == "transformers":
        from logitproof.engines.transformers_backend import TransformersBackend

        return TransformersBackend(model)
    if settings.name == "recorded":
        from logitproof.engines.recorded import RecordedBackend

        return RecordedBackend(model, user_path(settings.path))
    if settings.name == "server":
        from logitproof.engines.server import ServerBackend

        return ServerBackend(model, settings.url, settings.top, settings.positions, settings.timeout)
    raise InputError("this check runs the model, so its backend cannot be none")
