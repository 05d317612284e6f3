"""Measures how near the reference comes to one wrong tap with some faults planted, and fits their values."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import numpy as np

from logitproof.engines.reference import Reference
from logitproof.formats.stored import Array
from logitproof.graph.numpy_ops import NumpyCall
from logitproof.progress import Advance
from logitproof.verify.judges.faults import Fault
from logitproof.verify.judges.spans import Span, rerun

Faults = tuple[Fault, ...]

_STEPS = 16
_NUDGE = 0.02
"""The step in a value's logarithm that gives its derivative. A much smaller one would drown in float32 rounding."""
_LONGEST_STRIDE = 2.5


class OutOfTries(Exception):
    pass


@dataclass
class Tries:
    left: float
    advance: Advance

    def spend(self, amount: float) -> None:
        self.advance(amount)
        self.left -= amount
        if self.left < 0:
            raise OutOfTries


class Fitted(Protocol):
    """A dataclass for a mistake that may have a value to fit."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    @property
    def value(self) -> Any: ...

    @property
    def guesses(self) -> tuple[float, ...]: ...


Tried = TypeVar("Tried", bound=Fitted)


class MistakeFit(ABC, Generic[Tried]):
    """Fits the values of some mistakes, whichever reference they are planted in."""

    @abstractmethod
    def _residual(self, faults: tuple[Tried, ...]) -> Array:
        """Returns each row's relative error against the engine, with these mistakes in the reference."""

    def misfit(self, faults: tuple[Tried, ...]) -> float:
        """Returns the mean relative error of a row."""
        return _mean_length(self._residual(faults))

    def likeness(self, fault: Tried) -> float:
        """Returns the cosine between what the fault does and the engine's error. A fitted value may go either way."""
        honest = self._honest_residual
        effect = (honest - self._residual((fault,))).ravel()
        cosine = float(effect @ honest.ravel()) / (float(np.linalg.norm(effect) * np.linalg.norm(honest)) or 1)
        return abs(cosine) if fault.guesses else cosine

    @cached_property
    def _honest_residual(self) -> Array:
        return self._residual(())

    def fitted(self, base: tuple[Tried, ...], fault: Tried) -> tuple[tuple[Tried, ...], float]:
        """Returns all the faults together with the values that fit best, and the misfit that remains."""
        if not fault.guesses:
            return self.refitted((*base, fault))
        starts = [(*base, replace(fault, value=guess)) for guess in dict.fromkeys(fault.guesses)]
        return self.refitted(min(starts, key=self.misfit))

    def refitted(self, faults: tuple[Tried, ...]) -> tuple[tuple[Tried, ...], float]:
        """Runs Gauss-Newton on the logarithms of the values, and gives up as soon as that gains little."""
        free = [index for index, fault in enumerate(faults) if fault.guesses]
        residual = self._residual(faults)
        for _ in range(_STEPS if free else 0):
            before = _mean_length(residual)
            slopes = np.stack([self._residual(_moved(faults, [index], [_NUDGE])) - residual for index in free], axis=-1)
            stride, promised = _best_stride(residual, slopes / _NUDGE)
            start = faults
            # A stride that promises much and gains little has overshot.
            for part in (1, 1 / 2, 1 / 5) if promised < 0.9 * before else (1,):
                moved = _moved(start, free, (part * stride).tolist())
                if _mean_length(remaining := self._residual(moved)) < _mean_length(residual):
                    faults, residual = moved, remaining
                if _mean_length(residual) < 0.7 * before:
                    break
            if not 0 < _mean_length(residual) < 0.95 * before:
                break
        return faults, _mean_length(residual)

    def rounded(self, faults: tuple[Tried, ...]) -> tuple[Tried, ...]:
        """Returns the faults with each value in as few digits as fit about as well."""
        allowed = 1.1 * self.misfit(faults)
        for index, fault in enumerate(faults):
            for digits in range(1, 7) if fault.guesses else ():
                short = replace(fault, value=float(f"{fault.value:.{digits}g}"))
                if self.misfit(tried := (*faults[:index], short, *faults[index + 1 :])) <= allowed:
                    faults = tried
                    break
        return faults


class Target(MistakeFit[Fault]):
    def __init__(self, reference: Reference, span: Span, tap: str, tries: Tries, first: int, price: float = 1) -> None:
        """Only the tokens from `first` on count, so that the rounding of many right ones does not drown the fault."""
        self._rows = slice(int(np.searchsorted(span.rows(tap), first)), None)
        self._reference, self._span, self._tap, self._tries, self._price = reference, span, tap, tries, price
        self.expected = self._rerun(())
        self.actual = span.shown(tap, self.expected)
        finite = (np.nan_to_num(each.astype(np.float64), posinf=0, neginf=0) for each in (self.expected, self.actual))
        lengths = [np.linalg.norm(each, axis=-1) for each in finite]
        scale = np.maximum(*lengths)[..., None]
        self._scale = np.maximum(scale, max(float(np.median(scale)) / 10, 1e-30))

    def _rerun(self, faults: Faults) -> Array:
        def observe(call: NumpyCall, value: Array) -> Array:
            tap = call.step.tap
            return self._span.as_shown(tap, value) if tap == self._tap else self._span.carried(tap, value)

        self._tries.spend(self._price)
        return rerun(self._reference, self._span, observe, faults, [self._tap])

    def _residual(self, faults: Faults) -> Array:
        try:
            expected = self._rerun(faults)
            actual = self._span.shown(self._tap, expected)
            with np.errstate(all="ignore"):
                gap = np.where(expected == actual, 0, (expected.astype(np.float64) - actual) / self._scale)
        except ValueError:
            # With these faults a tensor would have another shape than the engine's has, so they explain nothing.
            gap = np.full(self.actual.shape, 1e6)
        # A key that is masked on one side only counts as much as a whole wrong row.
        return np.nan_to_num(gap[..., self._rows, :], nan=1, posinf=1, neginf=1).clip(-1e6, 1e6)


def _best_stride(residual: Array, slopes: Array) -> tuple[Array, float]:
    """Returns the best step, and the misfit that it would leave if all were linear. Outlying rows count little."""
    sizes = np.linalg.norm(residual, axis=-1, keepdims=True), np.linalg.norm(slopes, axis=(-1, -2))[..., None]
    usual = [float(np.quantile(size, 0.75)) or float(size.max()) or 1.0 for size in sizes]
    weight = np.minimum(*(limit / np.maximum(size, limit) for size, limit in zip(sizes, usual, strict=True)))
    weighted = (slopes * weight[..., None]).reshape(-1, slopes.shape[-1])
    stride = np.linalg.lstsq(weighted, -(residual * weight).ravel())[0]
    return stride.clip(-_LONGEST_STRIDE, _LONGEST_STRIDE), _mean_length(residual + slopes @ stride)


def _mean_length(residual: Array) -> float:
    return float(np.linalg.norm(residual, axis=-1).mean())


def _moved(faults: tuple[Tried, ...], free: Sequence[int], strides: Sequence[float]) -> tuple[Tried, ...]:
    factors = dict(zip(free, map(math.exp, strides), strict=True))
    return tuple(
        replace(fault, value=fault.value * factors[at]) if at in factors else fault for at, fault in enumerate(faults)
    )
