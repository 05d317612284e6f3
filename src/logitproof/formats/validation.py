"""Field types that refuse placeholders, and pydantic's report on a file as one line."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, Field, ValidationError

from logitproof.errors import InputError

Shape = TypeVar("Shape", bound=BaseModel)


def _not_a_made_up_hash(digest: str) -> str:
    # A real SHA-256 has so few distinct digits less than once in 10^18.
    if len(set(digest)) < 8:
        raise ValueError("a placeholder, not a hash")
    return digest


def _not_a_placeholder(text: str) -> str:
    if text.strip().lower() in ("", "todo", "tbd", "unknown", "n/a", "none", "null", "placeholder", "???", "..."):
        raise ValueError(f"{text!r} is a placeholder")
    return text


Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$"), AfterValidator(_not_a_made_up_hash)]
Text = Annotated[str, AfterValidator(_not_a_placeholder)]


def first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    place = ".".join(str(part) for part in problem["loc"])
    message = problem["msg"].removeprefix("Value error, ")
    return f"{place}: {message}" if place else message


def validated(shape: type[Shape], values: Mapping[str, Any], origin: object) -> Shape:
    try:
        return shape.model_validate(values)
    except ValidationError as error:
        raise InputError(f"{origin}: {first_problem(error)}") from error
