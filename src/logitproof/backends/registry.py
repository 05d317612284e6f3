"""Opens a backend from its settings, importing its library only then."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from logitproof.backends.base import Backend
from logitproof.errors import InputError
from logitproof.model.model import Model


class _Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class NumpySettings(_Settings):
    name: Literal["numpy"]
    dtype: Literal["float32", "float64"]


class LlamaCppSettings(_Settings):
    name: Literal["llamacpp"]
    cache_type: Literal["f32", "f16"]


class PlainSettings(_Settings):
    name: Literal["torch", "transformers", "none"]


BackendSettings = Annotated[NumpySettings | LlamaCppSettings | PlainSettings, Field(discriminator="name")]


def open_backend(settings: BackendSettings, model: Model) -> Backend:
    if settings.name == "numpy":
        from logitproof.backends.numpy_backend import NumpyBackend

        return NumpyBackend(model, settings.dtype)
    if settings.name == "llamacpp":
        from logitproof.backends.llamacpp.backend import LlamaCppBackend

        return LlamaCppBackend(model, settings.cache_type)
    if settings.name == "torch":
        from logitproof.backends.torch_backend import TorchBackend

        return TorchBackend(model)
    if settings.name == "transformers":
        from logitproof.backends.transformers_backend import TransformersBackend

        return TransformersBackend(model)
    raise InputError("this check runs the model, so its backend cannot be none")
