"""Reads a node of the pinned build's graph. Only the worker process imports this."""

import ctypes

import numpy as np
from llama_cpp._ctypes_extensions import load_shared_library

from logitproof.engines.llamacpp.node import TYPES, Node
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


class _GgmlTensor(ctypes.Structure):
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


class PinnedNode(Node):
    def __init__(self, address: int) -> None:
        self._tensor = _GgmlTensor.from_address(address)
        self._pointer = ctypes.byref(self._tensor)
        self.label = library.ggml_get_name(self._pointer).decode()
        self.operation = library.ggml_op_desc(self._pointer).decode()

    def inputs(self) -> list[Node]:
        return [PinnedNode(address) for address in self._tensor.sources[:2] if address]

    def values(self) -> Array | None:
        if self._tensor.type not in TYPES or not library.ggml_is_contiguous(self._pointer):
            return None
        values = np.empty(self._tensor.extents[::-1], TYPES[self._tensor.type])
        library.ggml_backend_tensor_get(self._pointer, values.ctypes.data, 0, values.nbytes)
        return values

    def scale(self) -> float:
        return float(self._tensor.parameters[0])
