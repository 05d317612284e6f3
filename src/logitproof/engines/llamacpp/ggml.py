"""Reads a node of ggml's graph. Only the worker process imports this."""

import ctypes

import numpy as np
from llama_cpp._ctypes_extensions import load_shared_library

from logitproof.engines.llamacpp.process import library_folder
from logitproof.formats.stored import Array

# Symbols that are looked up through libllama come from the very ggml that it is linked to.
library = load_shared_library("llama", library_folder())
library.ggml_op_desc.restype = library.ggml_get_name.restype = ctypes.c_char_p
library.ggml_is_contiguous.restype = ctypes.c_bool
library.ggml_backend_tensor_get.argtypes = [
    ctypes.c_void_p,
    ctypes.c_void_p,
    ctypes.c_size_t,
    ctypes.c_size_t,
]

# The last block first picks the rows whose logits are wanted, and Granite scales what it adds to the stream.
_MOVES = {"VIEW", "RESHAPE", "CONT", "GET_ROWS", "SCALE"}
_FUNCTIONS = {"SILU", "GELU", "SIGMOID"}
_TYPES = {0: np.float32, 1: np.float16, 26: np.int32}


class Node(ctypes.Structure):
    """The leading fields of `struct ggml_tensor`."""

    _fields_ = (
        ("type", ctypes.c_int),
        ("buffer", ctypes.c_void_p),
        ("extents", ctypes.c_int64 * 4),
        ("strides", ctypes.c_size_t * 4),
        ("operation_id", ctypes.c_int),
        ("parameters", ctypes.c_float * 16),
        ("flags", ctypes.c_int32),
        ("sources", ctypes.c_void_p * 10),
    )

    @property
    def label(self) -> str:
        return str(library.ggml_get_name(ctypes.byref(self)).decode())

    @property
    def operation(self) -> str:
        return str(library.ggml_op_desc(ctypes.byref(self)).decode())

    def keys(self) -> set[tuple[str, str | None]]:
        """What the node can be asked for by. Labels differ between architectures, and weights' names do not."""
        operation, weight = self.operation, self._weight()
        keys: set[tuple[str, str | None]] = {(self.label, None), (weight, operation)}
        if weight:
            return keys
        inputs = self._inputs()
        if operation in ("ADD", "MUL", "ROPE"):
            keys |= {(each._maker(_MOVES)._weight(), f"then {operation}") for each in inputs}
        gates = [each for each in inputs if operation == "MUL" and each._maker(_MOVES).operation in _FUNCTIONS]
        for each in inputs[:1] if "GLU" in operation else gates:
            keys.add((each._maker(_MOVES | _FUNCTIONS)._weight(), "then GATE"))
        # A squared ReLU is two nodes.
        if operation in ("SILU", "GELU", "SQR"):
            keys.add((inputs[0]._maker(_MOVES | {"RELU"})._weight(), "then FUNCTION"))
        return keys

    def _inputs(self) -> list["Node"]:
        return [Node.from_address(address) for address in self.sources[:2] if address]

    def _maker(self, passed: set[str]) -> "Node":
        """The last node before this one whose operation is not among those."""
        return self._inputs()[0]._maker(passed) if self.operation in passed and not self._weight() else self

    def _weight(self) -> str:
        return next((each.label for each in self._inputs() if each.label.endswith((".weight", ".bias", ".scale"))), "")

    def values(self) -> Array:
        """Outermost axis first, without ggml's fourth, which counts sequences."""
        if not library.ggml_is_contiguous(ctypes.byref(self)):
            raise ValueError(f"node {self.label} is not contiguous")
        values = np.empty(self.extents[2::-1], _TYPES[self.type])
        library.ggml_backend_tensor_get(ctypes.byref(self), values.ctypes.data, 0, values.nbytes)
        return values

    def scale_and_mask(self) -> tuple[float, Array] | None:
        """What a softmax node applies to its input first. The scaled, masked scores are never stored."""
        if self.operation != "SOFT_MAX":
            return None
        return self.parameters[0], Node.from_address(self.sources[1]).values()
