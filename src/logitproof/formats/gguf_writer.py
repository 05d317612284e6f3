"""Writes a GGUF file one tensor at a time."""

import math
import struct
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
from gguf import GGMLQuantizationType, GGUFValue, GGUFValueType, GGUFWriter

from logitproof.formats.gguf_cursor import InnerArray
from logitproof.formats.gguf_reader import ALIGNMENT, ARCHITECTURE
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


class Uint64List(list[int]):
    """Marks an array that llama.cpp reads only as 64-bit numbers, however small they are."""


def typed(value: Plain) -> GGUFValue:
    """Gives a value the GGUF type that llama.cpp expects for its kind. A float is rounded as it will be stored."""
    if isinstance(value, float):
        return GGUFValue(float(np.float32(value)), GGUFValueType.FLOAT32)
    if isinstance(value, list):
        is_wide = isinstance(value, Uint64List) or (type(value[0]) is int and max(map(int, value)) >= 2**32)
        item_type = GGUFValueType.UINT64 if is_wide else GGUFValueType.get_type(value[0])
        return GGUFValue(value, GGUFValueType.ARRAY, item_type)
    return GGUFValue(value, GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value))


def rewritable(fields: Mapping[str, GGUFValue]) -> dict[str, GGUFValue]:
    """Returns a file's keys for a copy that is one file, even if the original is in shards."""
    is_split = "split.count" in fields and fields["split.count"].value not in (0, 1)
    return {key: field for key, field in fields.items() if not (is_split and key.startswith("split."))}


class _Writer(GGUFWriter):
    """The package's own writer refuses an empty array, and guesses the types in a nested one."""

    def _pack_val(
        self, val: Any, vtype: GGUFValueType, add_vtype: bool, sub_type: GGUFValueType | None = None
    ) -> bytes:
        sub_type = val.item_type if isinstance(val, InnerArray) else sub_type
        if vtype != GGUFValueType.ARRAY or len(val):
            return super()._pack_val(val, vtype, add_vtype, sub_type)
        empty = struct.pack("<IQ", sub_type, 0)
        return struct.pack("<I", vtype) + empty if add_vtype else empty


def write_gguf(path: Path, fields: Mapping[str, GGUFValue], tensors: Sequence[PendingTensor]) -> None:
    with closing(_Writer(path, "")) as writer:
        if ALIGNMENT in fields:
            writer.data_alignment = fields[ALIGNMENT].value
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
