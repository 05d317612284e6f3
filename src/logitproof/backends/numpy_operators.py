"""The arithmetic of the NumPy reference. Each function keeps the float type of its input."""

import numpy as np

from logitproof.formats.stored import Array


def product(x: Array, weight: Array) -> Array:
    """`weight` is `[outputs, inputs]`."""
    result: Array = x @ weight.astype(x.dtype, copy=False).T
    return result


def rms_norm(x: Array, weight: Array, epsilon: float) -> Array:
    result: Array = x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + epsilon) * weight
    return result


def rope_angles(positions: Array, base: float, factors: tuple[float, ...]) -> Array:
    """`[tokens, pairs]`, always in float64 so that the reference does not lose accuracy with position."""
    pairs = len(factors)
    return np.outer(positions, base ** (-np.arange(pairs) / pairs) / np.array(factors))


def rope(x: Array, angles: Array) -> Array:
    """Turns element i of each head together with element i + half."""
    halves = x.reshape(len(x), -1, 2, angles.shape[1])
    first, second = halves[:, :, 0], halves[:, :, 1]
    cos, sin = np.cos(angles).astype(x.dtype)[:, None], np.sin(angles).astype(x.dtype)[:, None]
    return np.stack([first * cos - second * sin, second * cos + first * sin], axis=2).reshape(x.shape)


def split_heads(x: Array, head_size: int) -> Array:
    """`[tokens, heads * size]` as `[heads, tokens, size]`."""
    return x.reshape(len(x), -1, head_size).transpose(1, 0, 2)


def join_heads(x: Array) -> Array:
    return x.transpose(1, 0, 2).reshape(x.shape[1], -1)


def mask_future(scores: Array) -> Array:
    """The queries are the last of the keys, so the mask is rectangular when a cache holds earlier ones."""
    queries, keys = scores.shape[-2:]
    return np.where(np.arange(keys) > np.arange(keys - queries, keys)[:, None], -np.inf, scores)


def softmax(x: Array) -> Array:
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    result: Array = powers / powers.sum(axis=-1, keepdims=True)
    return result


def silu(x: Array) -> Array:
    # exp overflows to infinity for a very negative x, which rightly gives zero.
    with np.errstate(over="ignore"):
        result: Array = x / (1 + np.exp(-x))
    return result
