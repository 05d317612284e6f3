"""Unpacks quantized blocks with PyTorch, on whichever device holds them, to the same bits as the gguf package."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

import numpy as np
import torch
from gguf.quants import IQ4_NL
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController
from torch import Tensor

from logitproof.formats.decoding import FAST_TYPES, decode
from logitproof.formats.tensor_types import TYPE_BY_NAME

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "F64": torch.float64}
# So that the passes over a chunk stay in a processor's cache. A GPU wants few, large launches.
_CHUNK_WEIGHTS = {"cpu": 2**21, "cuda": 2**24}
_threads = ContextVar("threads", default=1)


def unpack(raw: Tensor, type_name: str, into: Tensor | None = None) -> Tensor:
    """Takes the bytes of each row, and returns float32 `[rows, columns]`, in the memory of `into` if it is given."""
    if type_name in _FLOATS:
        stored = raw.view(_FLOATS[type_name])
        return stored.to(torch.float32, copy=True) if into is None else into.view(stored.shape).copy_(stored)
    size, block_bytes = TYPE_BY_NAME[type_name].block, TYPE_BY_NAME[type_name].block_bytes
    blocks = raw.reshape(-1, block_bytes)
    values = (raw.new_empty(len(blocks) * size, dtype=torch.float32) if into is None else into).view(-1, size)
    step = _CHUNK_WEIGHTS[raw.device.type] // size
    for chunk, out in zip(blocks.split(step), values.split(step), strict=True):
        if type_name in FAST_TYPES:
            _UNPACKERS[type_name](chunk, out)
        else:
            out.copy_(torch.from_numpy(decode(chunk.cpu().numpy(), type_name)))
    return values.view(len(raw), -1)


def unpack_array(raw: NDArray[np.uint8], type_name: str) -> NDArray[np.float32]:
    """Unpacks with one thread, because NumPy's own threads have the other cores, except within `on_all_cores`."""
    kind = TYPE_BY_NAME[type_name]
    # NumPy asks for huge pages and PyTorch does not, and page faults take longer than the arithmetic.
    values = np.empty(raw.size // kind.block_bytes * kind.block, np.float32)
    with openmp_threads(_threads.get()):
        unpack(torch.from_numpy(np.array(raw)), type_name, torch.from_numpy(values))
    return values.reshape(len(raw), -1)


@contextmanager
def on_all_cores() -> Iterator[None]:
    """Lets `unpack_array` use all of PyTorch's threads, for a caller whose other arithmetic is PyTorch's too."""
    before = _threads.set(torch.get_num_threads())
    try:
        yield
    finally:
        _threads.reset(before)


@contextmanager
def openmp_threads(count: int) -> Iterator[None]:
    """Limits the threads that PyTorch starts for the calling thread."""
    # A thread's first question sets it up, which would undo a limit given before.
    count = min(count, torch.get_num_threads())
    with _openmp().limit(limits=count):
        yield


@cache
def _openmp() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="openmp")


def _half(blocks: Tensor, at: int) -> Tensor:
    return blocks[:, at : at + 2].view(torch.float16).float()


def _fields(packed: Tensor, bits: int, run: int) -> Tensor:
    """Splits bytes into bit fields. Each run of bytes gives a run of its lowest fields, then the next, and so on."""
    # Eight bytes at a time are several times faster.
    word, ones = (torch.int64, 0x0101010101010101) if run % 8 == 0 else (torch.uint8, 1)
    runs = packed.clone(memory_format=torch.contiguous_format).view(-1, run).view(word)
    fields = torch.stack([runs >> shift if shift else runs for shift in range(0, 8, bits)], dim=1)
    return fields.bitwise_and_(ones * (2**bits - 1)).view(torch.uint8).view(len(packed), -1)


def _write(out: Tensor, levels: Tensor, scales: Tensor, minima: Tensor | None = None) -> None:
    groups = out.copy_(levels).view(*scales.shape, -1).mul_(scales[..., None])
    if minima is not None:
        groups.sub_(minima[..., None])


def _centred(levels: Tensor, middle: int) -> Tensor:
    return levels.view(torch.int8) - middle


def _five_bits(blocks: Tensor, at: int) -> Tensor:
    return _fields(blocks[:, at + 4 :], 4, 16) | _fields(blocks[:, at : at + 4], 1, 1) << 4


def _looked_up(levels: Tensor) -> Tensor:
    return torch.tensor(IQ4_NL.kvalues, dtype=torch.int8, device=levels.device)[levels.int()]


def _k_scales(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Reads a K-quant block's eight scales and eight minima, which take six bits each in three words."""
    first, second, last = blocks[:, 4:16].view(torch.int32).T.contiguous()

    def six_bits(low: Tensor, nibbles: Tensor) -> Tensor:
        high = nibbles & 0x0F0F0F0F | low >> 2 & 0x30303030
        return torch.stack([low & 0x3F3F3F3F, high], dim=1).view(torch.uint8).float()

    return _half(blocks, 0) * six_bits(first, last), _half(blocks, 2) * six_bits(second, last >> 4)


def _q2_k(blocks: Tensor, out: Tensor) -> None:
    scales, minima = _half(blocks, 80) * (blocks[:, :16] & 15), _half(blocks, 82) * (blocks[:, :16] >> 4)
    _write(out, _fields(blocks[:, 16:80], 2, 32), scales, minima)


def _q3_k(blocks: Tensor, out: Tensor) -> None:
    levels = _fields(blocks[:, 32:96], 2, 32) | _fields(blocks[:, :32], 1, 32) << 2
    scales = _fields(blocks[:, 96:104], 4, 8) | _fields(blocks[:, 104:108], 2, 4) << 4
    _write(out, _centred(levels, 4), _half(blocks, 108) * _centred(scales, 32))


def _q5_k(blocks: Tensor, out: Tensor) -> None:
    _write(out, _fields(blocks[:, 48:], 4, 32).add_(_fields(blocks[:, 16:48], 1, 32), alpha=16), *_k_scales(blocks))


def _q6_k(blocks: Tensor, out: Tensor) -> None:
    levels = _fields(blocks[:, :128], 4, 64).add_(_fields(blocks[:, 128:192], 2, 32), alpha=16)
    _write(out, _centred(levels, 32), _half(blocks, 208) * blocks[:, 192:208].view(torch.int8))


def _iq4_xs(blocks: Tensor, out: Tensor) -> None:
    scales = _fields(blocks[:, 4:8], 4, 1) | _fields(blocks[:, 2:4], 2, 1) << 4
    _write(out, _looked_up(_fields(blocks[:, 8:], 4, 16)), _half(blocks, 0) * _centred(scales, 32))


_UNPACKERS: dict[str, Callable[[Tensor, Tensor], None]] = {
    "Q8_0": lambda blocks, out: _write(out, blocks[:, 2:].view(torch.int8), _half(blocks, 0)),
    "Q4_0": lambda blocks, out: _write(out, _centred(_fields(blocks[:, 2:], 4, 16), 8), _half(blocks, 0)),
    "Q4_1": lambda blocks, out: _write(out, _fields(blocks[:, 4:], 4, 16), _half(blocks, 0), -_half(blocks, 2)),
    "Q5_0": lambda blocks, out: _write(out, _centred(_five_bits(blocks, 2), 16), _half(blocks, 0)),
    "Q5_1": lambda blocks, out: _write(out, _five_bits(blocks, 4), _half(blocks, 0), -_half(blocks, 2)),
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": lambda blocks, out: _write(out, _fields(blocks[:, 16:], 4, 32), *_k_scales(blocks)),
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "IQ4_NL": lambda blocks, out: _write(out, _looked_up(_fields(blocks[:, 2:], 4, 16)), _half(blocks, 0)),
    "IQ4_XS": _iq4_xs,
}
