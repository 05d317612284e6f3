"""Files on a server, of which only the header and a few small tensors are ever read.

Such a file has a placeholder on disk, so that it is found by name like any other. The placeholder holds none of the
file's bytes, and so no program can take it for the file.
"""

import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO
from weakref import WeakValueDictionary

from logitproof.errors import InputError

ReadRange = Callable[[int, int], tuple[bytes, int]]
"""Takes an offset and a length. Returns those bytes, or fewer at the file's end, and the size of the whole file."""

_FIRST_REQUEST_BYTES, _MOST_REQUEST_BYTES = 2**16, 2**19
_MOST_TENSOR_BYTES = 2**16

_by_placeholder: WeakValueDictionary[Path, "RemoteFile"] = WeakValueDictionary()


class RemoteFile:
    """The placeholder stands for the file as long as this object lives."""

    def __init__(self, placeholder: Path, read_range: ReadRange) -> None:
        self._name, self._read_range = placeholder.name, read_range
        opening, self.size = read_range(0, _FIRST_REQUEST_BYTES)
        self._opening = bytearray(opening)
        self._tensors: dict[tuple[int, int], bytes] = {}
        placeholder.parent.mkdir(parents=True, exist_ok=True)
        placeholder.write_text("This only stands for a file on a server.\n", encoding="utf-8")
        _by_placeholder[placeholder] = self

    def header_bytes(self, offset: int, most: int) -> bytearray:
        """Returns at least one byte, unless the file has ended. No header states its length, so requests grow."""
        while (known := len(self._opening)) <= offset < self.size:
            self._opening += self._read_range(known, min(known, _MOST_REQUEST_BYTES))[0]
        return self._opening[offset : offset + most]

    def tensor_bytes(self, name: str, offset: int, length: int) -> bytes:
        """Fetches a tensor that is really a setting, such as the factors of RoPE."""
        if length > _MOST_TENSOR_BYTES:
            raise InputError(f"{self._name}: its tensor {name!r} is needed, so the headers alone cannot be judged")
        if (offset, length) not in self._tensors:
            self._tensors[offset, length] = self._read_range(offset, length)[0]
        return self._tensors[offset, length]


class _HeaderStream(io.RawIOBase):
    def __init__(self, file: RemoteFile) -> None:
        self._file, self._offset = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._offset = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._offset, os.SEEK_END: self._file.size}[whence]
        return self._offset

    def readinto(self, buffer: Any) -> int:
        data = self._file.header_bytes(self._offset, len(buffer))
        buffer[: len(data)] = data
        self._offset += len(data)
        return len(data)


def remote_file(path: Path) -> RemoteFile | None:
    return _by_placeholder.get(path)


def open_header(path: Path) -> BinaryIO:
    """Opens a file for reading from its start, whether it is on disk or on a server."""
    return io.BufferedReader(_HeaderStream(remote)) if (remote := remote_file(path)) else path.open("rb")


def size_of(path: Path) -> int:
    return remote.size if (remote := remote_file(path)) else path.stat().st_size
