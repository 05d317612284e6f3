"""What every steerable model offers, and the arithmetic of a vector."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from logitproof.errors import InputError
from logitproof.formats.stored import Array
from logitproof.formats.vectors import Vector
from logitproof.steering.facts import Facts

Prompts = Sequence[Sequence[int]]
TOKENS_AT_ONCE = 2048


class Steerable(ABC):
    notes: Sequence[str] = ()
    """The report says this of how the model was run."""

    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self._bound: Sequence[Vector] = ()

    def bind(self, *vectors: Vector) -> None:
        self.facts.require_fitting(vectors)
        self._bound = vectors

    def clear(self) -> None:
        self._bound = ()

    @contextmanager
    def steered(self, *vectors: Vector) -> Iterator[None]:
        self.bind(*vectors)
        try:
            yield
        finally:
            self.clear()

    @abstractmethod
    def capture(self, prompts: Prompts, site: str, layers: Collection[int]) -> dict[int, Array]:
        """Returns each block's steered values at each prompt's last token, as `[prompts, streams, width]`."""

    @abstractmethod
    def probe(self, prompts: Prompts, every_position: bool = False) -> Array:
        """Returns the logits at each prompt's last token, or else at all tokens, end to end."""

    @abstractmethod
    def generate(self, prompts: Prompts, count: int, stop: Collection[int]) -> list[list[int]]:
        """Decodes greedily, with a KV cache. A continuation ends before its stop token."""

    def _steer(self, site: str, layer: int, values: Tensor) -> Tensor:
        """Applies the bound vectors. The last axis is the width, and the one before it counts any streams."""
        for vector in self._bound:
            if vector.hook == site and layer in vector.directions:
                rows = vector.directions[layer].reshape(-1, self.facts.width).astype(np.float64)
                if vector.mode == "project":
                    unit = torch.from_numpy(rows / np.linalg.norm(rows, axis=1, keepdims=True)).to(values)
                    values = values - vector.alpha * (values * unit).sum(dim=-1, keepdim=True) * unit
                else:
                    values = values + torch.from_numpy(vector.alpha * rows).to(values)
        return values


def next_tokens(logits: Array) -> list[int]:
    if not np.isfinite(logits).all():
        raise InputError("the logits are not finite; if a vector is bound, try a smaller alpha")
    return list(logits.argmax(axis=1).tolist())
