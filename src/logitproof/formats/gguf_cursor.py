"""Reads GGUF's primitive values, holding every count to a limit and to the bytes that remain."""

import os
import struct
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from gguf import GGUFValue, GGUFValueType

from logitproof.errors import InputError
from logitproof.formats.remote import size_of

MAX_STRING_BYTES = 2**26
MAX_ARRAY_ITEMS = 2**23
"""The limit is for all of a file's arrays together."""
MAX_ARRAY_DEPTH = 8

_SCALAR_CODES = {
    GGUFValueType.UINT8: "<B",
    GGUFValueType.INT8: "<b",
    GGUFValueType.UINT16: "<H",
    GGUFValueType.INT16: "<h",
    GGUFValueType.UINT32: "<I",
    GGUFValueType.INT32: "<i",
    GGUFValueType.UINT64: "<Q",
    GGUFValueType.INT64: "<q",
    GGUFValueType.FLOAT32: "<f",
    GGUFValueType.FLOAT64: "<d",
    GGUFValueType.BOOL: "<B",
}


class MalformedGGUF(InputError):
    def __init__(self, path: Path, field: str, offset: int, problem: str) -> None:
        super().__init__(f"{path}: {field} at byte {offset}: {problem}")
        self.path = path
        self.field = field
        self.offset = offset


class InnerArray(list[Any]):
    """Holds an array inside an array, with the type of its items, so that it can be written again."""

    def __init__(self, array: GGUFValue) -> None:
        super().__init__(array.value)
        self.item_type = array.sub_type


class Cursor:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path = path
        self.size = size_of(path)
        self._file = file
        self._items_left = MAX_ARRAY_ITEMS

    @property
    def offset(self) -> int:
        return self._file.tell()

    def error(self, field: str, offset: int, problem: str) -> MalformedGGUF:
        return MalformedGGUF(self.path, field, offset, problem)

    def read(self, field: str, length: int) -> bytes:
        data = self._file.read(length)
        if len(data) < length:
            problem = f"the file ends {length - len(data)} bytes short of it; is this a cut download?"
            raise self.error(field, self.size - len(data), problem)
        return data

    def unsigned(self, field: str, width: int) -> int:
        return int.from_bytes(self.read(field, width), "little")

    def count(self, field: str, limit: int, width: int = 8) -> int:
        count = self.unsigned(field, width)
        if count > limit:
            raise self.error(field, self.offset - width, f"{count} is over the limit of {limit}")
        # Whatever is counted takes at least a byte.
        if count > (left := self.size - self.offset):
            problem = f"it counts {count}, but only {left} bytes follow; is this a cut download?"
            raise self.error(field, self.offset - width, problem)
        return count

    def string(self, field: str, limit: int = MAX_STRING_BYTES) -> str:
        # A vocabulary holds half a million strings, so the checks of count() run only once something is amiss.
        prefix = self._file.read(8)
        length = int.from_bytes(prefix, "little")
        data = self._file.read(length) if length <= limit else b""
        if len(prefix) < 8 or len(data) < length:
            self._file.seek(-len(prefix) - len(data), os.SEEK_CUR)
            data = self.read(field, self.count(field, limit))
        try:
            return data.decode()
        except UnicodeDecodeError as error:
            raise self.error(field, self.offset - len(data) + error.start, "not valid UTF-8") from None

    def value(self, field: str) -> GGUFValue:
        kind = self._value_type(field)
        if kind == GGUFValueType.ARRAY:
            return self._array(field, depth=1)
        return GGUFValue(self._items(field, kind, 1, depth=0)[0], kind)

    def _value_type(self, field: str) -> GGUFValueType:
        number = self.unsigned(field, 4)
        try:
            return GGUFValueType(number)
        except ValueError:
            raise self.error(field, self.offset - 4, f"{number} is not a value type") from None

    def _array(self, field: str, depth: int) -> GGUFValue:
        if depth > MAX_ARRAY_DEPTH:
            raise self.error(field, self.offset, f"arrays nest deeper than the limit of {MAX_ARRAY_DEPTH}")
        kind = self._value_type(field)
        length = self.count(field, self._items_left)
        self._items_left -= length
        items = self._items(field, kind, length, depth)
        return GGUFValue(items, GGUFValueType.ARRAY, kind)

    def _items(self, field: str, kind: GGUFValueType, length: int, depth: int) -> list[Any]:
        if kind == GGUFValueType.STRING:
            return [self.string(field) for _ in range(length)]
        if kind == GGUFValueType.ARRAY:
            return [InnerArray(self._array(field, depth + 1)) for _ in range(length)]
        code = _SCALAR_CODES[kind]
        values = np.frombuffer(self.read(field, length * struct.calcsize(code)), code)
        if kind != GGUFValueType.BOOL:
            return list(values.tolist())
        if (values > 1).any():
            raise self.error(field, self.offset - length + int(np.argmax(values > 1)), "a bool must be 0 or 1")
        return list(values.astype(bool).tolist())
