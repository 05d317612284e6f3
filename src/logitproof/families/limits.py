"""The types of settings. Each carries its limits, which hold for `config.json` and for a GGUF alike."""

import math
from functools import cache
from typing import Annotated, Any

from pydantic import AfterValidator, TypeAdapter

NOT_GIVEN: Any = object()
"""This marks a missing value where None is a value."""
MAX_COUNT = 4096
"""No model has more blocks, heads, experts or elements in a head than this."""


def between(low: float, high: float) -> AfterValidator:
    def check(value: float) -> float:
        if isinstance(value, float) and not math.isfinite(value):
            raise ValueError(f"{value} is not a finite number")
        if not low <= value <= high:
            raise ValueError(f"{value} is not between {low} and {high}")
        return value

    return AfterValidator(check)


Count = Annotated[int, between(1, MAX_COUNT)]
CountOrZero = Annotated[int, between(0, MAX_COUNT)]
Size = Annotated[int, between(1, 2**32 - 1)]
SizeOrZero = Annotated[int, between(0, 2**32 - 1)]
# These stay within the range of float32, which is what GGUF stores.
Positive = Annotated[float, between(1e-37, 1e38)]
NonNegative = Annotated[float, between(0, 1e38)]
Finite = Annotated[float, between(-1e38, 1e38)]


@cache
def validator(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)
