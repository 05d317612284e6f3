"""Finds the recipe for each kind of tensor in a file, from the plainest explanations to the least likely."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from logitproof.formats.stored import StoredTensor, is_decodable
from logitproof.model.checkpoint import read_checkpoint_config
from logitproof.model.model import ModelFiles
from logitproof.verify.file.weights.learned.blocks import IN_BLOCK, Block
from logitproof.verify.file.weights.learned.candidates import (
    borrowed_recipes,
    scaled_in_parts,
    table_recipes,
    whole_recipes,
)
from logitproof.verify.file.weights.learned.factors import Factors
from logitproof.verify.file.weights.learned.lines import Cut, squeezed
from logitproof.verify.file.weights.learned.pairs import weight_pairs
from logitproof.verify.file.weights.learned.rebuilt import in_file_layout
from logitproof.verify.file.weights.learned.recipe import UNCHANGED, SourcePool, TensorRecipe
from logitproof.verify.file.weights.learned.revising import TensorKind, revise
from logitproof.verify.file.weights.learned.search import searched_recipes
from logitproof.verify.file.weights.learned.sources import EMBEDDING, HEAD, Sources
from logitproof.verify.file.weights.learned.voting import Ballot, FileTensor, ballots, voters_for, winners
from logitproof.verify.file.weights.relations import UNEXPLAINED, Partners, explain
from logitproof.verify.file.weights.rounding import compare_weight

_SEARCHED_BLOCKS = 3


def is_rope_table(name: str) -> bool:
    """Says whether a converter computes this tensor from the config."""
    return bool(re.match(r"(blk\.\d+\.)?rope_", name))


@dataclass(eq=False)
class _Question:
    """Holds the tensors with one name but for the block's number, while their recipe is sought."""

    members: list[FileTensor]
    cast: list[Ballot] = field(default_factory=list)

    @property
    def alike(self) -> list[FileTensor]:
        """Returns those with the commonest shape, from which the recipe is learned."""
        usual = Counter(squeezed(each.tensor.shape) for each in self.members).most_common(1)[0][0]
        return [each for each in self.members if squeezed(each.tensor.shape) == usual]

    @property
    def first(self) -> FileTensor:
        return self.alike[0]


class Learner:
    def __init__(self, source: ModelFiles, file: ModelFiles) -> None:
        self.sources, self.kinds = Sources(source, file), list[TensorKind]()
        self.taken: dict[str, float] = defaultdict(float)
        """The file holds this share of each source tensor."""
        self._file, self._importance = file, file.header.has_importance_matrix
        self._factors = Factors(read_checkpoint_config(source.path), source.extent.width)
        self._vocabularies = source.extent.vocab_size, file.extent.vocab_size
        self._reusing = False
        self._left: list[_Question] = []

    def learn(self) -> None:
        members = [
            FileTensor(tensor, Block.of(name), self.sources.pool(Block.of(name)))
            for name, tensor in self._file.header.tensors.items()
            if is_decodable(tensor.type) and not is_rope_table(name)
        ]
        # The head may be a second copy of the embedding, so it comes after it.
        for chosen in ([x for x in members if x.tensor.name != HEAD], [x for x in members if x.tensor.name == HEAD]):
            self._answer(chosen, (self._copied, self._searched, self._close, self._damaged))
        # What is left may come from outside its block, or repeat what another tensor holds.
        paired = {member for kind in self.kinds for member in (*kind.members, *kind.misshapen)}
        left = [each for each in members if each not in paired and each.tensor.name not in (EMBEDDING, HEAD)]
        self._reusing = True
        untaken = {name: each for name, each in self.sources.tensors.items() if not self.taken[name]}
        widened = [replace(x, pool={**self.sources.outside, **(x.pool if x.block else untaken)}) for x in left]
        self._answer(widened, (self._copied, self._searched))
        revise(self.kinds, self._factors)

    def _answer(self, members: Sequence[FileTensor], ways: Sequence[Callable[[_Question], Sequence[Ballot]]]) -> None:
        """Tries each way on all kinds before the next, so that a doubtful way only sees what the surer ones left."""
        by_name = defaultdict(list)
        for each in members:
            by_name[IN_BLOCK.sub(r"\1.*.\3", each.tensor.name)].append(each)
        self._left = [_Question(each) for each in by_name.values()]
        while self._left:
            # A vector may borrow the order of a matrix.
            open_questions = sorted(self._left, key=lambda each: not Cut.plain(each.first.tensor.shape).is_wide)
            self._left = []
            for way in ways:
                open_questions = [each for each in open_questions if not self._settle(each, way(each))]
            for question in open_questions:
                tried = [each for each in question.alike if each.pool.keys() == question.first.pool.keys()]
                self._ask_again([each for each in question.members if each not in tried])

    def _copied(self, question: _Question) -> Sequence[Ballot]:
        propose = table_recipes if self._is_table(question.first.tensor) else whole_recipes
        recipes = propose(question.first.tensor, self._free(question.first))
        for recipe in sorted(recipes, key=lambda recipe: self._against_hints(recipe, question.first)):
            self._vote(question, [recipe])
            if not self._against_hints(recipe, question.first) and any(each.is_unanimous for each in question.cast):
                break
        return [each for each in self._winners(question) if each.has_majority]

    def _searched(self, question: _Question) -> Sequence[Ballot]:
        for recipe in self._unusual_recipes(question) if not self._is_table(question.first.tensor) else ():
            self._vote(question, [recipe])
            if any(each.has_majority for each in self._winners(question)):
                break
        return [each for each in self._winners(question) if each.supporters]

    def _unusual_recipes(self, question: _Question) -> Iterator[TensorRecipe]:
        first = question.first
        if not Cut.plain(first.tensor.shape).is_wide:
            beside = [kind.recipe for kind in self.kinds if any(x.block == first.block for x in kind.members)]
            yield from borrowed_recipes(first.tensor, self._free(first), beside)
        yield from self._scaled_in_parts(question, question.cast)
        for attempt, member in enumerate(voters_for(None, question.alike)[:_SEARCHED_BLOCKS]):
            for recipe in searched_recipes(member.tensor, self._free(member), attempt):
                known = len(question.cast)
                yield recipe
                yield from self._scaled_in_parts(question, question.cast[known:])

    def _scaled_in_parts(self, question: _Question, cast: Sequence[Ballot]) -> Iterator[TensorRecipe]:
        for ballot in [each for each in cast if each.recipe.formula == UNCHANGED and each.recipe.cut.is_wide]:
            for voter in ballot.voters[:2]:
                if voter not in ballot.supporters and voter.sample(ballot.recipe, importance=True).is_parallel():
                    yield from filter(None, [scaled_in_parts(ballot.recipe, voter.pool, voter.tensor, self._factors)])

    def _close(self, question: _Question) -> Sequence[Ballot]:
        return self._winners(question)

    def _damaged(self, question: _Question) -> Sequence[Ballot]:
        """Pairs tensors of which none is the source's, if a known fault explains that, or if there is only one."""
        cast = [x for x in self._still_possible(question) if x.recipe.formula.is_usual and x.may_be_meant]
        nearest = min((self._against_hints(x.recipe, x.voters[0]) for x in cast), default=0)
        cast = [x for x in cast if self._against_hints(x.recipe, x.voters[0]) == nearest < 2]
        cast.sort(key=lambda each: (-each.share, self._preference(each)))
        if explained := next((each for each in cast if self._has_known_fault(each)), None):
            return [explained]
        whole = [each for each in cast if each.recipe.is_whole]
        is_certain = len({each.recipe.links[0].source for each in whole}) == len(question.members) == 1
        # Related values may have gone through a function that is unknown here.
        if is_certain and question.first.sample(whole[0].recipe, importance=self._importance).is_unrelated():
            return whole[:1]
        return []

    def _has_known_fault(self, ballot: Ballot) -> bool:
        by_voter = [weight_pairs(in_file_layout(ballot.recipe, x.pool, x.tensor), x.tensor) for x in ballot.voters]
        partners = Partners({pair.name: pair.source for pairs in by_voter for pair in pairs})
        for pair in (replace(each, importance=self._importance) for each in by_voter[0]):
            if not (match := compare_weight(pair)).comparison.within_limit:
                # Any number is a multiple of any other.
                return explain(pair, match, partners, [])[0] not in (*UNEXPLAINED, "tensor_scaled")
        return False

    def _vote(self, question: _Question, recipes: Iterable[TensorRecipe]) -> None:
        for recipe in recipes:
            question.cast += ballots(recipe, question.alike, self._factors, importance=self._importance)

    def _winners(self, question: _Question) -> list[Ballot]:
        return winners(self._still_possible(question), self._preference)

    def _still_possible(self, question: _Question) -> list[Ballot]:
        return [each for each in question.cast if each.recipe.applies_to(self._free(each.voters[0]))]

    def _preference(self, ballot: Ballot) -> tuple[int, ...]:
        recipe, voter = ballot.recipe, ballot.voters[0]
        is_reused = any(self.taken[voter.pool[link.source].name] for link in recipe.links)
        steps = sum(len(np.unique(link.steps)) for link in recipe.links)
        return self._against_hints(recipe, voter), len(recipe.traits), is_reused, not recipe.is_whole, steps

    def _against_hints(self, recipe: TensorRecipe, member: FileTensor) -> int:
        """Returns 0 if the gguf package expects this source, 2 if it expects it elsewhere, and otherwise 1."""
        hint = self.sources.hints.get(member.pool[recipe.links[0].source].name)
        return (
            1
            if hint is None or (hint, member.tensor.name) == (EMBEDDING, HEAD)
            else 0
            if hint == member.tensor.name
            else 2
        )

    def _free(self, member: FileTensor) -> SourcePool:
        """Returns the source's tensors that the file's may come from."""
        pool, head = member.pool, self.sources.head
        free = {name: each for name, each in pool.items() if self._reusing or self.taken[each.name] < 1 - 1e-9}
        if member.tensor.name == EMBEDDING and head and sum(x.shape == pool[head].shape for x in pool.values()) > 1:
            return {name: each for name, each in free.items() if name != head}
        if member.tensor.name != HEAD:
            return free
        if head:
            return {head: pool[head]}
        embedding = [x.recipe.links[0].source for x in self.kinds if x.members[0].tensor.name == EMBEDDING]
        return free if any(table_recipes(member.tensor, free)) else {name: pool[name] for name in embedding}

    def _is_table(self, tensor: StoredTensor) -> bool:
        may_be = Block.of(tensor.name) is None or "emb" in tensor.name
        return tensor.name in (EMBEDDING, HEAD) or (may_be and squeezed(tensor.shape)[0] in self._vocabularies)

    def _settle(self, question: _Question, tied: Sequence[Ballot]) -> bool:
        """Gives the best recipe to the tensors that it applies to, and asks again for the others."""
        if not tied:
            return False
        best, alike = tied[0], question.alike
        by_sources = defaultdict(list)
        for member in question.members:
            if best.recipe.applies_to(member.pool):
                by_sources[tuple(member.pool)].append(member)
        reached = [x for group in by_sources.values() if not self._is_other_block(best, group, alike) for x in group]
        reached = [each for each in question.members if each in reached]
        members, misshapen = [x for x in reached if x in alike], [x for x in reached if x not in alike]
        self.kinds.append(TensorKind(members, tied, best.recipe, misshapen))
        for link in best.recipe.links:
            share = best.recipe.share_taken(link)
            for member in reached:
                # No other tensor takes the rows that were cut from a table.
                self.taken[member.pool[link.source].name] += 1 if link.origins is None else share
        self._ask_again([each for each in question.members if each not in reached])
        return True

    def _is_other_block(self, best: Ballot, group: Sequence[FileTensor], alike: Sequence[FileTensor]) -> bool:
        """Says whether blocks with another set of tensors than those that bore the recipe out need their own."""
        if any(each in group for each in best.supporters or best.voters[:1]):
            return False
        if len(group) == 1 and self._against_hints(best.recipe, group[0]) < 2:
            return False
        tried = (each.sample(best.recipe, importance=self._importance) for each in group[:2] if each in alike)
        return not any(each.fit().holds for each in tried)

    def _ask_again(self, members: list[FileTensor]) -> None:
        if members:
            self._left.append(_Question(members))
