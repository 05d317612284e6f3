"""Names the cause of an engine's wrong tap, and finds a fault that the rounding noise would hide."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from logitproof.engines.reference import Reference
from logitproof.formats.thresholds import threshold
from logitproof.graph.taps import role_of
from logitproof.progress import Advance, progress_bar
from logitproof.results.comparison import Comparison
from logitproof.verify.diagnosis.catalogue import shared_keys, usual_faults
from logitproof.verify.diagnosis.catalogue.symptom import Symptom
from logitproof.verify.diagnosis.direct_causes import (
    at_the_first_edge,
    damaged_rows,
    extra_keys,
    keys_not_shared,
    not_finite,
    other_weights,
    zeros,
)
from logitproof.verify.diagnosis.fitting import Faults, OutOfTries
from logitproof.verify.diagnosis.search import Reproduction, Search
from logitproof.verify.judges.faults import Fault
from logitproof.verify.judges.gain import GAIN
from logitproof.verify.judges.judge import Judge
from logitproof.verify.judges.noise import multiples_of
from logitproof.verify.judges.spans import Span, is_spoiled
from logitproof.verify.tolerances import span_profile

_FAILED_SEARCHES = 2
"""After this many failed searches at one kind of step, only the faults already found are tried on it."""
_MOST_SEARCHED_AGAIN = 4
"""So many unexplained taps are kept, each with all the values of its span."""
# A wrong weight is one of thousands, so only settings are looked for where nothing has failed.
_OF_ONE_TOKEN = {"norm_epsilon", "softcap", "activation", "router"}
_OF_SEVERAL_TOKENS = {
    "rope_base",
    "rope_scaling",
    "rope_precision",
    "attention_scale",
    "sliding_window",
    "cache_state",
}
_ONLY_SELECTED = (
    "Attend only to the selected groups and to the query's own unfinished one. "
    "Until then, keep the prompt and the reply within the indexer's budget."
)
_ANOTHER_MODEL = (
    "The first token's prediction is already wrong, which no fault of positions or of the cache could cause, "
    "and no setting explains it. The server most likely has other weights of the same sizes."
)


@dataclass(frozen=True)
class Explanation:
    comparison: Comparison
    cause: str
    statement: str
    fault: Fault | None = None
    """The fault, limited to the stages in which it was reproduced."""
    remaining: float | None = None
    """The relative error that is left with the fault planted."""
    indirect: bool = False
    """Steps that the engine did not show lie between the fault and the tap."""
    layer: int | None = None
    """The first block that has the fault, which may come before the tap's."""
    remedy: str = ""


@dataclass(frozen=True)
class _Unexplained:
    """A wrong tap that is searched again when another fault has been named."""

    judge: Judge
    span: Span
    wrong: Comparison
    explanation: Explanation


class Diagnosis:
    def __init__(self, reference: Reference) -> None:
        self.explanations: list[Explanation] = []
        self._reference = reference
        self._known: list[Faults] = []
        self._unexplained: list[_Unexplained] = []
        self._failures: Counter[str] = Counter()

    def explain(self, judge: Judge, span: Span, wrong: Sequence[Comparison]) -> None:
        reference = self._with_more_room()
        with progress_bar("Looking for the cause", None) as advance:
            for each in wrong:
                claims = self._claims()
                found = [_at_its_position(span, x) for x in self._explain(reference, judge, span, each, advance)]
                self.explanations += found
                if found[0].cause == "unknown" and len(self._unexplained) < _MOST_SEARCHED_AGAIN:
                    self._unexplained.append(_Unexplained(judge, span, each, found[0]))
                elif self._claims() - claims:
                    self._search_again(reference, advance)

    def look_in_noise(self, judge: Judge, span: Span, passed: Comparison) -> None:
        """Looks for settings that explain a tap within its limit far better than the honest model does."""
        is_large = noise_multiple(passed) > threshold("diagnosis.suspicious_multiple")
        most_left = threshold("diagnosis.most_left_of_small_error")
        if is_large or judge.engine.rounding.has_quantized_cache:
            most_left = threshold("diagnosis.most_left_in_noise")
        with progress_bar("Looking for a fault within the noise", None) as advance, suppress(OutOfTries):
            search = Search(self._with_more_room(), judge, span, passed, advance, most_left)
            if found := search.among_likeliest(_settings(search.symptom, _OF_ONE_TOKEN | _OF_SEVERAL_TOKENS)):
                self.explanations += (_at_its_position(span, x) for x in self._placed(search, found))

    def _with_more_room(self) -> Reference:
        model = self._reference.model
        return self._reference.of(replace(model, weights=model.weights.with_more_room()))

    def _claims(self) -> set[str]:
        return {fault.claim for faults in self._known for fault in faults}

    def _search_again(self, reference: Reference, advance: Advance) -> None:
        for each in list(self._unexplained):
            with suppress(OutOfTries):
                search = Search(reference, each.judge, each.span, each.wrong, advance)
                if found := search.with_known(self._known):
                    self.explanations = [x for x in self.explanations if x is not each.explanation]
                    self.explanations += (_at_its_position(each.span, x) for x in self._placed(search, found))
                    self._unexplained = [x for x in self._unexplained if x is not each]
                    self._failures[role_of(each.wrong.tap)] = 0

    def _explain(
        self, reference: Reference, judge: Judge, span: Span, wrong: Comparison, advance: Advance
    ) -> Iterable[Explanation]:
        if is_spoiled(wrong.tap, span.taps[wrong.tap]):
            return [Explanation(wrong, *not_finite(reference, span, wrong.tap))]
        search = Search(reference, judge, span, wrong, advance)
        sharing = keys_not_shared(reference.model.graph, judge.engine, span, wrong.tap)
        if evidence := zeros(reference, judge, span, wrong, search.whole):
            return [Explanation(wrong, "zeroed", f"{evidence} {sharing[0]}" if sharing else evidence)]
        if evidence := extra_keys(reference, judge, span, wrong, search.whole):
            return [Explanation(wrong, "sliding_window", evidence, remedy=_ONLY_SELECTED)]
        hopeful, notes = self._failures[role_of(wrong.tap)] < _FAILED_SEARCHES, []
        try:
            found = search.among_known(self._known)
            if not found and wrong.profile == GAIN:
                found = search.among(usual_faults(search.symptom)) if hopeful else None
            elif (
                not found
                and not (judge.engine.declared or judge.engine.has_this_file)
                and is_first_token_wrong(span, wrong)
            ):
                found = search.among_likeliest(_of_the_first_token(search.symptom))
                if not found:
                    return [Explanation(wrong, "wrong_model", _ANOTHER_MODEL)]
            elif not found and (damage := damaged_rows(reference, judge, span, wrong, search.whole)):
                found = search.among(usual_faults(search.symptom)) if hopeful else None
                if not found:
                    return [Explanation(wrong, "tensor_corrupt", damage)]
            elif not found and hopeful:
                found = search.in_catalogue(self._known)
        except OutOfTries:
            found = None
            notes.append("Not every rare fault was tried; saving more tensors of this block would narrow the search.")
        if found:
            return self._placed(search, found)
        self._failures[role_of(wrong.tap)] += 1
        if wrong.profile == GAIN:
            return [Explanation(wrong, "tensor_scaled", "")]
        if edge := at_the_first_edge(reference.model.graph, span, wrong):
            return [Explanation(wrong, "cache_state", edge)]
        if sharing and sharing[1]:
            return [Explanation(wrong, "cache_state", sharing[0], remedy=shared_keys.REMEDY)]
        if sharing:
            notes.insert(0, sharing[0])
        if judge.engine.may_run_source:
            notes.insert(0, other_weights(reference, span, wrong.tap))
        return [Explanation(wrong, "unknown", " ".join(filter(None, notes)))]

    def _placed(self, search: Search, found: Reproduction) -> Iterator[Explanation]:
        """Explains the tap by each of the faults, and keeps them to try first on later taps."""
        span, wrong = search.span, search.wrong
        (faults, again), model, steps = found, search.symptom.model, search.symptom.steps
        general, graph = tuple(replace(fault, stages=None) for fault in faults), model.graph
        self._known = [general, *(each for each in self._known if each != general)]
        indirect = sum(not step.op.copies for step in steps) > 1
        # A block may read an earlier one's keys. That block's own output was judged, so the fault is the reader's.
        shown = [graph.stage_of(tap) for tap in span.taps if role_of(tap) == "resid_post"]
        earliest = max((stage + 1 for stage in shown if stage < graph.stage_of(wrong.tap)), default=0)
        for fault in faults:
            stages = {graph.stage_of(step.tap) for step in steps if fault.reaches(model, step)}
            layer = min((max(stage, earliest) for stage in stages if 0 <= stage < graph.layers), default=None)
            placed = fault.within(*stages)
            yield Explanation(
                wrong, fault.cause, fault.statement, placed, again.relative_error, indirect, layer, fault.remedy
            )


def _settings(symptom: Symptom, causes: set[str]) -> Iterator[Fault]:
    """Yields the faults of these causes, but no cap that the model lacks, which imitates any loss of confidence."""
    has_cap = any(getattr(step.op, "cap", None) for step in symptom.steps)
    return (each for each in usual_faults(symptom) if each.cause in causes and (has_cap or each.cause != "softcap"))


def _of_the_first_token(symptom: Symptom) -> Iterator[Fault]:
    """Yields the settings that can change the prediction of a token which has none before it."""
    yield from _settings(symptom, _OF_ONE_TOKEN)
    yield from (each for each in _settings(symptom, {"tensor_scaled"}) if each.roles == frozenset({"logits"}))


def noise_multiple(comparison: Comparison) -> float:
    """Returns a tap's error as a multiple of its noise. A fault of positions shows only in the later tokens."""
    return float(np.quantile(multiples_of(comparison), threshold("diagnosis.suspicious_quantile")))


def is_first_token_wrong(span: Span, wrong: Comparison) -> bool:
    """Says whether a server's first prediction is wrong, which suggests that it has loaded another file."""
    if span.top_ids(wrong.tap) is None or span.rows(wrong.tap)[0]:
        return False
    return bool(multiples_of(wrong)[0] > span_profile().typical_limit)


def _at_its_position(span: Span, explanation: Explanation) -> Explanation:
    """Turns the comparison's index of a token into that token's position."""
    if (token := explanation.comparison.position) is None:
        return explanation
    return replace(explanation, comparison=replace(explanation.comparison, position=int(span.token_positions[token])))
