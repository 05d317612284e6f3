"""Which weights lie in one stored tensor, such as a fused Q, K and V or a stack of experts."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from logitproof.formats.stored import StoredTensor
from logitproof.graph.taps import expert_of

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Stack:
    members: dict[str, Shape]
    """Weights, in the order of their rows."""

    @property
    def shape(self) -> Shape:
        rows = sum(shape[0] for shape in self.members.values())
        columns = next(iter(self.members.values()))[1:]
        experts = len({expert_of(weight) for weight in self.members})
        return (experts, rows // experts, *columns) if experts > 1 else (rows, *columns)

    def split(self, tensor: StoredTensor) -> dict[str, StoredTensor]:
        if len(self.members) == 1:
            return dict.fromkeys(self.members, tensor)
        parts, first = {}, 0
        for weight, shape in self.members.items():
            parts[weight] = tensor.part(first, shape[0])
            first += shape[0]
        return parts


def stacks(shapes: Mapping[str, Shape], stored_name: Callable[[str], str]) -> dict[str, Stack]:
    members: dict[str, dict[str, Shape]] = defaultdict(dict)
    for weight, shape in shapes.items():
        members[stored_name(weight)][weight] = shape
    return {name: Stack(each) for name, each in members.items()}
