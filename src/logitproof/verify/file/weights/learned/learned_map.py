"""Shows each side's tensors in the other's layout, once the recipes are learned."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from logitproof.formats.stored import StoredTensor
from logitproof.graph.weights import Weight
from logitproof.model.model import ModelFiles
from logitproof.verify.file.weights.learned.blocks import Block
from logitproof.verify.file.weights.learned.candidates import bias_recipe
from logitproof.verify.file.weights.learned.changes import TensorChange, change_of
from logitproof.verify.file.weights.learned.learning import Learner
from logitproof.verify.file.weights.learned.lines import squeezed
from logitproof.verify.file.weights.learned.rebuilt import (
    Use,
    in_file_layout,
    in_source_layout,
    is_wholly_used,
    part_of,
    reshaped,
)
from logitproof.verify.file.weights.learned.recipe import TensorRecipe
from logitproof.verify.file.weights.learned.revising import TensorKind
from logitproof.verify.file.weights.learned.sources import EMBEDDING, HEAD, Sources


@dataclass(eq=False)
class LearnedMap:
    """Tells how a checkpoint's tensors became a file's. No weight is read until its rows are asked for."""

    in_source_layout: dict[str, Weight] = field(default_factory=dict)
    """For each paired tensor of the source, these are the file's values in the source's shape, order and scale."""
    in_file_layout: dict[str, Weight] = field(default_factory=dict)
    """For each paired tensor of the file, these are the source's values as the file should hold them."""
    file_tensors: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """These tensors of the file hold each paired tensor of the source."""
    changes: dict[str, TensorChange] = field(default_factory=dict)
    """Each source tensor that was not simply copied or stacked has an entry."""
    only_in_source: tuple[str, ...] = ()
    only_in_file: tuple[str, ...] = ()
    lacking: dict[str, Weight] = field(default_factory=dict)
    """The file has these tensors in another shape or not at all, though its other blocks or its head call for them."""
    guessed: dict[str, Weight] = field(default_factory=dict)
    """The file would likely hold the source's unpaired tensors as these. llama.cpp may not want them."""
    own_head: Weight | None = None
    """This is the file's head in the layout of the source's embedding, where only the source ties the two."""
    shares_matrices: bool = False
    """It is False if no matrix of the file is even close to one of the source's."""


_learned: list[tuple[ModelFiles, ModelFiles, LearnedMap]] = []


def learn_map(source: ModelFiles, file: ModelFiles) -> LearnedMap:
    """Learns the map between a checkpoint and a GGUF. Asking again for the same two objects costs nothing."""
    if not (_learned and _learned[0][0] is source and _learned[0][1] is file):
        _learned[:] = [(source, file, _learn(source, file))]
    return _learned[0][2]


def _learn(source: ModelFiles, file: ModelFiles) -> LearnedMap:
    learner, learned = Learner(source, file), LearnedMap()
    learner.learn()
    sources, stored = learner.sources, file.header.tensors
    uses: dict[str, list[Use]] = defaultdict(list)
    for kind in learner.kinds:
        for member in kind.members:
            recipe, tensor = kind.recipe_in(member.block), member.tensor
            learned.in_file_layout[tensor.name] = in_file_layout(recipe, member.pool, tensor)
            names = [member.pool[link.source].name for link in recipe.links]
            repeated = {name for name in names if _is_taken(uses.get(name, ()))}
            for name, link in zip(names, recipe.links, strict=True):
                if name not in repeated:
                    uses[name].append(Use(tensor, recipe, link))
                elif tensor.name == HEAD:
                    learned.own_head = in_source_layout([Use(tensor, recipe, link)], member.pool[link.source])
        learned.lacking |= dict(_lacking(kind, learner, stored))
    # An embedding model needs no head. In any other, llama.cpp takes the embedding for one that is absent.
    if sources.head and not _is_taken(uses.get(sources.head, ())) and HEAD not in stored and not file.pooling:
        for recipe in _as_embedding(learner.kinds, sources, sources.head):
            uses[sources.head] = [Use(stored[EMBEDDING], recipe, recipe.links[0])]
            learned.lacking[HEAD] = in_file_layout(recipe, sources.outside, stored[EMBEDDING])
    guessed = {
        expected: reshaped(tensor := sources.tensors[name], squeezed(tensor.shape))
        for name, expected in sources.expected_names.items()
        if name not in uses
    }
    guessed |= {name: weight for kind in learner.kinds for name, weight in _biases(kind, uses.keys())}
    learned.guessed = {name: weight for name, weight in guessed.items() if name not in stored}
    for name, used in uses.items():
        _add_source(learned, sources, name, used, stored)
    learned.in_file_layout = {name: learned.in_file_layout[name] for name in stored if name in learned.in_file_layout}
    best = [kind.tied[0] for kind in learner.kinds if kind.recipe.cut.length > 1]
    learned.shares_matrices = any(each.supporters or each.is_close for each in best)
    learned.only_in_source = tuple(name for name in sources.stored if name not in learned.in_source_layout)
    learned.only_in_file = tuple(name for name in stored if name not in learned.in_file_layout)
    return learned


def _is_taken(uses: Sequence[Use]) -> bool:
    return any(each.recipe.is_whole for each in uses) or is_wholly_used(uses)


def _add_source(
    learned: LearnedMap, sources: Sources, name: str, uses: Sequence[Use], stored: Mapping[str, StoredTensor]
) -> None:
    """Adds a tensor of the source, or each member of a stack."""
    tensor, first_row = sources.tensors[name], 0
    whole, change = in_source_layout(uses, tensor), change_of(uses, tensor, stored.get(sources.hints.get(name, "")))
    holders = tuple(dict.fromkeys(each.tensor.name for each in uses))
    for member in sources.members[name]:
        shape = sources.stored[member].shape
        learned.in_source_layout[member], learned.file_tensors[member] = part_of(whole, first_row, shape), holders
        if change:
            as_stored = change.as_stored and part_of(change.as_stored, first_row, shape)
            learned.changes[member] = replace(change, as_stored=as_stored)
        first_row += math.prod(shape) // tensor.shape[-1]


def _lacking(kind: TensorKind, learner: Learner, stored: Mapping[str, StoredTensor]) -> Iterator[tuple[str, Weight]]:
    """Yields the tensors of this kind that the file has in another shape, or lacks although the source has them."""
    first, sources = kind.members[0], learner.sources
    for member in kind.misshapen:
        yield member.tensor.name, _as_sibling(kind, member.block, sources)
    if first.block is None:
        return
    for block, pool in sources.blocks.items():
        if block.list != first.block.list:
            continue
        name = block.counterpart(first.tensor.name)
        if name not in stored and kind.recipe.applies_to(pool):
            shares = (learner.taken[pool[x.source].name] + kind.recipe.share_taken(x) for x in kind.recipe.links)
            if max(shares) < 1 + 1e-9:
                yield name, _as_sibling(kind, block, sources)


def _biases(kind: TensorKind, used: Collection[str]) -> Iterator[tuple[str, Weight]]:
    """Yields the bias of each of the kind's tensors, if the source has one that nothing in the file holds."""
    for member in kind.members:
        name, pool = member.tensor.name.removesuffix("weight") + "bias", member.pool
        recipe = bias_recipe(kind.recipe_in(member.block), pool)
        if recipe and not any(pool[link.source].name in used for link in recipe.links):
            shape = member.tensor.shape[:-1] or member.tensor.shape
            yield name, in_file_layout(recipe, pool, replace(member.tensor, shape=shape), is_own=False)


def _as_sibling(kind: TensorKind, block: Block | None, sources: Sources) -> Weight:
    pool = {**sources.outside, **sources.pool(block)}
    return in_file_layout(kind.recipe_in(block), pool, kind.members[0].tensor, is_own=False)


def _as_embedding(kinds: Sequence[TensorKind], sources: Sources, head: str) -> Iterator[TensorRecipe]:
    """Yields the embedding's recipe for the source's head, if the two have one shape."""
    for kind in kinds:
        link = kind.recipe.links[0]
        if kind.members[0].tensor.name == EMBEDDING and link.shape == sources.outside[head].shape:
            yield TensorRecipe(kind.recipe.cut, (replace(link, source=head),))
