"""The shape of a composed config. Its values live in `conf/`."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt

from logitproof.backends.registry import BackendSettings
from logitproof.model.hub import Pin


class _Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class ModelSettings(_Settings):
    path: str | None = None
    source: str | None = None
    name: Annotated[str, Field(pattern=r"^\w[\w.-]*$")] | None = None
    hub: Pin | None = None
    type: str


class FetchSettings(_Settings):
    name: Literal["fetch"]


class ConvertSettings(_Settings):
    name: Literal["convert"]
    out: str | None


class TraceSettings(_Settings):
    name: Literal["trace"]
    out: str
    prompts: str | None
    index: NonNegativeInt
    taps: list[str]
    max_tokens: PositiveInt


class VerifySettings(_Settings):
    name: Literal["verify"]
    prompts: str | None
    max_tokens: PositiveInt


class ParitySettings(_Settings):
    name: Literal["parity"]
    prompts: str | None


class Settings(_Settings):
    model: ModelSettings
    backend: BackendSettings
    check: Annotated[
        FetchSettings | ConvertSettings | TraceSettings | VerifySettings | ParitySettings,
        Field(discriminator="name"),
    ]
    receipt: str | None = None
