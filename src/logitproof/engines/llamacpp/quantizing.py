"""Calls llama.cpp's quantizers. It runs in the worker, because they abort on some inputs."""

import ctypes
import os
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import llama_cpp
import numpy as np

from logitproof.engines.cores import usable_cores
from logitproof.engines.llamacpp.key_overrides import key_overrides
from logitproof.engines.llamacpp.library import ggml
from logitproof.engines.llamacpp.requests import Quantization
from logitproof.formats.importance import IMPORTANCE_KEY
from logitproof.formats.stored import Array
from logitproof.formats.tensor_types import TYPE_BY_NAME

_MOST_BUFFERED_BYTES = 2**27


class _NamedImportance(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("data", ctypes.c_void_p), ("size", ctypes.c_size_t))


class _TypeOverride(ctypes.Structure):
    _fields_ = (("pattern", ctypes.c_char_p), ("type", ctypes.c_int))


def quantize_file(request: Quantization) -> bool:
    parameters = llama_cpp.llama_model_quantize_default_params()
    parameters.ftype, parameters.nthread, parameters.allow_requantize = request.file_type, usable_cores(), True
    parameters.max_buf_size = _MOST_BUFFERED_BYTES
    # These stay referenced until the call returns. An entry without a name ends each list.
    columns = {name.encode(): np.ascontiguousarray(each, np.float32) for name, each in request.importance.items()}
    named = [_NamedImportance(name, each.ctypes.data, each.size) for name, each in columns.items()]
    typed = [_TypeOverride(pattern.encode(), TYPE_BY_NAME[name].number) for pattern, name in request.types.items()]
    importance, overrides = (_NamedImportance * (len(named) + 1))(*named), (_TypeOverride * (len(typed) + 1))(*typed)
    for field, entries in (("imatrix", importance), ("tt_overrides", overrides)):
        if len(entries) > 1:
            setattr(parameters, field, ctypes.cast(entries, dict(parameters._fields_)[field]))
    keys = key_overrides({IMPORTANCE_KEY: len(columns)} if columns else {})
    parameters.kv_overrides = ctypes.cast(keys, dict(parameters._fields_)["kv_overrides"])
    paths = os.fsencode(request.source), os.fsencode(request.target)
    return not llama_cpp.llama_model_quantize(*paths, ctypes.byref(parameters))


def quantize_rows(rows: Array, type_names: Sequence[str], importance: Array | None) -> list[Array]:
    """Returns the rows' bytes in each type. `rows` and `importance` must be contiguous float32."""
    weights, width = None if importance is None else importance.ctypes.data, rows.shape[1]
    kinds = [TYPE_BY_NAME[name] for name in type_names]
    packed = [np.empty((len(rows), width // kind.block * kind.block_bytes), np.uint8) for kind in kinds]
    calls: list[Future[int]] = []
    with ThreadPoolExecutor(cores := usable_cores()) as pool:
        for kind, out in zip(kinds, packed, strict=True):
            for ours, theirs in zip(np.array_split(rows, cores), np.array_split(out, cores), strict=True):
                arguments = kind.number, ours.ctypes.data, theirs.ctypes.data, 0, len(ours), width, weights
                calls.append(pool.submit(partial(ggml.ggml_quantize_chunk, *arguments)))
    for call in calls:
        call.result()
    return packed
