"""Writes a GGUF file one tensor at a time."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np
from gguf import GGMLQuantizationType, GGUFValue, GGUFValueType, GGUFWriter

from logitproof.formats.gguf_reader import ARCHITECTURE
from logitproof.formats.stored import Array, StoredTensor
from logitproof.formats.tensor_types import TYPE_BY_NAME
from logitproof.progress import progress_bar

Plain = bool | int | float | str | list[bool] | list[int] | list[float] | list[str]


@dataclass(frozen=True)
class PendingTensor:
    name: str
    type: str
    shape: tuple[int, ...]
    encoded: Callable[[], Array]
    """Makes the bytes when their turn comes."""

    @classmethod
    def copy_of(cls, name: str, stored: StoredTensor) -> "PendingTensor":
        return cls(name, stored.type, stored.shape, stored.raw)


def typed(value: Plain) -> GGUFValue:
    """A value in the type that llama.cpp expects for its kind."""
    if isinstance(value, list):
        return GGUFValue(value, GGUFValueType.ARRAY, GGUFValueType.get_type(value[0]))
    return GGUFValue(value, GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value))


def rewritable(fields: Mapping[str, GGUFValue]) -> dict[str, GGUFValue]:
    """A file's keys, for a copy that is one file with the usual alignment. The writer refuses an empty array."""
    kept = (key for key in fields if not key.startswith(("split.", "general.alignment")))
    return {key: fields[key] for key in kept if fields[key].value != []}


def write_gguf(path: Path, fields: Mapping[str, GGUFValue], tensors: Sequence[PendingTensor]) -> None:
    with closing(GGUFWriter(path, "")) as writer:
        # The writer starts with an architecture, which an importance matrix does not have.
        writer.kv_data[0].clear()
        for key in sorted(fields, key=lambda key: key != ARCHITECTURE):
            writer.add_key_value(key, fields[key].value, fields[key].type, fields[key].sub_type)
        for tensor in tensors:
            kind = TYPE_BY_NAME[tensor.type]
            nbytes = math.prod(tensor.shape) // kind.block * kind.block_bytes
            # The writer only packs this number, so it also takes one that its own enum lacks.
            number = cast(GGMLQuantizationType, kind.number)
            writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), nbytes, raw_dtype=number)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        with progress_bar("Writing tensors", len(tensors)) as advance:
            for tensor in tensors:
                writer.write_tensor_data(tensor.encoded())
                advance(1)
