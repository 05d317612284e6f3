"""Describes every tensor of a file well enough to find, read and check it without this tool."""

import hashlib
import sys
from pathlib import Path
from typing import Literal, Self

import numpy as np
from pydantic import PositiveInt, model_validator

from logitproof.formats.gguf_reader import read_shard
from logitproof.formats.safetensors_reader import read_safetensors
from logitproof.formats.stored import StoredTensor
from logitproof.formats.tensor_types import block_size
from logitproof.formats.validation import Closed, Sha256, Text


class TensorRecord(Closed):
    name: Text
    type: Text
    shape: list[PositiveInt]
    strides: list[PositiveInt]
    """Strides are in bytes. In a quantized type, the last one steps from block to block."""
    layout: Literal["row-major"]
    endianness: Literal["little", "big"]
    sha256: Sha256
    """This hashes the bytes as they are stored."""

    @model_validator(mode="after")
    def _a_stride_for_each_axis(self) -> Self:
        if not self.shape or len(self.strides) != len(self.shape):
            raise ValueError("needs a shape, and a stride for each of its axes")
        return self


def tensor_records(path: Path) -> list[TensorRecord] | None:
    """Describes each tensor in a file. It returns None for a file that is not one of tensors."""
    with path.open("rb") as file:
        is_gguf = file.read(4) == b"GGUF"
    if is_gguf:
        return [_stored(tensor) for tensor in read_shard(path).tensors.values()]
    if path.suffix.lower() == ".safetensors":
        return [_stored(tensor) for tensor in read_safetensors(path)]
    return _npz(path) if path.suffix.lower() == ".npz" else None


def _stored(tensor: StoredTensor) -> TensorRecord:
    raw = tensor.raw()
    blocks = tensor.shape[-1] // block_size(tensor.type)
    strides = [raw.shape[1] // blocks]
    for extent in (*tensor.shape[:-1], blocks)[:0:-1]:
        strides.insert(0, strides[0] * extent)
    return TensorRecord(
        name=tensor.name,
        type=tensor.type,
        shape=list(tensor.shape),
        strides=strides,
        layout="row-major",
        endianness="little",
        sha256=hashlib.sha256(raw.data).hexdigest(),
    )


def _npz(path: Path) -> list[TensorRecord]:
    with np.load(path) as arrays:
        return [
            TensorRecord(
                name=name,
                type=f"{values.dtype.kind.upper()}{8 * values.itemsize}",
                shape=list(values.shape),
                strides=list(values.strides),
                layout="row-major",
                endianness=sys.byteorder,
                sha256=hashlib.sha256(values.data).hexdigest(),
            )
            for name, values in arrays.items()
            if values.dtype.kind != "U"
        ]
