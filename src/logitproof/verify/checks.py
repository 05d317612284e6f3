"""The checks that judge or trace a model."""

from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
)

from logitproof.errors import suggestion
from logitproof.formats.validation import Closed, comma_separated
from logitproof.results.causes import CAUSES


def _allowable(given: list[str]) -> list[str]:
    """Sorted, so that the same wishes in another order are the same run."""
    names, known = {name.strip().lower() for each in given for name in each.split(",")}, {*CAUSES, "inconclusive"}
    if unknown := names - known:
        raise ValueError(f"{min(unknown)!r} is no cause; {suggestion(min(unknown), known)}")
    return sorted(names)


class TraceSettings(Closed):
    name: Literal["trace"]
    out: str
    prompts: str | None
    index: NonNegativeInt
    taps: list[str]
    max_tokens: PositiveInt


class VerifySettings(Closed):
    name: Literal["verify"]
    html: str | None
    prompts: str | None
    max_tokens: PositiveInt
    allow: Annotated[list[str], BeforeValidator(comma_separated), AfterValidator(_allowable)] = Field([])
    strict: bool = False


class ParitySettings(Closed):
    name: Literal["parity"]
    prompts: str | None
