"""Revises each kind's recipe in the light of the others, where the kind's own blocks cannot settle it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from logitproof.verify.file.weights.learned.blocks import Block
from logitproof.verify.file.weights.learned.factors import Factors
from logitproof.verify.file.weights.learned.lines import Cut, spread
from logitproof.verify.file.weights.learned.recipe import PLUS_ONE, UNCHANGED, Formula, TensorRecipe, Trait
from logitproof.verify.file.weights.learned.sample import LineSample
from logitproof.verify.file.weights.learned.voting import MISTAKEN_OFFSETS, Ballot, FileTensor

_LINES_FOR_A_GAIN = 16


@dataclass(eq=False)
class TensorKind:
    """The tensors that one recipe makes."""

    members: Sequence[FileTensor]
    tied: Sequence[Ballot]
    """These recipes fit equally well."""
    recipe: TensorRecipe
    misshapen: Sequence[FileTensor] = ()
    """The recipe gives these another shape than they have."""
    halved_every: int | None = None

    def recipe_in(self, block: Block | None) -> TensorRecipe:
        if not (block and self.halved_every):
            return self.recipe
        return self.recipe.with_formula(Formula(scale=0.5 ** (block.number // self.halved_every)))


def revise(kinds: Sequence[TensorKind], factors: Factors) -> None:
    for kind in kinds:
        if meant := MISTAKEN_OFFSETS.get(kind.recipe.formula):
            kind.recipe = kind.recipe.with_formula(meant)
    revised = [_beside(kind, [each for each in kinds if each is not kind], factors) for kind in kinds]
    periods = [_halving_period(kind) for kind in kinds]
    for kind, recipe, period in zip(kinds, revised, periods, strict=True):
        # One kind alone could be a scaled tensor in the last block.
        kind.recipe, kind.halved_every = recipe, period if periods.count(period) > 1 else None


def _beside(kind: TensorKind, others: Sequence[TensorKind], factors: Factors) -> TensorRecipe:
    best, usual = kind.tied[0], _usual_traits(kind, others)
    if len(best.voters) == 1:
        return _without_lone_traits(kind.recipe, others, usual, factors)
    if best.has_majority or not best.supporters:
        return kind.recipe
    sources = {link.source for link in kind.recipe.links}
    rivals = (each.recipe for each in kind.tied if {link.source for link in each.recipe.links} == sources)
    return next((each for each in rivals if each.traits and each.traits <= usual), kind.recipe)


def _usual_traits(kind: TensorKind, others: Sequence[TensorKind]) -> set[Trait]:
    """Returns what most other matrices in the blocks have, or most other vectors, and each order that any has."""
    alike = [x.recipe for x in others if x.members[0].block and x.recipe.cut.is_wide == kind.recipe.cut.is_wide]
    counts = Counter(trait for each in alike for trait in each.traits)
    return {trait for trait, count in counts.items() if trait[0] == "reordered" or 2 * count > len(alike)}


def _without_lone_traits(
    recipe: TensorRecipe, others: Sequence[TensorKind], usual: set[Trait], factors: Factors
) -> TensorRecipe:
    """Takes from a tensor that occurs once a needless transpose, a 1 or a scale, if the others do not have the like."""
    lone = recipe.traits.difference(*(each.recipe.traits for each in others))
    link, *more = recipe.links
    if more:
        return recipe
    is_undeclared = _has_undeclared_scale(recipe, factors) and not any(
        _has_undeclared_scale(x.recipe, factors) for x in others
    )
    has_other_vectors = any(not each.recipe.cut.is_wide for each in others)
    if is_undeclared or (("shifted", PLUS_ONE) in lone and has_other_vectors):
        recipe = recipe.with_formula(UNCHANGED)
    if ("transposed",) in recipe.traits - usual and recipe.is_whole and Cut.plain(link.shape) == recipe.cut:
        recipe = TensorRecipe(recipe.cut, (replace(recipe.links[0], cut=recipe.cut),))
    return recipe


def _has_undeclared_scale(recipe: TensorRecipe, factors: Factors) -> bool:
    return recipe.formula.scale != 1 and not factors.declared(recipe.formula.scale, tolerance=1e-9)


def _halving_period(kind: TensorKind) -> int | None:
    """Returns n if the kind's tensors are halved after every n blocks, as some converters do against overflow."""
    if kind.tied[0].is_unanimous or not kind.recipe.cut.is_wide:
        return None
    plain, lines = kind.recipe.with_formula(UNCHANGED), spread(kind.recipe.cut.count, _LINES_FOR_A_GAIN)
    gains = [LineSample.of(plain, each.pool, each.tensor, lines, importance=True).gain for each in kind.members]
    blocks = np.array([each.block.number if each.block else 0 for each in kind.members])
    with np.errstate(all="ignore"):
        halvings = -np.log2(gains).round()
    for period in range(1, blocks.max() + 1):
        is_halved = halvings == blocks // period
        # A long model may have a fault beside the halving.
        if is_halved[blocks >= period].any() and np.sum(~is_halved) <= len(blocks) // 8:
            return period
    return None
