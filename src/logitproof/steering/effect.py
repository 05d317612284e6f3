"""Measures what a vector does to held-out pairs and to replies, and what it costs on neutral text."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from logitproof.errors import InputError
from logitproof.formats.stored import Array
from logitproof.formats.vectors import Vector
from logitproof.results.logits import logit_distance
from logitproof.steering.directions import random_like
from logitproof.steering.models import Conversation
from logitproof.steering.steerable import Prompts, Steerable

Candidate = TypeVar("Candidate")


class EffectMeter:
    def __init__(self, steerable: Steerable, start: Prompts, goal: Prompts, neutral: Prompts) -> None:
        """A vector should make each prompt of `start` continue as its partner in `goal` does."""
        self._steerable, self._start, self._neutral = steerable, start, neutral
        self._goal, self._unsteered = steerable.probe(goal), steerable.probe(neutral, every_position=True)
        self._gap = _mean_kl(self._goal, steerable.probe(start))
        if not 0 < self._gap < np.inf:
            raise InputError("the held-out pairs give the same predictions on both sides, or ones that are not finite")

    def effect(self, vector: Vector) -> float:
        """Returns the share of the KL between the partners' next tokens that the vector removes, where 1 is all."""
        with self._steerable.steered(vector):
            return 1 - _mean_kl(self._goal, self._steerable.probe(self._start)) / self._gap

    def cost(self, vector: Vector) -> float:
        with self._steerable.steered(vector):
            return _mean_kl(self._unsteered, self._steerable.probe(self._neutral, every_position=True))


def first_near_best(effects: Mapping[Candidate, float], share: float) -> Candidate:
    """Returns the first candidate whose effect is at least that share of the best. NaN counts as the worst."""
    values = np.nan_to_num(list(effects.values()), nan=-np.inf)
    enough = values.max() * share if values.max() > 0 else values.max()
    return list(effects)[int(np.argmax(values >= enough))]


def replies(
    steerable: Steerable, talk: Conversation, vector: Vector, prompts: Mapping[str, Sequence[int]], count: int
) -> list[dict[str, str]]:
    """Replies to each prompt without the vector, with it, and with a random direction of its length."""
    control = replace(vector, directions={layer: random_like(each) for layer, each in vector.directions.items()})
    rows = [{"prompt": text} for text in prompts]
    for name, vectors in (("before", ()), ("after", (vector,)), ("random", (control,))):
        with steerable.steered(*vectors):
            for row, reply in zip(rows, steerable.generate(list(prompts.values()), count, talk.stop), strict=True):
                row[name] = talk.spell(reply)
    return rows


def _mean_kl(expected: Array, actual: Array) -> float:
    return float(logit_distance(expected, actual).kl.mean())
