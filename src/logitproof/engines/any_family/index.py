"""Finds, among all the values that an engine has shown, those that are nearest to one of the reference's."""

import hashlib
from collections import defaultdict
from collections.abc import Container, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice

import numpy as np

from logitproof.formats.stored import Array, slices
from logitproof.formats.thresholds import threshold

_TOKENS, _DIRECTIONS, _CONFIRMED = 64, 16, 3
_COLUMNS_AT_ONCE, _MOST_COLUMNS_TO_ORDER = 2**10, 2**16


@dataclass(frozen=True)
class Match:
    name: str
    order: Array | None
    """Where the engine has each of the reference's columns, if it keeps them in another order."""
    distance: float


@np.errstate(all="ignore")
def distance(ours: Array, theirs: Array) -> float:
    """Returns the RMS over the tokens of each one's relative difference. No single token counts for more than 1."""
    lengths = np.maximum(*(np.linalg.norm(each, axis=-1) for each in (ours, theirs)))
    return float(_rms(np.linalg.norm(ours - theirs, axis=-1), lengths))


class ValueIndex:
    """Holds a few figures of each value, by its width. A value is read in full only to confirm a match."""

    def __init__(self, values: Mapping[str, Array], tokens: int) -> None:
        self._values = values
        self._sample = np.unique(np.linspace(0, tokens - 1, _TOKENS).round().astype(int))
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.repeats: dict[str, str] = {}
        """Maps each value that only repeats another to the name of that one."""
        first_names, by_width = dict[bytes, str](), defaultdict(list)
        for name, rows in values.items():
            self.shapes[name] = rows.shape
            if len(rows) != tokens:
                continue
            digest = hashlib.blake2b(np.ascontiguousarray(rows).data).digest()
            if (first := first_names.setdefault(digest, name)) != name:
                self.repeats[name] = first
            else:
                sample = rows[self._sample]
                by_width[rows.shape[1]].append((name, _sketch(sample), _figures(sample)))
        self._by_width: dict[int, tuple[list[str], Array, Array]] = {}
        for width, each in by_width.items():
            names, sketches, figures = zip(*each, strict=True)
            self._by_width[width] = list(names), np.stack(sketches), np.stack(figures)

    def read(self, match: Match) -> Array:
        rows = self._values[match.name]
        return rows if match.order is None else rows[:, match.order]

    @np.errstate(all="ignore")
    def nearest(self, rows: Array, excluded: Container[str] = ()) -> Match | None:
        """Returns the value with the least distance, in whichever order it has its columns."""
        if rows.shape[1] not in self._by_width:
            return None
        names, sketches, figures = self._by_width[rows.shape[1]]
        sample = rows[self._sample]
        own_sketch, own_figures = _sketch(sample), _figures(sample)
        by_sketch = _rms(np.linalg.norm(sketches - own_sketch, axis=2), np.linalg.norm(own_sketch, axis=1))
        found = [self._match(rows, names[at]) for at in _least(by_sketch, names, excluded)]
        best = min(found, key=lambda each: each.distance, default=None)
        by_figures = _rms(np.linalg.norm(figures - own_figures, axis=2), own_figures[:, -1])
        for at in _least(by_figures, names, excluded):
            is_promising = best and by_figures[at] < min(threshold("pairing.close"), best.distance / 4)
            if best and is_promising and (order := _column_order(sample, self._values[names[at]][self._sample])).size:
                best = min(best, self._match(rows, names[at], order), key=lambda each: each.distance)
        return best

    @np.errstate(all="ignore")
    def alike(self, rows: Array, excluded: Container[str]) -> list[Match]:
        """Returns the values that point in much the same direction, whatever their size, the most alike first."""
        if rows.shape[1] not in self._by_width:
            return []
        names, sketches, _ = self._by_width[rows.shape[1]]
        own = _sketch(rows[self._sample])
        lengths = np.linalg.norm(sketches, axis=2) * np.linalg.norm(own, axis=1)
        cosines = np.nan_to_num(np.einsum("ntd,td->nt", sketches, own) / lengths).mean(axis=1)
        chosen = [at for at in _least(-cosines, names, excluded) if cosines[at] > threshold("pairing.least_cosine")]
        # A norm's input and its result point the same way, and the input comes first.
        tied = sorted(at for at in chosen if cosines[chosen[0]] - cosines[at] < threshold("pairing.close"))
        return [self._match(rows, names[at]) for at in dict.fromkeys([*tied, *chosen[:2]])]

    def _match(self, rows: Array, name: str, order: Array | None = None) -> Match:
        return Match(name, order, distance(rows, self.read(Match(name, order, 0))))


def _rms(errors: Array, lengths: Array) -> Array:
    shares = np.where(errors == 0, 0, np.nan_to_num(errors / lengths, nan=1).clip(max=1))
    return np.asarray(np.sqrt(np.mean(np.square(shares, dtype=np.float64), axis=-1)))


def _least(scores: Array, names: list[str], excluded: Container[str]) -> list[int]:
    allowed = (int(at) for at in np.argsort(scores, kind="stable") if names[at] not in excluded)
    return list(islice(allowed, _CONFIRMED))


@lru_cache(maxsize=32)
def _directions(width: int) -> Array:
    return np.random.default_rng(width).standard_normal((width, _DIRECTIONS), np.float32)


@np.errstate(all="ignore")
def _sketch(rows: Array) -> Array:
    """Projects each row on a few random directions, which roughly keeps the distances between values."""
    return np.asarray(rows @ _directions(rows.shape[1]))


@np.errstate(all="ignore")
def _figures(rows: Array) -> Array:
    """Returns each row's sum, absolute sum and length, which no reordering of the columns changes."""
    absolute = np.abs(rows).sum(axis=1) / rows.shape[1] ** 0.5
    return np.stack([rows.sum(axis=1), absolute, np.linalg.norm(rows, axis=1)], axis=1)


def _column_order(ours: Array, theirs: Array) -> Array:
    """Returns the nearest of their columns to each of ours, or nothing if that is no reordering."""
    if (width := ours.shape[1]) > _MOST_COLUMNS_TO_ORDER:
        return np.empty(0, int)
    lengths = np.linalg.norm(ours, axis=1, keepdims=True) + np.finfo(np.float32).tiny
    ours, theirs = (np.divide(each, lengths, dtype=np.float64) for each in (ours, theirs))
    halves = np.einsum("tc,tc->c", theirs, theirs) / 2
    parts = slices(width, _COLUMNS_AT_ONCE)
    order = np.concatenate([(ours[:, part].T @ theirs - halves).argmax(axis=1) for part in parts])
    return order if len(np.unique(order)) == width else np.empty(0, int)
