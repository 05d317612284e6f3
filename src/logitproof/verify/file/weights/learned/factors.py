"""Finds the exact factor that a converter took from the config, since rounding biases a fitted one."""

import math
import re
from collections.abc import Iterator
from itertools import combinations
from typing import Any

_OF_A_FACTOR = re.compile(r"mult|scal|factor|alpha|coef")


class Factors:
    def __init__(self, config: dict[str, Any], width: int) -> None:
        numbers = [(key, value) for key, value in _numbers(config) if 0 < value < 2**31]
        named = [float(value) for key, value in numbers if _OF_A_FACTOR.search(key)]
        ranks = [1, *(value for key, value in numbers if key.endswith("rank"))]
        self._by_simplicity = [
            set(named),
            {first * second for first, second in combinations(named, 2)},
            {1 / each for each in named} | {math.sqrt(width / rank) ** sign for rank in ranks for sign in (1, -1)},
        ]

    def declared(self, fitted: float, tolerance: float) -> float | None:
        """Returns the config's factor that is nearest to a fitted one, if one is within this relative tolerance."""
        errors = [{each: abs(fitted / each - 1) for each in group} for group in self._by_simplicity]
        # A simpler factor wins unless another is clearly nearer.
        near = [
            (error + rank * tolerance / 4, each)
            for rank, group in enumerate(errors)
            for each, error in group.items()
            if error <= tolerance
        ]
        return min(near)[1] if near else None

    def exact(self, fitted: float, tolerance: float) -> float:
        """Returns the config's factor, or else a power of two, or else the fitted one."""
        power = math.copysign(2.0 ** round(math.log2(abs(fitted))), fitted)
        return self.declared(fitted, tolerance) or (power if abs(fitted / power - 1) <= tolerance else fitted)


def _numbers(value: Any, key: str = "") -> Iterator[tuple[str, float]]:
    if isinstance(value, dict):
        for inner, each in value.items():
            yield from _numbers(each, inner)
    elif isinstance(value, list):
        for each in value[:16]:
            yield from _numbers(each, key)
    elif type(value) in (int, float):
        yield key, value
