"""A tensor that stays on disk until its rows are asked for."""

import math
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import numpy.typing as npt

from logitproof.errors import UnsupportedError

Array = npt.NDArray[Any]
Rows = slice | Array
ALL_ROWS = slice(None)


@dataclass(frozen=True)
class StoredTensor:
    name: str
    type: str
    """ggml's name for the type. safetensors calls its float types the same."""
    shape: tuple[int, ...]
    """Outermost axis first, as in NumPy."""
    path: Path
    offset: int
    nbytes: int

    @property
    def row_count(self) -> int:
        return math.prod(self.shape[:-1])

    def raw(self) -> Array:
        """The bytes of each row. The mapping lasts only as long as the array."""
        shape = (self.row_count, self.nbytes // self.row_count)
        return np.asarray(np.memmap(self.path, np.uint8, "r", self.offset, shape))

    def rows(self, rows: Rows = ALL_ROWS) -> Array:
        """Float32 values as `[rows, columns]`; a vector is one row."""
        return decode(self.raw()[rows], self.type)

    def part(self, first: int, rows: int) -> "StoredTensor":
        """Some consecutive rows as a matrix of their own, such as one expert of a stack."""
        row_bytes = self.nbytes // self.row_count
        offset = self.offset + first * row_bytes
        return replace(self, shape=(rows, self.shape[-1]), offset=offset, nbytes=rows * row_bytes)

    def require_decodable(self) -> None:
        if not _decodable(self.type):
            raise UnsupportedError(f"{self.path}: tensor {self.name!r} has type {self.type}, which cannot be decoded")


def block_size(type_name: str) -> int:
    """How many weights share a scale."""
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]][0]


def decode(raw: Array, type_name: str) -> Array:
    if type_name == "BF16":
        # Several times faster than gguf's, and most checkpoints are read through here.
        widened: Array = np.left_shift(raw.view("<u2"), 16, dtype=np.uint32)
        return widened.view(np.float32)
    # A damaged scale may decode to NaN; the comparison reports it.
    with np.errstate(all="ignore"):
        if type_name == "F64":
            return raw.view("<f8").astype(np.float32)
        return gguf.dequantize(raw, gguf.GGMLQuantizationType[type_name])


@cache
def _decodable(type_name: str) -> bool:
    try:
        _, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]]
        decode(np.zeros((1, block_bytes), np.uint8), type_name)
    except (KeyError, NotImplementedError):
        return False
    return True
