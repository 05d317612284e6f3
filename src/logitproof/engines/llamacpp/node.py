"""A node of ggml's graph, and the keys by which it can be asked for, in whichever build of llama.cpp."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np

from logitproof.formats.stored import Array

Key = tuple[str, str | None]
"""A node's label and None, or a weight and the operation of a node that uses it or that follows its use."""
ScaleAndMask = tuple[float, Array]
Item = tuple[Key | None, Array, ScaleAndMask | None]
"""A watched node's values, or without a key the result of a call."""

INPUT = "input"
"""In place of an operation: what the weight is multiplied with."""
TYPES = {0: np.float32, 1: np.float16, 26: np.int32}

# The last block first picks the rows whose logits are wanted, and Granite scales what it adds to the stream.
_MOVES = {"VIEW", "RESHAPE", "CONT", "GET_ROWS", "SCALE"}
_FUNCTIONS = {"SILU", "GELU", "SIGMOID"}


class Node(ABC):
    label: str
    operation: str

    @abstractmethod
    def inputs(self) -> Sequence["Node"]:
        """The first two."""

    @abstractmethod
    def values(self) -> Array | None:
        """With ggml's four axes, outermost first. None unless they lie in a row, in one of `TYPES`."""

    @abstractmethod
    def scale(self) -> float:
        """Of a softmax."""

    def items(self, watched: set[Key]) -> Iterator[Item]:
        for key in watched & self.keys():
            values = (self.inputs()[1] if key[1] == INPUT else self).values()
            # The scaled, masked scores are never stored, so they are put together from what the softmax applies.
            mask = self.inputs()[1].values() if self.operation == "SOFT_MAX" and len(self.inputs()) > 1 else None
            if values is not None:
                yield key, values, None if mask is None else (self.scale(), mask)

    def keys(self) -> set[Key]:
        """What the node can be asked for by. Labels differ between architectures, and weights' names do not."""
        operation, weight = self.operation, self._weight()
        keys: set[Key] = {(self.label, None), (weight, operation)}
        if weight:
            return keys | ({(weight, INPUT)} if operation == "MUL_MAT" else set())
        inputs = self.inputs()
        if operation in ("ADD", "MUL", "ROPE"):
            keys |= {(each._maker(_MOVES)._weight(), f"then {operation}") for each in inputs}
        gates = [each for each in inputs if operation == "MUL" and each._maker(_MOVES).operation in _FUNCTIONS]
        for each in inputs[:1] if "GLU" in operation else gates:
            keys.add((each._maker(_MOVES | _FUNCTIONS)._weight(), "then GATE"))
        # A squared ReLU is two nodes.
        if operation in ("SILU", "GELU", "SQR"):
            keys.add((inputs[0]._maker(_MOVES | {"RELU"})._weight(), "then FUNCTION"))
        return keys

    def _maker(self, passed: set[str]) -> "Node":
        """The last node before this one whose operation is not among those."""
        return self.inputs()[0]._maker(passed) if self.operation in passed and not self._weight() else self

    def _weight(self) -> str:
        return next((each.label for each in self.inputs() if each.label.endswith((".weight", ".bias", ".scale"))), "")
