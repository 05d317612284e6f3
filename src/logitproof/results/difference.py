"""How two tensors differ, measured a few rows at a time."""

import hashlib
import math
from dataclasses import dataclass

import numpy as np

from logitproof.formats.stored import Array, slices

# Small enough that the passes over a chunk stay in the processor's cache.
_CHUNK_ELEMENTS, _BRIEF_CHUNK_ELEMENTS = 2**15, 2**17
# In float32, the squares of a shorter row's errors could underflow.
_LEAST_BRIEF_ENERGY = 1e-20


@dataclass(frozen=True)
class Side:
    type: str
    sha256: str | None
    """This hashes the values that were compared, in row-major order. A brief measurement leaves it out."""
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
    max_rel_error: float | None
    """It is relative to the larger of the two magnitudes, so it is at most 2. A brief measurement leaves it out."""
    max_rel_index: tuple[int, ...] | None
    mean_abs_error: float
    cosine: float | None


class _Tally:
    def __init__(self, *, hashes: bool) -> None:
        self.digest = hashlib.sha256() if hashes else None
        self.nans = self.infs = 0

    def side(self, type_name: str) -> Side:
        return Side(type_name, self.digest.hexdigest() if self.digest else None, self.nans, self.infs)


class Meter:
    """Takes the rows of two tensors in order. `masks` says that -inf on both sides is agreement.

    A `brief` meter is ten times as fast. It hashes nothing, and sums in float32 wherever that is safe.
    """

    def __init__(self, shape: tuple[int, ...], masks: bool = False, *, brief: bool = False) -> None:
        self._shape, self._masks, self._brief = shape, masks, brief
        self._tallies = _Tally(hashes=not brief), _Tally(hashes=not brief)
        self._seen = self._finite = 0
        self._largest_abs = self._largest_rel = (0.0, 0)
        self._abs_sum = self._error_along_expected = self._expected_energy = self._actual_energy = 0.0
        self._error_energies: list[Array] = []
        self._expected_energies: list[Array] = []

    def add(self, expected: Array, actual: Array) -> None:
        width = self._shape[-1]
        expected, actual = expected.reshape(-1, width), actual.reshape(-1, width)
        for rows in slices(len(expected), max(1, (_BRIEF_CHUNK_ELEMENTS if self._brief else _CHUNK_ELEMENTS) // width)):
            chunks = np.ascontiguousarray(expected[rows]), np.ascontiguousarray(actual[rows])
            if not (self._brief and self._add_briefly(*chunks)):
                self._add_chunk(*chunks)

    def extend(self, later: "Meter") -> None:
        """Takes over what another brief meter has measured of the rows that come next."""
        assert self._brief and later._brief
        for tally, other in zip(self._tallies, later._tallies, strict=True):
            tally.nans, tally.infs = tally.nans + other.nans, tally.infs + other.infs
        if later._largest_abs[0] > self._largest_abs[0]:
            self._largest_abs = later._largest_abs[0], self._seen + later._largest_abs[1]
        self._seen += later._seen
        self._finite += later._finite
        self._abs_sum += later._abs_sum
        self._error_along_expected += later._error_along_expected
        self._expected_energy += later._expected_energy
        self._actual_energy += later._actual_energy
        self._error_energies += later._error_energies
        self._expected_energies += later._expected_energies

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
            max_rel_error=None if self._brief else self._largest_rel[0],
            max_rel_index=None if self._brief else self._index(self._largest_rel[1]),
            mean_abs_error=self._abs_sum / max(self._finite, 1),
            cosine=min(1.0, max(-1.0, dot / lengths)) if lengths else None,
        )

    def _index(self, flat: int) -> tuple[int, ...]:
        return tuple(int(axis) for axis in np.unravel_index(flat, self._shape))

    @np.errstate(all="ignore")
    def _add_briefly(self, expected: Array, actual: Array) -> bool:
        """Adds the rows and returns True, unless they hold values that float32 cannot square."""
        if np.result_type(expected, actual) != np.float32:
            return False
        masked = 0
        if self._masks:
            is_masked = np.maximum(expected, actual) == -np.inf
            masked = int(np.count_nonzero(is_masked))
            expected, actual = np.where(is_masked, np.float32(0), expected), np.where(is_masked, np.float32(0), actual)
        error = actual - expected
        energies, expected_energies = (np.vecdot(each, each).astype(np.float64) for each in (error, expected))
        along, energy = float(np.vecdot(error, expected).sum(dtype=np.float64)), float(expected_energies.sum())
        if not math.isfinite(energies.sum() + energy + along) or expected_energies.min() < _LEAST_BRIEF_ENERGY:
            return False
        for tally in self._tallies:
            tally.infs += masked
        self._error_energies.append(energies)
        self._expected_energies.append(expected_energies)
        self._error_along_expected += along
        self._expected_energy += energy
        self._actual_energy += max(energy + 2 * along + float(energies.sum()), 0.0)
        self._largest_abs = self._larger(self._largest_abs, np.abs(error, out=error))
        self._abs_sum += float(np.einsum("ij->i", error).sum(dtype=np.float64))
        self._seen += error.size
        self._finite += error.size - masked
        return True

    def _add_chunk(self, expected: Array, actual: Array) -> None:
        for tally, values in zip(self._tallies, (expected, actual), strict=True):
            if tally.digest:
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


def measure(expected: Array, actual: Array, masks: bool = False, *, brief: bool = False) -> Meter:
    if expected.shape != actual.shape:
        raise ValueError(f"cannot compare shapes {expected.shape} and {actual.shape}")
    meter = Meter(expected.shape, masks, brief=brief)
    meter.add(expected, actual)
    return meter


def largest_of_blocks(magnitudes: Array, block: int) -> Array:
    """Takes float32 rows with no negative value, and returns the largest of each run of `block` in a row."""
    # Magnitudes have the order of their bits, and NumPy finds the largest whole number several times faster.
    bits = np.ascontiguousarray(magnitudes).view(np.uint32).ravel()
    largest = np.maximum.reduceat(bits, np.arange(0, bits.size, block))
    return np.asarray(largest.view(np.float32).reshape(len(magnitudes), -1))


def ratio(error: Array | np.floating, scale: Array | np.floating) -> Array:
    """Divides an error by a scale. No error gives 0, and one that cannot be measured gives infinity, never NaN."""
    with np.errstate(all="ignore"):
        quotient = np.where(error == 0, 0.0, error / scale)
    return np.where(np.isnan(quotient), np.inf, quotient)
