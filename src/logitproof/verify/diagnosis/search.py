"""Plants faults in the reference until one reproduces an engine's tap."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from logitproof.engines.reference import Reference
from logitproof.formats.thresholds import threshold
from logitproof.graph.operators import Route, Scores
from logitproof.graph.rope import Rope
from logitproof.model.model import NativeModel
from logitproof.progress import Advance
from logitproof.results.comparison import Comparison
from logitproof.verify.diagnosis.catalogue import rare_faults, usual_faults, zeros
from logitproof.verify.diagnosis.catalogue.experts import same_choices
from logitproof.verify.diagnosis.catalogue.symptom import Symptom
from logitproof.verify.diagnosis.fitting import Faults, Target, Tries
from logitproof.verify.judges.faults import Fault
from logitproof.verify.judges.judge import Judge
from logitproof.verify.judges.spans import Span

_TOKENS_BEFORE_THE_FIRST_ERROR, _TOKENS_PAST_THE_FIRST_ERROR = 64, 24
_CLEAR_GAIN = 100
"""A fault that shrinks the error this many times ends the search."""
# A search's effort in multiplications, which keeps it to about a minute and gives every machine the same answer.
_EFFORT, _MOST_EFFORT, _STAGE_OVERHEAD, _LEAST_TRIES = 3e12, 5e13, 2e8, 600
_EFFORT_OF_A_SCORE = 200
_EFFORT_OF_A_SUSPICION, _LEAST_SUSPECTED_TOKENS = 3e10, 64
_FAR_BEYOND = 1000

Reproduction = tuple[Faults, Comparison]
Partial = tuple[float, Faults]
"""Faults that explain a part of an error, after the share of it that they leave."""


class Search:
    """Faults are screened on the first tokens, and then held to the full judgement on all."""

    def __init__(
        self,
        reference: Reference,
        judge: Judge,
        span: Span,
        wrong: Comparison,
        advance: Advance,
        most_left: float = threshold("diagnosis.most_left"),
    ) -> None:
        """Faults reproduce the tap only if they leave no more than the share `most_left` of its error."""
        self._most_left, self._advance, self._has_looked_later = most_left, advance, False
        self._reference, self._judge, self.span, self.wrong = reference, judge, span, wrong
        model, graph, tokens = reference.model, reference.model.graph, len(span.token_ids)
        steps = span.untapped_steps(graph, wrong.tap)

        def effort(count: int) -> float:
            heads = sum(len(step.op.head_map) for step in steps if isinstance(step.op, Scores))
            for_each_token = graph.multiplications(steps) + _EFFORT_OF_A_SCORE * heads * count
            return count * for_each_token + _STAGE_OVERHEAD * len(span.stages)

        short = (wrong.position or 0) + _TOKENS_PAST_THE_FIRST_ERROR
        if wrong.within_limit:
            short = max(_LEAST_SUSPECTED_TOKENS, int(tokens * _EFFORT_OF_A_SUSPICION / effort(tokens)))
        short = max(short, int(span.rows(wrong.tap)[0]) + 1)
        short = min(short, tokens) if graph.is_causal else tokens
        price = effort(tokens) / effort(short)
        affordable = max(_EFFORT / effort(short), min(_LEAST_TRIES, _MOST_EFFORT / effort(short)), 20 * price)
        tries = Tries(affordable, advance)
        first = (wrong.position or 0) - _TOKENS_BEFORE_THE_FIRST_ERROR
        self._opening = self.whole = Target(reference, span, wrong.tap, tries, first, price)
        if short < tokens:
            as_if_long = type(reference)(_as_if_long(model, int(span.token_positions[-1]) + 1))
            self._opening = Target(as_if_long, span.opening(short), wrong.tap, tries, first)
        expected, actual = self.whole.expected, self.whole.actual
        self.symptom = Symptom(model, steps, wrong.position or 0, expected, actual, span.token_positions, span.chunks)
        self._before = {target: target.misfit(()) for target in {self.whole, self._opening}}
        self._partial: list[Partial] = []

    def among_likeliest(self, candidates: Iterable[Fault]) -> Reproduction | None:
        """Tries each once, and fits only those whose effect looks like the error."""
        likeness = {}
        for fault in candidates:
            # A value that is a little off shows the direction in which the fault moves the tap.
            tried = replace(fault, value=fault.guesses[0] * 0.7) if fault.guesses else fault
            if self._reaches(tried) and (self._opening is self.whole or not fault.reads_ahead):
                likeness[fault] = self._opening.likeness(tried)
        ranked = sorted(likeness, key=lambda fault: -likeness[fault])
        alike = (fault for fault in ranked[:4] if likeness[fault] > threshold("diagnosis.least_likeness"))
        return self.among(alike) or self._one_after_another(ranked, self._partial)

    def among_known(self, known: Sequence[Faults]) -> Reproduction | None:
        singles = list(dict.fromkeys(fault for faults in known for fault in faults))
        for faults in dict.fromkeys([*known, *((fault,) for fault in singles), tuple(singles)]):
            if faults and (found := self._confirmed(faults, self._share(faults))):
                return found
        return None

    def with_known(self, known: Sequence[Faults]) -> Reproduction | None:
        """Plants the faults that were named elsewhere, and looks for further ones on top of them."""
        usual, tried = list(usual_faults(self.symptom)), len(self._partial)
        for base in self._carried(known, usual):
            if found := self._confirmed(base, self._share(base)) or self.among(usual, base):
                return found
        return self._one_after_another(usual, self._partial[tried:])

    def in_catalogue(self, known: Sequence[Faults]) -> Reproduction | None:
        return next(filter(None, self._rounds(known)), None)

    def _rounds(self, known: Sequence[Faults]) -> Iterator[Reproduction | None]:
        """Tries one fault, then others on top of the known ones, then each block alone, the rare ones, and several."""
        usual = list(usual_faults(self.symptom))
        layers = self.symptom.layers if len(self.symptom.layers) > 1 else []
        yield self.among(usual)
        nearest = self._nearest_singles()[:3]
        yield self.with_known(known)
        # A fault that does part of the job in all blocks may do all of it in one.
        yield self.among(fault.within(layer) for fault in nearest for layer in layers)
        # Where the error is far beyond the rounding, several faults that reproduce it together are no coincidence.
        if self.wrong.share_of_limit > _FAR_BEYOND:
            yield self._one_after_another(usual, self._partial)
        each_block = (fault.within(layer) for layer in layers for fault in usual)
        yield self.among(chain(each_block, rare_faults(self.symptom)))
        best_of_cause: dict[str, Fault] = {}
        for fault in self._nearest_singles():
            best_of_cause.setdefault(fault.cause, fault)
        for fault in list(best_of_cause.values())[:3]:
            yield self.among(usual, (fault,))
        yield self._one_after_another(usual, self._partial)

    def _nearest_singles(self) -> list[Fault]:
        """Returns the faults that explain a part of the error alone, with the best first."""
        return [faults[0] for _, faults in sorted(self._partial, key=lambda each: each[0]) if len(faults) == 1]

    def among(self, candidates: Iterable[Fault], base: Faults = ()) -> Reproduction | None:
        near: list[Partial] = []
        for fault in candidates:
            if not (fault.guesses or self._reaches(fault)):
                continue
            target = self._target((*base, fault))
            faults, misfit = target.fitted(base, fault)
            share = misfit / self._before[target]
            if share < 1 / _CLEAR_GAIN and (found := self._confirmed(faults, share)):
                return found
            if share < 1 / _CLEAR_GAIN and (found := self._with_a_later_fault(faults, share)):
                return found
            # Zeros are nearer to the engine's values than any unrelated values are, whatever the fault.
            if share < (1 / 2 if fault.cause == "zeroed" else 0.99):
                near.append((share, faults))
        self._partial += near
        return next(filter(None, (self._confirmed(faults, share) for share, faults in _ranked(near)[:3])), None)

    def _with_a_later_fault(self, faults: Faults, share: float) -> Reproduction | None:
        """Goes on from the first faults that reproduce the opening alone, at the token where they stop doing so."""
        if self._has_looked_later or self._opening is self.whole or len(faults) >= threshold("diagnosis.most_faults"):
            return None
        if self.whole.misfit(faults) < _CLEAR_GAIN * share * self._before[self.whole]:
            return None
        self._has_looked_later = True
        (again,) = self._judge.judge(self._reference, self.span, faults, self.wrong.tap)
        if (again.position or 0) <= (self.wrong.position or 0):
            return None
        later = Search(self._reference, self._judge, self.span, again, self._advance)
        return later.among(usual_faults(later.symptom), faults)

    def _carried(self, known: Sequence[Faults], usual: Sequence[Fault]) -> list[Faults]:
        """Returns the sets of known faults to go on from.

        A fault that was named at other steps, such as in the FFN's norm, is also tried at the like steps here.
        """
        twins: list[Fault] = []
        for fault in {fault.claim: fault for faults in known for fault in faults}.values():
            alike = [replace(each, value=fault.value) for each in (fault, *usual) if each.claim == fault.claim]
            if alike := list(filter(self._reaches, alike)):
                twins.append(min(alike, key=lambda each: self._share((each,))))
        helpful = [faults for faults in known if self._share(faults) < 1][:2]
        return [faults for faults in dict.fromkeys([*helpful, tuple(twins)]) if faults]

    def _one_after_another(self, candidates: Sequence[Fault], partial: list[Partial]) -> Reproduction | None:
        """Goes on from the faults that explain most, and adds the best further one for as long as that helps."""
        before = 1.0
        while partial:
            share, base = _ranked(partial)[0]
            is_full = len(base) >= threshold("diagnosis.most_faults")
            if is_full or share > threshold("diagnosis.worth_adding_to") * before:
                break
            before, tried = share, len(self._partial)
            if found := self.among(candidates, base):
                return found
            partial = self._partial[tried:]
        return None

    def _share(self, faults: Faults) -> float:
        """Returns how much of the error remains with these faults."""
        target = self._target(faults)
        return target.misfit(faults) / self._before[target]

    def _reaches(self, fault: Fault) -> bool:
        return any(fault.reaches(self.symptom.model, step) for step in self.symptom.steps)

    def _target(self, faults: Faults) -> Target:
        return self.whole if any(fault.reads_ahead for fault in faults) else self._opening

    def _confirmed(self, faults: Faults, share: float) -> Reproduction | None:
        """Holds faults to the full judgement. `share` is how much of the error they left in the screening."""
        # Nudging a marginal error under its limit explains nothing.
        # The screening counts no row as more than wholly wrong.
        left = share * self.wrong.share_of_limit / max(1, self.wrong.relative_error)
        if share > self._most_left or threshold("diagnosis.most_screened_limits") < left < np.inf:
            return None
        if self.wrong.within_limit and self._only_tips_a_router(faults):
            return None
        faults = self._with_true_zeros(faults)
        if len(faults) > 1:
            faults = self._without_needless_ones(faults)
        if self._target(faults) is not self.whole:
            if found := self._passes(self._opening.rounded(faults)):
                return found
            faults = self.whole.refitted(faults)[0]
        return self._passes(self.whole.rounded(faults))

    def _only_tips_a_router(self, faults: Faults) -> bool:
        """Says whether the faults help only by tipping a near tie between experts, as any rounding may do too."""
        if not self.symptom.steps_of(Route):
            return False
        target, (note, repeat) = self._target(faults), same_choices()
        with_faults = target.misfit((*faults, note))
        return with_faults > self._most_left * target.misfit((repeat,))

    def _with_true_zeros(self, faults: Faults) -> Faults:
        """Replaces a factor that was fitted to almost nothing by a fault of zeros, if that fits as well."""
        almost_zero = threshold("diagnosis.almost_zero")
        for fault in (each for each in faults if each.guesses and each.value < almost_zero * min(each.guesses)):
            zeroed = (replace(each, stages=fault.stages) for each in zeros.usual_faults(self.symptom))
            tried = [tuple(zero if each is fault else each for each in faults) for zero in zeroed]
            faults = min([*tried, faults], key=self._share)
        return faults

    def _without_needless_ones(self, faults: Faults) -> Faults:
        target = self._target(faults)
        for fault in reversed(faults):
            others, misfit = target.refitted(tuple(each for each in faults if each is not fault))
            if misfit <= threshold("diagnosis.needless_fault") * target.misfit(faults):
                return self._without_needless_ones(others) if len(others) > 1 else others
        return faults

    def _passes(self, faults: Faults) -> Reproduction | None:
        (again,) = self._judge.judge(self._reference, self.span, faults, self.wrong.tap)
        return (faults, again) if again.within_limit and not again.unsure else None


def _ranked(partial: Sequence[Partial]) -> list[Partial]:
    """Sorts the best first. Among faults that fit equally well the earlier is the likelier, and the sort is stable."""
    least = min((share for share, _ in partial), default=0)
    return sorted(partial, key=lambda each: max(each[0], 1.02 * least))


def _as_if_long(model: NativeModel, tokens: int) -> NativeModel:
    """Returns the model with LongRoPE's table fixed to the one that a prompt of so many tokens gets."""
    ropes = model.graph.ops(Rope).items()
    return model.with_ops({tap: replace(op, long_after=0) for tap, op in ropes if 0 < op.long_after < tokens})
