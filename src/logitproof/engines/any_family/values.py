"""The values that an engine shows of one run, under its own names."""

from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from logitproof.engines.rounding import Precision, Rounding
from logitproof.engines.spool import Spool
from logitproof.formats.stored import Array


def token_axis(shape: tuple[int, ...], tokens: int) -> int | None:
    """Returns the axis that counts the tokens. There is none in attention's scores, which have two such axes."""
    if tokens not in shape or (len(shape) > 2 and shape[-2:] == (tokens, tokens)):
        return None
    return shape.index(tokens)


def token_rows(values: Array, axis: int) -> Array:
    """Returns one row for each token, which holds all its other axes."""
    return np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1)


@dataclass(frozen=True, kw_only=True)
class ShownValues:
    """A value has one row for each token, or for each of `output_rows`."""

    values: Mapping[str, Array]
    """These include `logits` or `pooled`."""
    rounding: Rounding
    output_rows: Array | None = None
    """The tokens whose logits are shown, if not all are."""
    top_ids: Array | None = None
    """The token of each value in `logits`, if only the likeliest are shown."""
    top_has_gaps: bool = False
    """A likelier token may be missing among them, because its text did not tell which one it is."""
    may_shift_logits: bool = False
    """Each row of the logits may have a constant added."""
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
