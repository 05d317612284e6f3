"""Says where a checkpoint or a GGUF stores each weight, and how."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import dropwhile, groupby

import numpy as np

from logitproof.families.transforms import Transform, Transpose
from logitproof.formats.stored import Array, StoredTensor, TensorView
from logitproof.formats.tensor_types import is_quantized
from logitproof.graph.step import Shape
from logitproof.graph.taps import expert_of, layer_of, role_of, tap_name
from logitproof.graph.weights import Weight

_NUMBER = re.compile(r"\.(?:head)?(\d+)(?=(?:\.bias)?$)")


@dataclass(frozen=True)
class Place:
    """Names the tensor that holds a weight. Weights that share one are stacked by rows, in their steps' order."""

    name: str
    """This omits the block's prefix, and `.weight` or `.bias`. `{}` stands for an expert's number."""
    transform: Transform | None = None
    groups: int = 1
    """The weights of one matrix take turns this many times, as where each head has some rows of each."""
    by_column: bool = False
    """If this is set, each matrix of the tensor has a column for each output."""
    either_way: bool = False
    """If true, checkpoints store the matrices by row or by column, and only the tensor's shape tells which."""
    shape: Shape | None = None
    """This is the whole tensor's shape, where its rows are arranged on other axes than usual."""
    suffix: bool = True
    """This is false where `name` is the whole name."""
    float32: bool = False
    """If this is set, a GGUF keeps it in float32, whatever its other matrices are."""
    otherwise: "Place | None" = None
    """It takes this one's place in a model that has a tensor of its name."""


def transformed(place: str | Place, transform: Transform) -> Place:
    return replace(Place(place) if isinstance(place, str) else place, transform=transform)


@dataclass(frozen=True)
class Stack:
    """A stack is one stored tensor. It has one matrix, or one for each expert or head that its weights belong to."""

    place: Place
    members: dict[str, tuple[Shape, Transform | None]]
    """This gives each weight's stored shape, and its transform."""

    @property
    def holds_vectors(self) -> bool:
        return not self._columns

    @property
    def shape(self) -> Shape:
        count, matrix = len(self._matrices), (self._height, *self._columns)
        matrix = matrix[::-1] if self.place.by_column else matrix
        return self.place.shape or ((count, *matrix) if count > 1 else matrix)

    def fits(self, tensor: StoredTensor) -> bool:
        """llama.cpp's quantizer drops leading axes of length 1, and never quantizes a vector."""
        if self.holds_vectors and is_quantized(tensor.type):
            return False
        ours, theirs = (tuple(dropwhile(lambda size: size == 1, shape)) for shape in (self.shape, tensor.shape))
        return ours == theirs

    def rows(self) -> dict[str, Array]:
        """Returns each weight's rows in its matrix. They are also its columns in that matrix's product."""
        groups, sizes = self.place.groups, [self.members[name][0][0] for name in self._matrices[0]]
        parts = np.hsplit(np.arange(self._height).reshape(groups, -1), np.cumsum(sizes[:-1], dtype=int) // groups)
        return {name: part.ravel() for names in self._matrices for name, part in zip(names, parts, strict=True)}

    def stored(self, weights: Mapping[str, Weight]) -> Iterator[tuple[Array, Weight]]:
        """Yields each weight's rows in the tensor, and the weight as stored. The place must not be `by_column`."""
        rows = self.rows()
        for number, names in enumerate(self._matrices):
            for name in names:
                transform = self.members[name][1]
                yield number * self._height + rows[name], transform.apply(weights[name]) if transform else weights[name]

    def split(self, tensor: StoredTensor) -> dict[str, Weight]:
        weights, rows, is_turned = {}, self.rows(), self.place.by_column and not self.holds_vectors
        height, *rest = (*self._columns, self._height) if is_turned else (self._height, *self._columns)
        tensor = replace(tensor, shape=(len(self._matrices) * height, *rest))
        for number, names in enumerate(self._matrices):
            matrix = tensor.part(number * height, height)
            matrix = Transpose().undo(matrix).stored if is_turned else matrix
            for name, own in ((name, rows[name]) for name in names):
                part = matrix.part(int(own[0]), len(own)) if self.place.groups == 1 else TensorView.of(matrix, own)
                transform = self.members[name][1]
                weights[name] = transform.undo(part) if transform else Weight(part)
        return weights

    def join(self, weights: Mapping[str, Weight], encode: Callable[[Array, Weight], Array]) -> Array:
        """Returns the tensor's rows. `encode` sees them a few at a time."""
        chunks = []
        for name, (_, transform) in self.members.items():
            stored = transform.apply(weights[name]) if transform else weights[name]
            chunks += [
                encode(chunk, stored).T if self.holds_vectors else encode(chunk, stored) for chunk in stored.chunks()
            ]
        matrices = np.concatenate(chunks).reshape(len(self._matrices), self._height, -1)
        if self.place.groups > 1:
            rows = self.rows()
            matrices = matrices[:, np.argsort(np.concatenate([rows[name] for name in self._matrices[0]]))]
        matrices = matrices.swapaxes(1, 2) if self.place.by_column or self.holds_vectors else matrices
        return np.ascontiguousarray(matrices).reshape(-1, matrices.shape[2])

    @cached_property
    def _matrices(self) -> list[list[str]]:
        return [list(names) for _, names in groupby(self.members, _number)]

    @cached_property
    def _height(self) -> int:
        return sum(self.members[name][0][0] for name in self._matrices[0])

    @property
    def _columns(self) -> Shape:
        return next(iter(self.members.values()))[0][1:]


class TensorMap:
    def __init__(self, places: Callable[[int | None], Mapping[str, Place]], blocks: str, present: Collection[str]):
        """`places` gives a block's by role, or for None those outside. `present` are the names that a model has."""
        self._places, self._blocks, self.present = cache(places), blocks, present

    def place(self, weight: str) -> Place:
        places, within = self._places(layer := layer_of(weight)), weight.removeprefix(tap_name(layer_of(weight), ""))
        place = places.get(_NUMBER.sub("", within)) or places[role_of(weight)]
        if weight.endswith(".bias") and place.shape:
            return replace(place, shape=None)
        if other := place.otherwise:
            stem = self._stem(other, layer, weight)
            if any(stem + suffix in self.present for suffix in ("", ".weight", ".bias")):
                return replace(other, transform=place.transform)
        return place

    def module(self, weight: str) -> str:
        return self._stem(self.place(weight), layer_of(weight), weight)

    def name(self, weight: str) -> str:
        suffix = ".bias" if weight.endswith(".bias") else ".weight"
        return self.module(weight) + (suffix if self.place(weight).suffix else "")

    def biased_taps(self, layers: int) -> frozenset[str]:
        taps = (tap_name(layer, role) for layer in range(layers) for role in self._places(layer) if "." not in role)
        return frozenset(tap for tap in taps if f"{self.module(tap)}.bias" in self.present)

    def stacks(self, shapes: Mapping[str, Shape]) -> dict[str, Stack]:
        names = defaultdict(list)
        for weight in shapes:
            names[self.name(weight)].append(weight)
        stacks = {}
        for name, weights in names.items():
            members = {}
            for weight in sorted(weights, key=_number):
                transform, shape = self.place(weight).transform, shapes[weight]
                members[weight] = shape[::-1] if isinstance(transform, Transpose) else shape, transform
            stacks[name] = stack = Stack(self.place(weights[0]), members)
            found = self.present.get(name) if isinstance(self.present, Mapping) else None
            if stack.place.either_way and found is not None and tuple(found.shape) != stack.shape:
                stacks[name] = Stack(replace(stack.place, by_column=True), members)
        return stacks

    def stacks_of(self, weights: Mapping[str, Weight]) -> dict[str, Stack]:
        return self.stacks({name: weight.shape for name, weight in weights.items()})

    def _stem(self, place: Place, layer: int | None, weight: str) -> str:
        return ("" if layer is None else f"{self._blocks}.{layer}.") + place.name.format(expert_of(weight))


def _number(weight: str) -> int:
    """Returns the number of the expert or the head that a weight belongs to."""
    found = _NUMBER.search(weight)
    return int(found[1]) if found else 0
