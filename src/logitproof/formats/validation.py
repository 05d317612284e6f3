"""Shapes that refuse unknown keys and placeholders, and pydantic's report on a file as one line."""

from collections.abc import Collection
from typing import Annotated, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator

from logitproof.errors import InputError, suggestion

Schema = TypeVar("Schema", bound=BaseModel)


class Closed(BaseModel):
    """Its instances are frozen, and it refuses any key that is not one of its fields."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, values: object) -> object:
        for key in values if isinstance(values, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key {key!r}; {suggestion(key, cls.model_fields)}")
        return values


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
    if problem["type"] == "model_type":
        message = "expected keys with their values"
    return f"{place}: {message}" if place else message


def validated(schema: type[Schema], values: object, origin: object) -> Schema:
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        raise InputError(f"{origin}: {first_problem(error)}") from error


def comma_separated(items: object) -> object:
    return items.split(",") if isinstance(items, str) else items


def causes_among(given: list[str], known: Collection[str]) -> list[str]:
    """Validates the causes that an option names. They are sorted, so that another order is the same run."""
    names = {name.strip().lower() for each in given for name in each.split(",")}
    if unknown := names - set(known):
        raise ValueError(f"{min(unknown)!r} is no cause; {suggestion(min(unknown), known)}")
    return sorted(names)
