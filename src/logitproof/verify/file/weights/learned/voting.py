"""Lets the blocks vote on the recipe for a kind of tensor, so that a fault in one of them is not learned."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from logitproof.formats.stored import StoredTensor
from logitproof.formats.tensor_types import is_quantized
from logitproof.formats.thresholds import threshold
from logitproof.verify.file.weights.learned.blocks import Block
from logitproof.verify.file.weights.learned.factors import Factors
from logitproof.verify.file.weights.learned.recipe import (
    MINUS_EXP,
    PLUS_ONE,
    UNCHANGED,
    Formula,
    SourcePool,
    TensorRecipe,
)
from logitproof.verify.file.weights.learned.sample import Fit, LineSample, line_tolerance, sampled_lines

MISTAKEN_OFFSETS = {Formula(offset=-1.0): UNCHANGED, Formula(offset=2.0): PLUS_ONE}
"""No converter means these. They pair a tensor, which is then judged by the formula that was meant."""
_VOTERS = 5
_MOST_REGULAR_STEPS = 12
_LEAST_SHARE_MOVED = 1 / 16


@dataclass(frozen=True, eq=False)
class FileTensor:
    """One tensor of the file. Those that differ only in their block's number are of one kind."""

    tensor: StoredTensor
    block: Block | None
    pool: SourcePool

    def sample(self, recipe: TensorRecipe, *, importance: bool) -> LineSample:
        return LineSample.of(recipe, self.pool, self.tensor, sampled_lines(recipe.cut), importance=importance)


@dataclass(frozen=True, eq=False)
class Ballot:
    recipe: TensorRecipe
    voters: Sequence[FileTensor]
    fits: Sequence[Fit]

    @cached_property
    def supporters(self) -> list[FileTensor]:
        return [voter for voter, fit in zip(self.voters, self.fits, strict=True) if fit.holds]

    @property
    def has_majority(self) -> bool:
        return 2 * len(self.supporters) > len(self.voters)

    @property
    def is_unanimous(self) -> bool:
        return len(self.supporters) == len(self.voters)

    @cached_property
    def share(self) -> float:
        return float(np.mean([fit.share for fit in self.fits]))

    @cached_property
    @np.errstate(over="ignore")
    def misfit(self) -> float:
        return float(np.median([fit.misfit for fit in self.fits if fit.holds or not self.supporters]))

    @property
    def is_close(self) -> bool:
        """Says whether the tensors are the source's, though damaged in part or changed a little throughout."""
        loose = threshold("learning.loose_error")
        if self.recipe.cut.is_wide:
            loose = max(loose, line_tolerance(self.voters[0].tensor.type))
        return self.share > 1 / 2 or (self.misfit <= loose and self.recipe.formula.is_usual)

    @property
    def may_be_meant(self) -> bool:
        """Rules out a repacked block, and an irregular or slight reordering that no second block confirms."""
        for link in self.recipe.links:
            if link.origins is None or not link.is_reordered:
                continue
            if self.recipe.cut.by_columns and is_quantized(self.voters[0].tensor.type) and link.parts_neighbours:
                return False
            is_slight = np.mean(link.origins != np.arange(len(link.origins))) < _LEAST_SHARE_MOVED
            if len(self.supporters) < 2 and (is_slight or len(np.unique(link.steps)) > _MOST_REGULAR_STEPS):
                return False
        return True


def voters_for(recipe: TensorRecipe | None, members: Sequence[FileTensor]) -> list[FileTensor]:
    able = [each for each in members if recipe is None or recipe.applies_to(each.pool)]
    return [able[number] for number in np.unique(np.linspace(0, len(able) - 1, _VOTERS).round().astype(int))]


def ballots(
    recipe: TensorRecipe, members: Sequence[FileTensor], factors: Factors, *, importance: bool
) -> Iterator[Ballot]:
    """Puts a recipe to the vote as it is, and then with each formula that its lines might have gone through."""
    voters = voters_for(recipe, members)
    samples = [voter.sample(recipe, importance=importance) for voter in voters]
    yield (plain := Ballot(recipe, voters, [each.fit() for each in samples]))
    if plain.is_unanimous or any(link.formula != UNCHANGED for link in recipe.links):
        return
    formulas = [] if is_quantized(voters[0].tensor.type) else [PLUS_ONE, MINUS_EXP]
    if not recipe.cut.is_wide:
        formulas += MISTAKEN_OFFSETS
    for sample in samples:
        if not sample.is_unrelated():
            formulas += sample.fitted_formulas(factors)
    for formula in dict.fromkeys(formulas):
        yield Ballot(recipe.with_formula(formula), voters, [each.after(formula).fit() for each in samples])


def winners(cast: Sequence[Ballot], preference: Callable[[Ballot], tuple[object, ...]]) -> list[Ballot]:
    """Returns the ballots that the values cannot tell apart, with the preferred one first."""
    cast = [each for each in cast if each.may_be_meant and (each.supporters or each.is_close)]
    most = max((len(each.supporters) for each in cast), default=0)
    cast = [each for each in cast if len(each.supporters) == most]
    if cast and not most:
        least_share = max(each.share for each in cast) - (1 - threshold("learning.fitting_lines"))
        cast = [each for each in cast if each.share >= least_share]
    # Blocks may have different types, so only misfits in the same blocks can be compared.
    least = {tuple(x.supporters): min(y.misfit for y in cast if y.supporters == x.supporters) for x in cast}
    floor = threshold("learning.least_line_error")
    return sorted((x for x in cast if x.misfit <= 2 * least[tuple(x.supporters)] + floor), key=preference)
