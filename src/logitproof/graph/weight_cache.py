"""Keeps decoded weights, as NumPy arrays or as PyTorch matrices, within a budget of bytes."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from threading import RLock
from typing import Any, TypeVar
from weakref import WeakSet

Decoded = TypeVar("Decoded")

_ABSENT: Any = object()
_sharing: WeakSet["WeightCache"] = WeakSet()
_sharing_lock = RLock()


class WeightCache:
    """Keeps weights only during `for_one_block`, unless it is `permanent`.

    A cache evicts none of its own weights. Each prompt reads a block's weights in the same order, so the least recently
    used weight is always the one that is needed next. All `shared` caches together stay within the budget, and one that
    needs room empties the other permanent ones.
    """

    def __init__(self, budget: int, *, permanent: bool = False, shared: bool = False) -> None:
        self._budget, self._permanent, self._shared = budget, permanent, shared
        self._is_open, self._held = permanent, 0
        self._entries: dict[Hashable, Any] = {}
        self._lock = RLock()
        if shared:
            with _sharing_lock:
                _sharing.add(self)

    @contextmanager
    def for_one_block(self) -> Iterator[None]:
        self._is_open = True
        try:
            yield
        finally:
            self.release()

    def release(self) -> None:
        if not self._permanent:
            self._is_open, self._held, self._entries = False, 0, {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def can_keep(self, key: Hashable, nbytes: int) -> bool:
        if key in self:
            return True
        taken = self._held + sum(other._held for other in self._others() if not other._permanent)
        return self._is_open and taken + nbytes <= self._budget

    def is_worth_keeping(self, key: Hashable, nbytes: int) -> bool:
        """Leaves out a matrix that would take much of the budget, as an output head does beside its large result."""
        return key in self or (4 * nbytes <= self._budget and self.can_keep(key, nbytes))

    def get(self, key: Hashable, nbytes: int, decode: Callable[[], Decoded]) -> Decoded:
        """Returns the entry for `key`. An absent one is decoded, and is kept if its `nbytes` fit."""
        entry: Decoded = self._entries.get(key, _ABSENT)
        if entry is _ABSENT and self.can_keep(key, nbytes):
            # Two threads often want the same weight at once.
            with self._lock:
                if (entry := self._entries.get(key, _ABSENT)) is _ABSENT and self.can_keep(key, nbytes):
                    self._make_room(nbytes)
                    entry = self._entries[key] = decode()
                    self._held += nbytes
        return decode() if entry is _ABSENT else entry

    def extended(self) -> "WeightCache":
        """Returns a permanent cache that starts with these entries and has a whole budget besides."""
        other = WeightCache(self._budget, permanent=True)
        other._entries = dict(self._entries)
        return other

    def _others(self) -> list["WeightCache"]:
        if not self._shared:
            return []
        with _sharing_lock:
            return [other for other in _sharing if other is not self and other._held]

    def _make_room(self, nbytes: int) -> None:
        others = sorted(self._others(), key=lambda other: -other._held)
        for evicted in (other for other in others if other._permanent):
            if self._held + nbytes + sum(other._held for other in others) > self._budget:
                evicted._held, evicted._entries = 0, {}
