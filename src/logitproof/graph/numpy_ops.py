"""The arithmetic of the NumPy reference. Each function keeps the float type of its input."""

import math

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


def rope(x: Array, angles: Array, head_size: int, magnitude: float = 1) -> Array:
    """Turns element i of each head together with element i + pairs, and leaves any beyond those."""
    pairs = angles.shape[1]
    first, second, rest = np.split(x.reshape(len(x), -1, head_size), [pairs, 2 * pairs], axis=2)
    cos, sin = ((magnitude * wave(angles)).astype(x.dtype)[:, None] for wave in (np.cos, np.sin))
    return np.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=2).reshape(x.shape)


def split_heads(x: Array, head_size: int) -> Array:
    """`[tokens, heads * size]` as `[heads, tokens, size]`."""
    return x.reshape(len(x), -1, head_size).transpose(1, 0, 2)


def join_heads(x: Array) -> Array:
    return x.transpose(1, 0, 2).reshape(x.shape[1], -1)


def mask_future(scores: Array) -> Array:
    """The queries are the last of the keys, so the mask is rectangular when a cache holds earlier ones."""
    queries, keys = scores.shape[-2:]
    return np.where(np.arange(keys) > np.arange(keys - queries, keys)[:, None], -np.inf, scores)


def mask_distant(scores: Array, window: int) -> Array:
    queries, keys = scores.shape[-2:]
    return np.where(np.arange(keys) <= np.arange(keys - queries, keys)[:, None] - window, -np.inf, scores)


def soft_cap(x: Array, cap: float | None) -> Array:
    return x if cap is None else cap * np.tanh(x / cap)


def softmax(x: Array) -> Array:
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    result: Array = powers / powers.sum(axis=-1, keepdims=True)
    return result


def silu(x: Array) -> Array:
    # exp overflows to infinity for a very negative x, which rightly gives zero.
    result: Array = x / (1 + np.exp(-x))
    return result


def sigmoid(x: Array) -> Array:
    result: Array = 1 / (1 + np.exp(-x))
    return result


def gelu_tanh(x: Array) -> Array:
    result: Array = x * sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))
    return result


def gelu_erf(x: Array) -> Array:
    result: Array = x * np.vectorize(math.erfc, [x.dtype])(-x / math.sqrt(2)) / 2
    return result


def largest(x: Array, count: int) -> Array:
    """The columns of each row's largest values, in ascending order. The lowest column wins a tie."""
    return np.sort(np.argsort(-x, axis=1, kind="stable")[:, :count], axis=1)
