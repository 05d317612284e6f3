"""A node of ggml's graph, as any build of llama.cpp describes it, and the keys by which it can be asked for."""

import re
from collections import Counter
from collections.abc import Callable, Mapping

import numpy as np

from logitproof.engines.llamacpp.protocol import Packet
from logitproof.formats.stored import Array

NodeKey = tuple[str, str | None]
"""A node's label and None, or a weight and the operation of a node that uses it or that follows its use."""
ScaleAndMask = tuple[float, Array]
Take = Callable[[NodeKey, Array, ScaleAndMask | None], None]
"""Receives a watched node's values. For a softmax, it also receives what that applies to the scores."""

VALUE = "value"
"""In place of an operation, this asks for a node by its `name`."""
EVERY_VALUE: NodeKey = ("", VALUE)
"""This asks for every node that holds activations. Each is then handed over under its own name."""
INPUT = "input"
"""In place of an operation, this asks for what the weight is multiplied with."""

_TYPES = {0: np.float32, 1: np.float16, 26: np.int32}
# The last block first picks the rows whose logits are wanted, and Granite scales what it adds to the stream.
_MOVES = {"VIEW", "RESHAPE", "CONT", "GET_ROWS", "SCALE"}
_FUNCTIONS = {"SILU", "GELU", "SIGMOID"}
# A tensor that was copied to another device is named DEVICE#NAME#COPY.
_COPY = re.compile(r"\w+#(.*)#\d+")
# ggml numbers the nodes that llama.cpp gave no label, and labels a view after what it shows.
_NO_LABEL = re.compile(r"(node|leaf)_\d+.*|.*\)|")
_REPEATS = {"RESHAPE", "PERMUTE", "TRANSPOSE"}


class Node:
    def __init__(self, description: Packet, known: Mapping[int, "Node"], names: Counter[str]) -> None:
        """`known` holds the nodes that were described before, by address, and `names` counts their names."""
        self.address, first, second, self._type, is_contiguous, self._parameter, *self._extents = description.numbers
        self.operation, _, label = description.payload.decode(errors="replace").partition(" ")
        self.label = copy[1] if (copy := _COPY.fullmatch(label)) else label
        # A cast has itself as its second source.
        self.inputs = [known[address] for address in (first, second) if address not in (0, self.address)]
        self.is_readable = self._type in _TYPES and bool(is_contiguous)
        self.weight = next((x.label for x in self.inputs if x.label.endswith((".weight", ".bias", ".scale"))), "")
        self._number, is_labelled = len(known), not _NO_LABEL.fullmatch(self.label)
        earlier = [each for each in self.inputs if each.inputs]
        before = max(earlier, key=lambda each: each._number)._landmark if earlier else "the inputs"
        self._landmark: str = self.label if is_labelled else self.weight or before
        name = f"{self.operation} {'with' if self.weight else 'after'} {self._landmark}"
        name = f"{self.label} ({self.operation})" if is_labelled else name
        names[name] += 1
        self.name = name if names[name] == 1 else f"{name}, number {names[name]}"
        """This is unique in the graph, and unlike ggml's numbers it stays the same for another prompt."""
        self.holds_activations = self._type == 0 and self.is_readable and self.operation not in _REPEATS

    def keys(self) -> set[NodeKey]:
        """Returns what the node can be asked for by. Labels differ between architectures, and weights' names do not."""
        operation, weight, inputs = self.operation, self.weight, self.inputs
        keys: set[NodeKey] = {(self.label, None), (self.name, VALUE), (weight, operation)}
        if weight:
            return keys | ({(weight, INPUT)} if operation == "MUL_MAT" else set())
        if operation in ("ADD", "MUL", "ROPE"):
            keys |= {(each._maker(_MOVES).weight, f"then {operation}") for each in inputs}
        gates = [each for each in inputs if operation == "MUL" and each._maker(_MOVES).operation in _FUNCTIONS]
        for each in inputs[:1] if "GLU" in operation else gates:
            keys.add((each._maker(_MOVES | _FUNCTIONS).weight, "then GATE"))
        # A squared ReLU is two nodes.
        if operation in ("SILU", "GELU", "SQR"):
            keys.add((inputs[0]._maker(_MOVES | {"RELU"}).weight, "then FUNCTION"))
        return keys

    def holder(self, key: NodeKey) -> "Node":
        """Returns the node that holds the values which one of this node's keys asks for."""
        return self.inputs[1] if key[1] == INPUT else self

    @property
    def mask(self) -> "Node | None":
        """Returns a softmax's mask. The scaled, masked scores are never stored, so they are put together from it."""
        return self.inputs[1] if self.operation == "SOFT_MAX" and len(self.inputs) > 1 else None

    @property
    def scale(self) -> float:
        """Returns the factor by which a softmax multiplies its input."""
        return float(np.int32(self._parameter).view(np.float32))

    def values(self, content: bytearray) -> Array:
        """Returns the node's bytes as an array with ggml's four axes, outermost first."""
        return np.frombuffer(content, _TYPES[self._type]).reshape(self._extents[::-1])

    def _maker(self, passed: set[str]) -> "Node":
        """Returns this node, or the last one before it whose operation is not among those."""
        return self.inputs[0]._maker(passed) if self.operation in passed and not self.weight else self
