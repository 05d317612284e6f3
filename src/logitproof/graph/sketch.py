"""A matrix's sketch is all that it takes to check a product with it: y = W x only if R y = (R W) x, for a random R."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np

from logitproof.formats.stored import Array
from logitproof.formats.thresholds import threshold

PROJECTIONS = int(threshold("projections.count"))


@lru_cache(maxsize=32)
def directions(length: int) -> Array:
    """Returns R's transpose, as `[length, PROJECTIONS]`. On average, a vector's projections have its own length."""
    random = np.random.default_rng([int(threshold("projections.seed")), length])
    return np.asarray(random.standard_normal((length, PROJECTIONS), np.float32) / np.float32(PROJECTIONS**0.5))


@dataclass(frozen=True)
class Sketch:
    projected: Array
    """R W, as `[PROJECTIONS, columns]`."""
    column_energy: Array
    """The sum of the squares in each column."""

    @classmethod
    def of_slab(cls, values: Array, rows: slice, row_count: int) -> Self:
        """Sketches some of a matrix's rows. The sketches of all its slabs add up to its own."""
        with np.errstate(all="ignore"):
            return cls(directions(row_count)[rows].T @ values, np.einsum("ij,ij->j", values, values))

    @staticmethod
    def nbytes(columns: int) -> int:
        return 4 * (PROJECTIONS + 1) * columns

    def __add__(self, other: Self) -> Self:
        with np.errstate(all="ignore"):
            return type(self)(self.projected + other.projected, self.column_energy + other.column_energy)
