"""RoPE of every kind, as one divisor for each frequency and one magnitude."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from logitproof.formats.thresholds import threshold
from logitproof.graph.step import Mismatch, Mistake, Op, setting


@dataclass(frozen=True)
class Yarn:
    factor: float
    original_context: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    whole_bounds: bool = True
    """True if the bounds of the blend are rounded to whole pairs."""

    @property
    def magnitude(self) -> float:
        return 1 + 0.1 * math.log(max(self.factor, 1))

    def factors(self, base: float, pairs: int) -> tuple[float, ...]:
        """Returns each frequency's divisor. Fast pairs keep their frequency, and slow ones are divided by `factor`."""

        def pair_turning(times: float) -> float:
            return pairs * math.log(self.original_context / (2 * math.pi * times)) / (math.log(base) or 1e-9)

        first, last = pair_turning(self.beta_fast), pair_turning(self.beta_slow)
        if self.whole_bounds:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        divided = np.clip((np.arange(pairs) - first) / ((last - first) or 1e-3), 0, 1)
        return tuple((1 / (divided / self.factor + 1 - divided)).tolist())


_ROUNDING = threshold("file.rope_rounding")
STILL = float(np.float32(1e30))
"""A pair with this factor does not turn."""


@dataclass(frozen=True, kw_only=True)
class Rope(Op):
    base: float = setting("rope_base", "The RoPE base")
    factors: tuple[float, ...] = setting("rope_scaling", "The divisor of frequency", rounding=_ROUNDING)
    """Each pair's frequency is divided by its factor."""
    magnitude: float = setting("rope_scaling", "RoPE's magnitude", 1.0, rounding=_ROUNDING)
    """Multiplies the rotated elements."""
    long_factors: tuple[float, ...] = setting(
        "rope_scaling", "On a long prompt, the divisor of frequency", (), rounding=_ROUNDING
    )
    long_after: int = setting("rope_scaling", "LongRoPE's original context", 0)
    """LongRoPE uses `long_factors` throughout a sequence that has more tokens than this."""
    unrotated: int = setting("rotary_dim", "The part of a head that is not rotated", 0)
    adjacent: bool = setting("rope_pairing", "Rotating neighbours together", False)
    """If false, element i is paired with element i + pairs."""
    applied: bool = setting("rotary_dim", "Using RoPE in this block", True, shared=True)
    trailing: bool = setting("rotary_dim", "Rotating the end of a head, and not its start", False)
    backward: bool = setting("rope_pairing", "Rotating backward", False)
    lag: int = setting("position_offset", "What is taken off each position", 0)
    yarn: Yarn | None = field(default=None, compare=False)
    """GGUF stores these parameters instead of the `factors` that follow from them."""

    @property
    def copies(self) -> bool:
        return not self.applied

    @property
    def size(self) -> int:
        """The number of elements of a head that are rotated."""
        return 2 * len(self.factors)

    @property
    def head_size(self) -> int:
        return self.size + self.unrotated

    @property
    def partners(self) -> tuple[slice, slice]:
        """The slices of a head that hold the pairs' first elements and their second ones."""
        first = self.unrotated if self.trailing else 0
        middle, end = first + self.size // 2, first + self.size
        return (
            (slice(first, end, 2), slice(first + 1, end, 2))
            if self.adjacent
            else (slice(first, middle), slice(middle, end))
        )

    def factors_for(self, tokens: int) -> tuple[float, ...]:
        return self.long_factors if self.long_factors and tokens > self.long_after else self.factors

    def with_base(self, base: float) -> Self:
        return replace(self, base=base, factors=self.yarn.factors(base, self.size // 2) if self.yarn else self.factors)

    def unscaled(self, factor: float = 1.0) -> Self:
        return replace(self, factors=(factor,) * len(self.factors), long_factors=(), long_after=0, yarn=None)

    def mismatches(self, found: Self) -> Iterator[Mismatch]:
        if not (self.applied and found.applied):
            yield from Op.mismatches(self, replace(self, applied=found.applied))
            return
        # YaRN's factors follow from the base, and all factors from the size. Neither is to be reported twice.
        rebased = self if self.base == found.base else self.with_base(found.base)
        if self.base != found.base:
            changes = {"base": found.base, "factors": rebased.factors}
            yield Mismatch("rope_base", "The RoPE base", self.base, found.base, changes)
        if self.size != found.size:
            changes = {name: getattr(found, name) for name in ("factors", "long_factors", "unrotated")}
            yield Mismatch("rotary_dim", "The rotated part of a head", self.size, found.size, changes)
            return
        for each in Op.mismatches(rebased, found):
            yield self._of_factors(each, found) if "factors" in each.changes else each

    def mistakes(self) -> Iterator[Mistake]:
        if not self.applied:
            yield Mistake("rotary_dim", "The engine uses RoPE in a block that has none.", {"applied": True})
        if self.trailing:
            yield Mistake(
                "rotary_dim", "The engine rotates the start of each head, and not its end.", {"trailing": False}
            )
        if self.backward:
            yield Mistake(
                "rope_pairing", "The engine rotates the heads' outputs forward, and not back.", {"backward": False}
            )
        if self.lag:
            yield Mistake("position_offset", "The engine gives a compressed key its last token's position.", {"lag": 0})

    def _of_factors(self, mismatch: Mismatch, found: Self) -> Mismatch:
        if self.yarn and found.yarn == replace(self.yarn, whole_bounds=True) != self.yarn:
            mismatch = replace(mismatch, label=f"With YaRN's bounds rounded to whole pairs, t{mismatch.label[1:]}")
        return replace(mismatch, changes={**mismatch.changes, "yarn": found.yarn})


def single(value: float) -> float:
    """Rounds to float32, as GGUF stores the value."""
    return float(np.float32(value))
