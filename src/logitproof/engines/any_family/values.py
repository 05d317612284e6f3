"""The values that an engine shows of one run, under its own names."""

import tempfile
from collections import defaultdict
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from logitproof.engines.rounding import Precision, Rounding
from logitproof.formats.stored import Array
from logitproof.locations import cache_folder

_BYTES_IN_MEMORY = 2**27


def token_axis(shape: tuple[int, ...], tokens: int) -> int | None:
    """Returns the axis that counts the tokens. There is none in attention's scores, which have two such axes."""
    if tokens not in shape or (len(shape) > 2 and shape[-2:] == (tokens, tokens)):
        return None
    return shape.index(tokens)


def token_rows(values: Array, axis: int) -> Array:
    """Returns one row for each token, which holds all its other axes."""
    return np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1)


class Spool(Mapping[str, Array]):
    """Keeps arrays by name, on disk once they are large. Rows that are added under one name are joined."""

    def __init__(self) -> None:
        # The system's temporary folder is often held in memory.
        self._file = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY, dir=str(cache_folder()))  # noqa: SIM115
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


@dataclass(frozen=True, kw_only=True)
class ShownValues:
    """A value has one row for each token, or for each of `output_rows`."""

    values: Mapping[str, Array]
    """These include `logits` or `pooled`."""
    rounding: Rounding
    output_rows: Array | None = None
    """The tokens whose logits are shown, if not all are."""
    stored_as: Mapping[str, Precision] = field(default_factory=dict)
    """The type of each value that was not handed over in float32."""
    is_complete: bool = False
    """The engine offered all that it computes, so a block without a pair is a block that disagrees."""
    experts: Mapping[int, tuple[int, list[int]]] = field(default_factory=dict)
    """For each block that has experts, how many it has and which ones were chosen."""

    def take(self, names: Collection[str]) -> dict[str, Array]:
        """Reads those of the values that the run shows."""
        return {name: self.values[name] for name in names if name in self.values}

    def in_slabs(self, name: str, most_elements: int) -> Iterator[Array]:
        """Reads one value, some rows at a time."""
        for part in self._parts(name):
            yield from np.array_split(part, min(len(part), -(-part.size // most_elements)))

    def _parts(self, name: str) -> Iterable[Array]:
        return self.take([name]).values()

    def close(self) -> None:
        if isinstance(self.values, Spool):
            self.values.close()


@dataclass(frozen=True, kw_only=True)
class StreamedValues(ShownValues):
    """The engine runs while its values are taken, so none waits on disk. Each can be taken once, in about its order."""

    values: dict[str, Array]
    """The values that have arrived, and have not been taken."""
    arriving: Generator[tuple[str, Array]]
    order: Sequence[str]
    """All the names that may arrive, in their order. The last is the result's, which may come in several parts."""

    def take(self, names: Collection[str]) -> dict[str, Array]:
        last = max((at for at, name in enumerate(self.order) if name in names), default=-1)
        # A value that this run lacks is given up once a later one has come.
        later = self.order[last + 1 :]
        while any(name not in self.values for name in names) and self.values.keys().isdisjoint(later):
            if (arrived := next(self.arriving, None)) is None:
                break
            self.values.update([arrived])
        return {name: self.values.pop(name) for name in names if name in self.values}

    def _parts(self, name: str) -> Iterable[Array]:
        yield from self.take([name]).values()
        yield from (part for _, part in self.arriving)

    def close(self) -> None:
        self.arriving.close()
