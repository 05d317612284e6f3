"""Names the cause of an engine's wrong tap: by planting faults in the reference until one reproduces it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from logitproof.engines.base import Reference
from logitproof.graph.rope import Rope
from logitproof.graph.taps import role_of
from logitproof.model.model import NativeModel
from logitproof.results.comparison import Comparison
from logitproof.verify.diagnosis.catalogue import rare_faults, usual_faults
from logitproof.verify.diagnosis.catalogue.symptom import Symptom
from logitproof.verify.diagnosis.direct_causes import damaged_rows, not_finite
from logitproof.verify.diagnosis.faults import Fault
from logitproof.verify.diagnosis.fitting import Faults, OutOfTries, Target, Tries
from logitproof.verify.engine.judge import Judge
from logitproof.verify.engine.spans import Span, is_spoiled

_TOKENS_PAST_THE_FIRST_ERROR = 24
_FAILED_SEARCHES = 2
"""For one kind of step. After that, only the faults already found are tried on it."""
_CLEAR_GAIN = 100
"""A fault that shrinks the error this many times ends the search."""
# A search's effort in multiplications, which keeps it to about a minute and gives every machine the same answer.
_EFFORT, _MOST_EFFORT, _STAGE_OVERHEAD, _LEAST_TRIES = 3e12, 5e13, 2e8, 600


@dataclass(frozen=True)
class Explanation:
    comparison: Comparison
    cause: str
    statement: str
    fault: Fault | None = None
    """Kept to the stages in which it was reproduced."""
    remaining: float | None = None
    """The relative error that is left with the fault planted."""
    indirect: bool = False
    """Whether untapped steps lie between the fault and the tap."""
    layer: int | None = None
    """The first block that has the fault, which may come before the tap's."""


class Diagnosis:
    def __init__(self, reference: Reference, judge: Judge) -> None:
        self._reference, self._judge = reference, judge
        self._known: list[Faults] = []
        self._failures: Counter[str] = Counter()

    def explain(self, span: Span, wrong: Sequence[Comparison]) -> list[Explanation]:
        model = self._reference.model
        reference = type(self._reference)(replace(model, weights=model.weights.with_more_room()))
        return [each for comparison in wrong for each in self._explain(reference, span, comparison)]

    def _explain(self, reference: Reference, span: Span, wrong: Comparison) -> Iterator[Explanation]:
        if is_spoiled(wrong.tap, span.taps[wrong.tap]):
            yield Explanation(wrong, *not_finite(reference, span, wrong.tap))
            return
        search = _Search(reference, self._judge, span, wrong)
        hopeful = self._failures[role_of(wrong.tap)] < _FAILED_SEARCHES
        note = ""
        try:
            found = search.among_known(self._known)
            if not found and (damage := damaged_rows(reference, self._judge, span, wrong, search.whole)):
                found = search.among(usual_faults(search.symptom), ()) if hopeful else None
                if not found:
                    yield Explanation(wrong, "tensor_corrupt", damage)
                    return
            found = found or (search.in_catalogue(self._known) if hopeful else None)
        except OutOfTries:
            found, note = None, "Not every rare fault was tried; more taps would narrow the search."
        if not found:
            self._failures[role_of(wrong.tap)] += 1
            yield Explanation(wrong, "unknown", note)
            return
        faults, again = found
        general = tuple(replace(fault, stages=None) for fault in faults)
        self._known = [general, *(each for each in self._known if each != general)]
        graph, steps = reference.model.graph, search.symptom.steps
        indirect = sum(not step.op.copies for step in steps) > 1
        # A block may read an earlier one's keys. That block's own output was judged, so the fault is the reader's.
        shown = [graph.stage_of(tap) for tap in span.taps if role_of(tap) == "resid_post"]
        earliest = max((stage + 1 for stage in shown if stage < graph.stage_of(wrong.tap)), default=0)
        for fault in faults:
            stages = {graph.stage_of(step.tap) for step in steps if fault.reaches(reference.model, step)}
            layer = min((max(stage, earliest) for stage in stages if 0 <= stage < graph.layers), default=None)
            placed = fault.within(*stages)
            yield Explanation(wrong, fault.cause, fault.statement, placed, again.relative_error, indirect, layer)


Reproduction = tuple[Faults, Comparison]


class _Search:
    """Faults are screened on the first tokens, and then held to the full judgement on all."""

    def __init__(self, reference: Reference, judge: Judge, span: Span, wrong: Comparison) -> None:
        self._reference, self._judge, self._span, self._wrong = reference, judge, span, wrong
        model, graph, tokens = reference.model, reference.model.graph, len(span.token_ids)
        is_local = graph.is_causal and wrong.tap != "pooled"
        short = min(tokens, (wrong.position or 0) + _TOKENS_PAST_THE_FIRST_ERROR) if is_local else tokens
        effort = sum(short * graph.multiplications(graph.by_stage[stage]) + _STAGE_OVERHEAD for stage in span.stages)
        self._tries = Tries(max(_EFFORT / effort, min(_LEAST_TRIES, _MOST_EFFORT / effort), 20 * tokens / short))
        self.whole = Target(reference, span, wrong.tap, self._tries, tokens / short)
        self._opening = self.whole
        if short < tokens:
            self._opening = Target(
                type(reference)(_as_if_long(model, tokens)), span.opening(short), wrong.tap, self._tries
            )
        steps = span.untapped_steps(graph, wrong.tap)
        self.symptom = Symptom(model, steps, wrong.position or 0, self.whole.expected, self.whole.actual)
        self._before = {target: target.misfit(()) for target in {self.whole, self._opening}}
        self._partial: list[tuple[float, Faults]] = []

    def among_known(self, known: Sequence[Faults]) -> Reproduction | None:
        singles = list(dict.fromkeys(fault for faults in known for fault in faults))
        for faults in dict.fromkeys([*known, *((fault,) for fault in singles), tuple(singles)]):
            target = self._target(faults)
            if faults and (found := self._confirmed(faults, target.misfit(faults) / self._before[target])):
                return found
        return None

    def in_catalogue(self, known: Sequence[Faults]) -> Reproduction | None:
        """One fault; then one on top of those that explain a part; then the rare ones; then each block alone."""
        usual, layers = list(usual_faults(self.symptom)), self.symptom.layers
        each_block = (fault.within(layer) for layer in layers for fault in usual) if len(layers) > 1 else iter(())
        if found := self.among(usual, ()):
            return found
        helpful = [
            faults for faults in known if self._target(faults).misfit(faults) < self._before[self._target(faults)]
        ]
        partial = [faults for _, faults in sorted(self._partial, key=lambda each: each[0])]
        for base in helpful[:2]:
            if found := self.among(usual, base):
                return found
        if len(layers) > 1:
            # A fault that does part of the job in all blocks may do all of it in one.
            likely = [fault.within(layer) for (fault,) in partial[:3] for layer in layers]
            if found := self.among(likely, ()):
                return found
        if found := self.among(chain(each_block, rare_faults(self.symptom)), ()):
            return found
        partial = [faults for _, faults in sorted(self._partial, key=lambda each: each[0]) if len(faults) == 1]
        by_cause = {faults[0].cause: faults for faults in reversed(partial)}
        for base in sorted(by_cause.values(), key=partial.index)[:3]:
            if found := self.among(usual, base):
                return found
        return None

    def among(self, candidates: Iterable[Fault], base: Faults) -> Reproduction | None:
        near: list[tuple[float, Faults]] = []
        for fault in candidates:
            if not fault.guesses and not any(fault.reaches(self.symptom.model, step) for step in self.symptom.steps):
                continue
            target = self._target((*base, fault))
            faults, misfit = target.fitted(base, fault)
            share = misfit / self._before[target]
            if share < 1 / _CLEAR_GAIN and (found := self._confirmed(faults, share)):
                return found
            if share < 0.99:
                near.append((share, faults))
        self._partial += near
        # Among faults that fit equally well the earlier is the likelier, and the sort is stable.
        least = min((share for share, _ in near), default=0)
        ranked = sorted(near, key=lambda each: max(each[0], 1.02 * least))
        return next(filter(None, (self._confirmed(faults, share) for share, faults in ranked[:3])), None)

    def _target(self, faults: Faults) -> Target:
        return self.whole if any(fault.reads_ahead for fault in faults) else self._opening

    def _confirmed(self, faults: Faults, share: float) -> Reproduction | None:
        """`share` is how much of the error remained in the screening."""
        # Nudging a marginal error under its limit explains nothing.
        # The screening counts no row as more than wholly wrong.
        left = share * self._wrong.share_of_limit / max(1, self._wrong.relative_error)
        if share > 1 / 2 or 30 < left < np.inf:
            return None
        if len(faults) > 1:
            faults = self._without_a_needless_one(faults)
        if self._target(faults) is not self.whole and not (again := self._passes(self._opening.rounded(faults))):
            faults = self.whole.refitted(faults)[0]
        elif self._target(faults) is not self.whole:
            return again
        return self._passes(self.whole.rounded(faults))

    def _without_a_needless_one(self, faults: Faults) -> Faults:
        target = self._target(faults)
        for fault in reversed(faults):
            others, misfit = target.refitted(tuple(each for each in faults if each is not fault))
            if misfit <= 1.5 * target.misfit(faults):
                return others
        return faults

    def _passes(self, faults: Faults) -> Reproduction | None:
        (again,) = self._judge.judge(self._reference, self._span, faults, self._wrong.tap)
        return (faults, again) if again.within_limit and not again.unsure else None


def _as_if_long(model: NativeModel, tokens: int) -> NativeModel:
    """LongRoPE chooses its table by the whole prompt's length, which its opening must not change."""
    ropes = model.graph.ops(Rope).items()
    return model.with_ops({tap: replace(op, long_after=0) for tap, op in ropes if 0 < op.long_after < tokens})
