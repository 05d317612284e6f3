"""Turns pydantic's report on a user's file into one line."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from logitproof.errors import InputError

Shape = TypeVar("Shape", bound=BaseModel)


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
