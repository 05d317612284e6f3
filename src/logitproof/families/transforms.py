"""The changes between the weight that a step computes with and the one that is stored. Each can be undone."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import numpy as np

from logitproof.formats.stored import Array, ColumnView, StoredTensor, TensorView
from logitproof.graph.weights import ExponentiatedWeight, HeldWeight, Weight
from logitproof.layers.recurrent import Recurrent


class Transform(ABC):
    @abstractmethod
    def apply(self, weight: Weight) -> Weight:
        """Gives the weight as it is stored."""

    @abstractmethod
    def undo(self, stored: StoredTensor) -> Weight: ...


class Reorder(Transform):
    """Moves a matrix's rows, or a vector's elements."""

    @abstractmethod
    def order(self, rows: int) -> Array:
        """Returns where each row is stored."""

    def apply(self, weight: Weight) -> Weight:
        back = np.argsort(self.order(weight.shape[0]))
        return replace(weight, order=back if weight.order is None else weight.order[back])

    def undo(self, stored: StoredTensor) -> Weight:
        return Weight(stored, self.order(stored.shape[0]))


@dataclass(frozen=True)
class PairNeighbours(Reorder):
    """Puts the two rows that RoPE turns together side by side, where they were half a head apart."""

    heads: int

    def order(self, rows: int) -> Array:
        return np.arange(rows).reshape(self.heads, -1, 2).swapaxes(1, 2).ravel()


@dataclass(frozen=True)
class HeadsInTurns(Reorder):
    """Lets a recurrent layer's value heads take the key heads in turn, where they were grouped by key head."""

    layer: Recurrent
    head_size: int

    def order(self, rows: int) -> Array:
        # Any queries and keys come first, and stay.
        first = rows - self.layer.heads * self.head_size
        return np.concatenate([np.arange(first), first + self.layer.in_turns(self.head_size)])


@dataclass(frozen=True)
class RowsByKeyHead(Reorder):
    """Puts each key head's query, key and values together, where all queries came first, then keys, then values."""

    layer: Recurrent

    def order(self, rows: int) -> Array:
        size = self.layer.key_size
        kinds = np.hsplit(np.arange(rows).reshape(self.layer.key_heads, -1), [size, 2 * size])
        return np.concatenate(kinds, axis=None)


@dataclass(frozen=True)
class ColumnsByKeyHead(Transform):
    """Groups the value heads' columns by key head, where they took the key heads in turn."""

    layer: Recurrent

    def apply(self, weight: Weight) -> Weight:
        return HeldWeight(weight.stored, held=weight.values()[:, self.layer.in_turns(self.layer.value_size)])

    def undo(self, stored: StoredTensor) -> Weight:
        return Weight(ColumnView.of(stored, self.layer.in_turns(self.layer.value_size).argsort()))


@dataclass(frozen=True)
class Shift(Transform):
    amount: float

    def apply(self, weight: Weight) -> Weight:
        return replace(weight, offset=weight.offset + self.amount)

    def undo(self, stored: StoredTensor) -> Weight:
        return Weight(stored, offset=-self.amount)


class LogarithmOfSize(Transform):
    """Stores a rate of decay, which is negative, as the logarithm of its size."""

    def apply(self, weight: Weight) -> Weight:
        with np.errstate(all="ignore"):
            return HeldWeight(weight.stored, held=np.log(-weight.rows()))

    def undo(self, stored: StoredTensor) -> Weight:
        return ExponentiatedWeight(stored)


class Transpose(Transform):
    def apply(self, weight: Weight) -> Weight:
        return HeldWeight(replace(weight.stored, shape=weight.shape[::-1]), held=weight.values().T)

    def undo(self, stored: StoredTensor) -> Weight:
        return Weight(TensorView.of(stored, np.arange(stored.shape[1]), transposed=True))
