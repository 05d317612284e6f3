"""How far apart two of an embedding model's vectors are."""

import numpy as np

from logitproof.formats.stored import Array


def cosine_distance(expected: Array, actual: Array) -> float:
    """Returns 1 - cosine. It uses the unit vectors' difference, so that a small distance keeps its digits."""
    with np.errstate(all="ignore"):
        first, second = (
            each.astype(np.float64) / np.linalg.norm(each.astype(np.float64)) for each in (expected, actual)
        )
        return float(np.nan_to_num(np.square(first - second).sum() / 2, nan=np.inf))
