"""Holds an engine's values until they are judged."""

import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np

from logitproof.formats.stored import Array
from logitproof.locations import cache_folder

_BYTES_IN_MEMORY = 2**27


class Spool(Mapping[str, Array]):
    """Keeps arrays by name, on disk once they are large. Rows that are added under one name are joined."""

    def __init__(self, *, is_large: bool = False) -> None:
        # The system's temporary folder is often held in memory.
        room = 1 if is_large else _BYTES_IN_MEMORY
        self._file = tempfile.SpooledTemporaryFile(room, dir=str(cache_folder()))  # noqa: SIM115
        self._offsets: dict[str, list[int]] = defaultdict(list)
        self.rows: dict[str, int] = defaultdict(int)

    def add(self, name: str, rows: Array) -> None:
        if not len(rows):
            return
        self._offsets[name].append(self._file.seek(0, 2))
        self.rows[name] += len(rows)
        np.save(self._file, rows)

    def drop(self, name: str) -> None:
        del self._offsets[name], self.rows[name]

    def clear(self) -> None:
        self._offsets.clear()
        self.rows.clear()
        self._file.truncate(0)

    def close(self) -> None:
        self._file.close()

    def parts(self, name: str) -> Iterator[Array]:
        """Yields the rows as they were added."""
        for offset in self._offsets[name]:
            self._file.seek(offset)
            yield np.load(self._file)

    def __getitem__(self, name: str) -> Array:
        if name not in self._offsets:
            raise KeyError(name)
        parts = list(self.parts(name))
        return np.concatenate(parts) if parts[1:] else parts[0]

    def __contains__(self, name: object) -> bool:
        return name in self._offsets

    def __iter__(self) -> Iterator[str]:
        return iter(self._offsets)

    def __len__(self) -> int:
        return len(self._offsets)
