"""Collects a module's planters."""

from collections.abc import Callable
from typing import TypeVar

Planter = TypeVar("Planter", bound=Callable[..., int | None])


class Planters(dict[str, tuple[str, Planter]]):
    """Maps each planter's name to its cause and to the planter, which returns the first block that it affects."""

    def __call__(self, cause: str) -> Callable[[Planter], Planter]:
        def register(planter: Planter) -> Planter:
            self[planter.__name__] = cause, planter
            return planter

        return register
