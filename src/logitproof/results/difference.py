"""How two tensors differ, measured in float64 a few rows at a time."""

import hashlib
import math
from dataclasses import dataclass

import numpy as np

from logitproof.formats.stored import Array

# Small enough that the passes over a chunk stay in the processor's cache.
_CHUNK_ELEMENTS = 2**15


@dataclass(frozen=True)
class Side:
    type: str
    sha256: str
    """This hashes the values that were compared, in row-major order."""
    nan_count: int
    inf_count: int


@dataclass(frozen=True)
class Difference:
    """Errors and the cosine cover the elements that are finite on both sides."""

    shape: tuple[int, ...]
    expected: Side
    actual: Side
    max_abs_error: float
    max_abs_index: tuple[int, ...]
    max_rel_error: float
    """It is relative to the larger of the two magnitudes, so it is at most 2."""
    max_rel_index: tuple[int, ...]
    mean_abs_error: float
    cosine: float | None


class _Tally:
    def __init__(self) -> None:
        self.digest = hashlib.sha256()
        self.nans = self.infs = 0

    def side(self, type_name: str) -> Side:
        return Side(type_name, self.digest.hexdigest(), self.nans, self.infs)


class Meter:
    """Takes the rows of two tensors in order. `masks` says that -inf on both sides is agreement."""

    def __init__(self, shape: tuple[int, ...], masks: bool = False) -> None:
        self._shape, self._masks = shape, masks
        self._tallies = _Tally(), _Tally()
        self._seen = self._finite = 0
        self._largest_abs = self._largest_rel = (0.0, 0)
        self._abs_sum = self._error_along_expected = self._expected_energy = self._actual_energy = 0.0
        self._error_energies: list[Array] = []
        self._expected_energies: list[Array] = []

    def add(self, expected: Array, actual: Array) -> None:
        width = self._shape[-1]
        expected, actual = expected.reshape(-1, width), actual.reshape(-1, width)
        step = max(1, _CHUNK_ELEMENTS // width)
        for first in range(0, len(expected), step):
            rows = slice(first, first + step)
            self._add_chunk(np.ascontiguousarray(expected[rows]), np.ascontiguousarray(actual[rows]))

    @property
    def row_errors(self) -> Array:
        """Returns the length of each row's error, which is infinite if the row holds a NaN or a stray infinity."""
        return np.asarray(np.sqrt(np.concatenate(self._error_energies)))

    @property
    def row_norms(self) -> Array:
        return np.asarray(np.sqrt(np.concatenate(self._expected_energies)))

    @property
    def relative_error(self) -> float:
        return float(ratio(np.linalg.norm(self.row_errors), np.linalg.norm(self.row_norms)))

    @property
    def gain(self) -> float:
        """Returns the factor that takes `expected` closest to `actual`."""
        return 1 + self._error_along_expected / self._expected_energy if self._expected_energy else 1.0

    def difference(self, expected_type: str, actual_type: str) -> Difference:
        lengths = math.sqrt(self._expected_energy * self._actual_energy)
        dot = self._expected_energy + self._error_along_expected
        return Difference(
            shape=self._shape,
            expected=self._tallies[0].side(expected_type),
            actual=self._tallies[1].side(actual_type),
            max_abs_error=self._largest_abs[0],
            max_abs_index=self._index(self._largest_abs[1]),
            max_rel_error=self._largest_rel[0],
            max_rel_index=self._index(self._largest_rel[1]),
            mean_abs_error=self._abs_sum / max(self._finite, 1),
            cosine=min(1.0, max(-1.0, dot / lengths)) if lengths else None,
        )

    def _index(self, flat: int) -> tuple[int, ...]:
        return tuple(int(axis) for axis in np.unravel_index(flat, self._shape))

    def _add_chunk(self, expected: Array, actual: Array) -> None:
        for tally, values in zip(self._tallies, (expected, actual), strict=True):
            tally.digest.update(values.data)
        finite = np.isfinite(expected) & np.isfinite(actual)
        finite_count = int(np.count_nonzero(finite))
        spoiled = None
        if finite_count < finite.size:
            spoiled = self._count_nonfinite(expected, actual, finite)
            expected, actual = np.where(finite, expected, 0), np.where(finite, actual, 0)
        expected, actual = expected.astype(np.float64), actual.astype(np.float64)
        error = actual - expected
        energies = np.einsum("ij,ij->i", error, error)
        self._error_energies.append(energies if spoiled is None else np.where(spoiled, np.inf, energies))
        self._expected_energies.append(np.einsum("ij,ij->i", expected, expected))
        self._actual_energy += float(np.einsum("ij,ij->", actual, actual))
        self._expected_energy += float(self._expected_energies[-1].sum())
        if energies.any():
            self._error_along_expected += float(np.einsum("ij,ij->", error, expected))
            error = np.abs(error, out=error)
            self._abs_sum += float(error.sum())
            self._largest_abs = self._larger(self._largest_abs, error)
            # These are our own copies, so they can be overwritten.
            magnitude = np.maximum(np.abs(expected, out=expected), np.abs(actual, out=actual), out=actual)
            magnitude += np.finfo(np.float64).tiny
            self._largest_rel = self._larger(self._largest_rel, np.divide(error, magnitude, out=error))
        self._seen += finite.size
        self._finite += finite_count

    def _count_nonfinite(self, expected: Array, actual: Array, finite: Array) -> Array:
        for tally, values in zip(self._tallies, (expected, actual), strict=True):
            tally.nans += int(np.count_nonzero(np.isnan(values)))
            tally.infs += int(np.count_nonzero(np.isinf(values)))
        sound = finite | ((expected == -np.inf) & (actual == -np.inf)) if self._masks else finite
        return np.asarray(~sound.all(axis=1))

    def _larger(self, best: tuple[float, int], values: Array) -> tuple[float, int]:
        index = int(values.argmax())
        value = float(values.flat[index])
        return (value, self._seen + index) if value > best[0] else best


def measure(expected: Array, actual: Array, masks: bool = False) -> Meter:
    if expected.shape != actual.shape:
        raise ValueError(f"cannot compare shapes {expected.shape} and {actual.shape}")
    meter = Meter(expected.shape, masks)
    meter.add(expected, actual)
    return meter


def ratio(error: Array | np.floating, scale: Array | np.floating) -> Array:
    """Divides an error by a scale. No error gives 0, and one that cannot be measured gives infinity, never NaN."""
    with np.errstate(all="ignore"):
        quotient = np.where(error == 0, 0.0, error / scale)
    return np.where(np.isnan(quotient), np.inf, quotient)
