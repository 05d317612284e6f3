"""Opens the parts of the pinned ggml that llama-cpp-python does not declare. Only the worker imports this."""

import ctypes
import sys
from typing import Any

import llama_cpp


def _library(name: str) -> Any:
    if sys.platform == "win32":
        # Windows finds a symbol only in the library that has it. Its name leads to the copy that is already loaded.
        return ctypes.CDLL(f"{name}.dll")
    # Symbols that are looked up through libllama come from the very ggml that it is linked to.
    return llama_cpp.llama_cpp._lib


ggml, registry = _library("ggml-base"), _library("ggml")
ggml.ggml_op_desc.restype = ggml.ggml_get_name.restype = ggml.ggml_backend_reg_name.restype = ctypes.c_char_p
ggml.ggml_is_contiguous.restype = ctypes.c_bool
ggml.ggml_nbytes.restype = registry.ggml_backend_reg_count.restype = ctypes.c_size_t
ggml.ggml_backend_tensor_get.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)
ggml.ggml_quantize_chunk.argtypes = (ctypes.c_int, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 3, ctypes.c_void_p)
ggml.ggml_backend_reg_name.argtypes = registry.ggml_backend_unload.argtypes = (ctypes.c_void_p,)
registry.ggml_backend_reg_get.argtypes, registry.ggml_backend_reg_get.restype = (ctypes.c_size_t,), ctypes.c_void_p


def start_on_the_cpu() -> None:
    """Drops all other backends, since the pinned build is judged by how the CPU's kernels round.

    A build on a Mac has Metal and BLAS, and llama.cpp gives large products to BLAS even if it offloads nothing.
    """
    llama_cpp.llama_backend_init()
    for backend in [registry.ggml_backend_reg_get(number) for number in range(registry.ggml_backend_reg_count())]:
        if ggml.ggml_backend_reg_name(backend) != b"CPU":
            registry.ggml_backend_unload(backend)
