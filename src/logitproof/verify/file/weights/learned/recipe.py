"""Describes how a converter makes one kind of tensor: which lines it takes from where, and what it does to values."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from logitproof.formats.stored import Array, StoredTensor
from logitproof.verify.file.weights.learned.lines import Cut

NO_LINE = -1
Trait = tuple[object, ...]
SourcePool = Mapping[str, StoredTensor]
"""The source's tensors that a tensor of the file may come from. Those of a block are named alike in every block."""


@dataclass(frozen=True)
class Formula:
    """Gives the file's value for a value of the source."""

    scale: float = 1.0
    offset: float = 0.0
    exponentiated: bool = False
    """The file holds -exp(x), as for the rates of a recurrent layer."""

    def apply(self, values: Array) -> Array:
        with np.errstate(all="ignore"):
            if self.exponentiated:
                return np.asarray(-np.exp(values, dtype=np.float64), np.float32)
            return values if self == UNCHANGED else values * np.float32(self.scale) + np.float32(self.offset)

    def undo(self, values: Array) -> Array:
        with np.errstate(all="ignore"):
            if self.exponentiated:
                return np.asarray(np.log(-values, dtype=np.float64), np.float32)
            return values if self == UNCHANGED else (values - np.float32(self.offset)) / np.float32(self.scale)

    @property
    def is_usual(self) -> bool:
        """Says whether it is one that converters use, with no number that had to be fitted."""
        return self in (UNCHANGED, PLUS_ONE, MINUS_EXP)

    @property
    def is_exact(self) -> bool:
        """Says whether every program computes the same bits for it."""
        return self in (UNCHANGED, PLUS_ONE)


UNCHANGED, PLUS_ONE, MINUS_EXP = Formula(), Formula(offset=1.0), Formula(exponentiated=True)


@dataclass(frozen=True, eq=False)
class Link:
    """Takes some or all of a file tensor's lines from one tensor of the source."""

    source: str
    shape: tuple[int, ...]
    cut: Cut
    origins: Array | None = None
    """This holds the source's line, or NO_LINE, for each line of the file. None stands for the same numbers."""
    formula: Formula = UNCHANGED

    @cached_property
    def targets(self) -> Array | None:
        """Returns the file's line, or NO_LINE, for each line of the source."""
        if self.origins is None:
            return None
        targets, taken = np.full(self.cut.count, NO_LINE), np.flatnonzero(self.origins != NO_LINE)
        targets[self.origins[taken]] = taken
        return targets

    @cached_property
    def steps(self) -> Array:
        """Returns the distances between the source's lines that follow one another in the file's first plane."""
        if self.origins is None:
            return np.ones(0, int)
        return np.asarray(np.diff(self.origins[(self.origins != NO_LINE) & (self.origins < self.cut.in_plane)]))

    @property
    def is_reordered(self) -> bool:
        return bool((self.steps < 0).any())

    @property
    def parts_neighbours(self) -> bool:
        """Says whether single lines are moved, as for RoPE, and not whole runs such as heads."""
        return self.is_reordered and bool(np.mean(self.steps != 1) > 1 / 4)


@dataclass(frozen=True, eq=False)
class TensorRecipe:
    """Makes a tensor of the file from the source's. A line that no link fills is padding, and holds zeros."""

    cut: Cut
    links: tuple[Link, ...]

    def applies_to(self, pool: SourcePool) -> bool:
        return all(link.source in pool and pool[link.source].shape == link.shape for link in self.links)

    def with_formula(self, formula: Formula) -> "TensorRecipe":
        return TensorRecipe(self.cut, tuple(replace(link, formula=formula) for link in self.links))

    def share_taken(self, link: Link) -> float:
        """Returns the share of a source tensor's lines that this link takes."""
        if link.targets is None:
            return min(1.0, self.cut.count / link.cut.count)
        return float(np.mean(link.targets != NO_LINE))

    def is_transposed(self, link: Link) -> bool:
        return link.cut.by_columns != self.cut.by_columns and self.cut.length > 1

    @property
    def is_whole(self) -> bool:
        """Says whether it takes one tensor, with the lines in their order."""
        return len(self.links) == 1 and self.links[0].origins is None

    @property
    def formula(self) -> Formula:
        """Returns the formula of the first link, which only a tensor that is scaled in parts does not have in all."""
        return self.links[0].formula

    @cached_property
    def traits(self) -> frozenset[Trait]:
        """Returns what sets it apart from a copy, in a form in which the recipes of two kinds can be compared."""
        traits: set[Trait] = set()
        for link in self.links:
            if self.is_transposed(link):
                traits.add(("transposed",))
            if link.is_reordered:
                traits.add(("reordered", int(link.steps[0]), int(link.steps[link.steps < 0][0])))
            if link.formula.scale != 1:
                traits.add(("scaled",))
            if link.formula.offset or link.formula.exponentiated:
                traits.add(("shifted", link.formula))
        return frozenset(traits)


def follow(mapping: Array | None, lines: Array, count: int) -> Array:
    """Looks up lines in a link's `origins` or `targets`. The other side has `count` lines."""
    return np.where(lines < count, lines, NO_LINE) if mapping is None else mapping[lines]
