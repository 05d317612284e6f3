"""Derives a direction from captured pairs, and tells whether the pairs separate at all. All is float64."""

import numpy as np

from logitproof.errors import InputError
from logitproof.formats.stored import Array

_SHUFFLES = 999


def differences(positive: Array, negative: Array, *, per_stream: bool) -> Array:
    """Subtracts arrays of `[pairs, streams, width]`. Unless `per_stream`, the streams are averaged into one."""
    gaps = positive.astype(np.float64) - negative
    if not np.isfinite(gaps).all():
        raise InputError("the model's activations are not finite; verify it")
    return gaps if per_stream else gaps.mean(axis=1, keepdims=True)


def direction(gaps: Array, method: str) -> Array:
    """Returns `[streams, width]`: the mean difference, or its part along the differences' first principal axis."""
    mean: Array = gaps.mean(axis=0)
    if method == "pca":
        # Not centred: centring would take away the very shift that the pairs share.
        axes = np.linalg.svd(gaps.swapaxes(0, 1), full_matrices=False)[2][:, 0]
        return np.asarray(axes * (axes * mean).sum(axis=1, keepdims=True))
    return mean


def separation(gaps: Array) -> dict[str, float]:
    """Each pair is held out in turn, and counts if the mean of the others puts it in the right order."""
    rows = gaps.reshape(len(gaps), -1)
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (_SHUFFLES + 1, len(rows)))
    signs[0] = 1
    products = rows @ rows.T
    np.fill_diagonal(products, 0)
    margins = signs * (signs @ products)
    accuracy, strength = (margins > 0).mean(axis=1), margins.sum(axis=1)
    return {
        "separation.accuracy": float(accuracy[0]),
        "separation.shuffled_accuracy": float(accuracy[1:].mean()),
        "separation.p_value": float((strength >= strength[0] - 1e-9 * abs(strength[0])).mean()),
    }


def random_like(values: Array) -> Array:
    noise = np.random.default_rng(0).standard_normal(values.shape)
    return np.asarray(noise * np.linalg.norm(values) / np.linalg.norm(noise))
