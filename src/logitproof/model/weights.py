"""A model's weights, decoded when asked for and always in the source's row order."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from logitproof.formats.stored import ALL_ROWS, Array, Rows, StoredTensor

KEPT_BYTES = 2**30
_CHUNK_ELEMENTS = 2**20


@dataclass(frozen=True, eq=False)
class Weight:
    stored: StoredTensor
    order: Array | None = None
    """Where each of the source's rows is stored; for a vector, each of its elements."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape

    def rows(self, rows: Rows = ALL_ROWS) -> Array:
        if self.order is None:
            return self.stored.rows(rows)
        if len(self.shape) == 1:
            return self.stored.rows(rows)[:, self.order]
        return self.stored.rows(self.order[rows])

    def values(self) -> Array:
        return self.rows().reshape(self.shape)

    def chunks(self) -> Iterator[Array]:
        """All rows, a few megabytes at a time."""
        step = max(1, _CHUNK_ELEMENTS // self.shape[-1])
        for first in range(0, self.stored.row_count, step):
            yield self.rows(slice(first, first + step))


class Weights:
    """Keeps the first `KEPT_BYTES` that it decodes.

    A forward pass reads in a cycle, so evicting the oldest entry would never give a hit on a large model.
    """

    def __init__(self, lazy: Mapping[str, Weight]) -> None:
        self.lazy = dict(lazy)
        self._kept: dict[str, Array] = {}
        self._room = KEPT_BYTES

    def replaced(self, name: str, values: Array) -> "Weights":
        """A copy in which the products and norms see `values` as that weight."""
        copy = Weights(self.lazy)
        copy._kept, copy._room = self._kept | {name: values}, self._room
        return copy

    def __contains__(self, name: str) -> bool:
        return name in self.lazy

    def __getitem__(self, name: str) -> Array:
        values = self._kept.get(name)
        if values is None:
            values = self.lazy[name].values()
            values.flags.writeable = False
            if values.nbytes <= self._room:
                self._room -= values.nbytes
                self._kept[name] = values
        return values
