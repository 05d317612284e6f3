"""Keeps decoded weights, as NumPy arrays or as PyTorch matrices, within a budget of bytes."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from threading import Lock
from typing import Any, TypeVar

Decoded = TypeVar("Decoded")


class WeightCache:
    """Keeps weights only during `for_one_block`, unless it is `permanent`.

    Nothing is evicted to make room. Each prompt reads a block's weights in the same order, so the least recently used
    weight is always the one that is needed next.
    """

    def __init__(self, budget: int, *, permanent: bool = False) -> None:
        self._budget, self._permanent = budget, permanent
        self._room = budget if permanent else 0
        self._entries: dict[Hashable, Any] = {}
        self._lock = Lock()

    @contextmanager
    def for_one_block(self) -> Iterator[None]:
        if not self._permanent:
            self._room = self._budget
        try:
            yield
        finally:
            self.release()

    def release(self) -> None:
        if not self._permanent:
            self._room, self._entries = 0, {}

    def can_keep(self, key: Hashable, nbytes: int) -> bool:
        return key in self._entries or nbytes <= self._room

    def get(self, key: Hashable, nbytes: int, decode: Callable[[], Decoded]) -> Decoded:
        """Returns the entry for `key`. An absent one is decoded, and is kept if its `nbytes` fit."""
        if key not in self._entries and nbytes <= self._room:
            # Two threads often want the same weight at once.
            with self._lock:
                if key not in self._entries and nbytes <= self._room:
                    self._entries[key] = decode()
                    self._room -= nbytes
        entry: Decoded = self._entries[key] if key in self._entries else decode()
        return entry

    def extended(self) -> "WeightCache":
        """Returns a permanent cache that starts with these entries and has a whole budget besides."""
        other = WeightCache(self._budget, permanent=True)
        other._entries = dict(self._entries)
        return other
