"""Measures what a vector does to held-out pairs, and what it costs on neutral text."""

import numpy as np

from logitproof.backends.steering.base import Prompts, Steerable
from logitproof.compare.logits import logit_distance
from logitproof.errors import InputError
from logitproof.formats.stored import Array
from logitproof.formats.vectors import Vector


class Gauge:
    def __init__(self, steerable: Steerable, start: Prompts, goal: Prompts, neutral: Prompts) -> None:
        """A vector should make each prompt of `start` continue as its partner in `goal` does."""
        self._steerable, self._start, self._neutral = steerable, start, neutral
        self._goal, self._calm = steerable.probe(goal), steerable.probe(neutral, every_position=True)
        self._gap = _mean_kl(self._goal, steerable.probe(start))
        if not 0 < self._gap < np.inf:
            raise InputError("the held-out pairs give the same predictions on both sides, or ones that are not finite")

    def effect(self, vector: Vector) -> float:
        """The share of the KL between the partners' next tokens that it removes: 0 is none, and 1 is all."""
        with self._steerable.steered(vector):
            return 1 - _mean_kl(self._goal, self._steerable.probe(self._start)) / self._gap

    def cost(self, vector: Vector) -> float:
        with self._steerable.steered(vector):
            return _mean_kl(self._calm, self._steerable.probe(self._neutral, every_position=True))


def _mean_kl(expected: Array, actual: Array) -> float:
    return float(logit_distance(expected, actual).kl.mean())
