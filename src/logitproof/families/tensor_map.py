"""Where a checkpoint or a GGUF stores each weight, and how. Every change on the way can be undone."""

import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from logitproof.formats.stored import Array, StoredTensor, TensorView
from logitproof.graph.step import Shape
from logitproof.graph.taps import expert_of, layer_of, role_of, tap_name
from logitproof.graph.weights import HeldWeight, Weight


class Transform(ABC):
    """From the weight that a step computes with to the one that is stored."""

    @abstractmethod
    def apply(self, weight: Weight) -> Weight: ...

    @abstractmethod
    def undo(self, stored: StoredTensor) -> Weight: ...


@dataclass(frozen=True)
class PairNeighbours(Transform):
    """Puts the two rows that RoPE turns together side by side, where they were half a head apart."""

    heads: int

    def order(self, rows: int) -> Array:
        """Where each row is stored."""
        return np.arange(rows).reshape(self.heads, -1, 2).swapaxes(1, 2).ravel()

    def apply(self, weight: Weight) -> Weight:
        back = np.argsort(self.order(weight.shape[0]))
        return replace(weight, order=back if weight.order is None else weight.order[back])

    def undo(self, stored: StoredTensor) -> Weight:
        return Weight(stored, self.order(stored.shape[0]))


@dataclass(frozen=True)
class Shift(Transform):
    amount: float

    def apply(self, weight: Weight) -> Weight:
        return replace(weight, offset=weight.offset + self.amount)

    def undo(self, stored: StoredTensor) -> Weight:
        return Weight(stored, offset=-self.amount)


class Transpose(Transform):
    def apply(self, weight: Weight) -> Weight:
        return HeldWeight(replace(weight.stored, shape=weight.shape[::-1]), held=weight.values().T)

    def undo(self, stored: StoredTensor) -> Weight:
        return Weight(TensorView.of(stored, np.arange(stored.shape[1]), transposed=True))


@dataclass(frozen=True)
class Place:
    """The tensor that holds a weight. Weights with the same place are stacked by rows, in the order of their steps."""

    name: str
    """After the block's prefix, and without `.weight` or `.bias`. `{}` stands for an expert's number."""
    transform: Transform | None = None
    groups: int = 1
    """The stacked weights take turns this many times, as where each head has some rows of each."""
    by_column: bool = False
    """Whether the whole tensor has a column for each output."""
    shape: Shape | None = None
    """Of the whole tensor, where its rows are arranged on other axes than usual."""
    suffix: bool = True
    """False where `name` is the whole name."""
    float32: bool = False
    """Whether a GGUF keeps it in float32, whatever its other matrices are."""
    otherwise: "Place | None" = None
    """It takes this one's place in a model that has a tensor of its name."""


@dataclass(frozen=True)
class Stack:
    """One stored tensor."""

    place: Place
    members: dict[str, tuple[Shape, Transform | None]]
    """Each weight's shape as it is stored."""

    @property
    def shape(self) -> Shape:
        shapes = [shape for shape, _ in self.members.values()]
        rows, columns = sum(shape[0] for shape in shapes), shapes[0][1:]
        count = len(set(map(_number, self.members)))
        usual = (count, rows // count, *columns) if count > 1 else (rows, *columns)
        return self.place.shape or (usual[::-1] if self.place.by_column else usual)

    def rows(self) -> dict[str, Array]:
        """Of each weight in the tensor. They are also its columns in the tensor's product."""
        groups, sizes = self.place.groups, [shape[0] for shape, _ in self.members.values()]
        parts = np.hsplit(np.arange(sum(sizes)).reshape(groups, -1), np.cumsum(sizes[:-1], dtype=int) // groups)
        return {name: part.ravel() for name, part in zip(self.members, parts, strict=True)}

    def split(self, tensor: StoredTensor) -> dict[str, Weight]:
        if self.place.by_column and len(tensor.shape) > 1:
            tensor = Transpose().undo(tensor).stored
        weights = {}
        for name, rows in self.rows().items():
            part = tensor.part(int(rows[0]), len(rows)) if self.place.groups == 1 else TensorView.of(tensor, rows)
            transform = self.members[name][1]
            weights[name] = transform.undo(part) if transform else Weight(part)
        return weights

    def join(self, weights: Mapping[str, Weight], encode: Callable[[Array, Weight], Array]) -> Array:
        """The tensor's rows. `encode` sees them a few at a time."""
        chunks = []
        for name, (shape, transform) in self.members.items():
            stored = transform.apply(weights[name]) if transform else weights[name]
            chunks += [
                encode(chunk, stored) if len(shape) > 1 else encode(chunk, stored).T for chunk in stored.chunks()
            ]
        rows = np.concatenate(chunks)
        if self.place.groups > 1:
            rows = rows[np.argsort(np.concatenate(list(self.rows().values())))]
        return np.ascontiguousarray(rows.T) if self.place.by_column or len(self.shape) == 1 else rows


class TensorMap:
    def __init__(self, places: Callable[[int | None], Mapping[str, Place]], blocks: str, present: Collection[str]):
        """`places` gives a block's by role, or for None those outside. `present` are the names that a model has."""
        self._places, self._blocks, self.present = cache(places), blocks, present

    def place(self, weight: str) -> Place:
        places, within = self._places(layer := layer_of(weight)), weight.removeprefix(tap_name(layer_of(weight), ""))
        place = places.get(within) or places[role_of(weight)]
        if other := place.otherwise:
            stem = self._stem(other, layer, weight)
            if any(stem + suffix in self.present for suffix in ("", ".weight", ".bias")):
                return replace(other, transform=place.transform)
        return place

    def module(self, weight: str) -> str:
        return self._stem(self.place(weight), layer_of(weight), weight)

    def name(self, weight: str) -> str:
        return self.module(weight) + (".bias" if weight.endswith(".bias") else ".weight") * self.place(weight).suffix

    def biased_taps(self, layers: int) -> frozenset[str]:
        taps = (tap_name(layer, role) for layer in range(layers) for role in self._places(layer))
        return frozenset(tap for tap in taps if self.name(f"{tap}.bias") in self.present)

    def stacks(self, shapes: Mapping[str, Shape]) -> dict[str, Stack]:
        names = defaultdict(list)
        for weight in shapes:
            names[self.name(weight)].append(weight)
        stacks = {}
        for name, weights in names.items():
            stacks[name] = stack = Stack(self.place(weights[0]), {})
            for weight in sorted(weights, key=_number):
                transform, shape = self.place(weight).transform, shapes[weight]
                stack.members[weight] = shape[::-1] if isinstance(transform, Transpose) else shape, transform
        return stacks

    def _stem(self, place: Place, layer: int | None, weight: str) -> str:
        return ("" if layer is None else f"{self._blocks}.{layer}.") + place.name.format(expert_of(weight))


def _number(weight: str) -> int:
    """Of the expert or the head that it belongs to."""
    found = re.search(r"\.(?:head)?(\d+)$", weight)
    return int(found[1]) if found else 0
