"""RoPE of every kind, as one divisor for each frequency and one magnitude."""

import math
from dataclasses import dataclass, field, replace

import numpy as np


@dataclass(frozen=True)
class Yarn:
    factor: float
    original_context: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0

    @property
    def magnitude(self) -> float:
        return 1 + 0.1 * math.log(max(self.factor, 1))

    def factors(self, base: float, pairs: int) -> tuple[float, ...]:
        """Pairs that turn often within the original context keep their frequency, slow ones are divided."""

        def pair_turning(times: float) -> float:
            return pairs * math.log(self.original_context / (2 * math.pi * times)) / (math.log(base) or 1e-9)

        first = max(math.floor(pair_turning(self.beta_fast)), 0)
        last = min(math.ceil(pair_turning(self.beta_slow)), 2 * pairs - 1)
        divided = np.clip((np.arange(pairs) - first) / ((last - first) or 1e-3), 0, 1)
        return tuple((1 / (divided / self.factor + 1 - divided)).tolist())


@dataclass(frozen=True)
class Rotary:
    base: float
    factors: tuple[float, ...]
    """What each frequency is divided by. Elements beyond these pairs are not rotated."""
    magnitude: float = 1.0
    """Multiplies the rotated elements."""
    long_factors: tuple[float, ...] = ()
    long_after: int = 0
    """LongRoPE uses `long_factors` throughout a sequence that has more tokens than this."""
    yarn: Yarn | None = field(default=None, compare=False)
    """What `factors` were made from, which is what GGUF stores."""

    @property
    def size(self) -> int:
        return 2 * len(self.factors)

    def factors_for(self, tokens: int) -> tuple[float, ...]:
        return self.long_factors if self.long_factors and tokens > self.long_after else self.factors

    def with_base(self, base: float) -> "Rotary":
        return replace(self, base=base, factors=self.yarn.factors(base, self.size // 2) if self.yarn else self.factors)


def single(value: float) -> float:
    """As GGUF stores it."""
    return float(np.float32(value))
