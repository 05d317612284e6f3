"""The engine leg of `verify`: an engine against the reference, on the same file."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import starmap, takewhile

import numpy as np

from logitproof.engines.base import Backend
from logitproof.engines.cores import side_by_side
from logitproof.engines.feeds import PLAIN, Feed
from logitproof.engines.llamacpp.backend import LlamaCppBackend
from logitproof.engines.numpy_backend import NumpyBackend
from logitproof.engines.probes import Probes
from logitproof.engines.recorded import RecordedBackend
from logitproof.engines.recording import Recording
from logitproof.engines.reference import Reference
from logitproof.errors import EngineError, LoadError
from logitproof.formats.stored import Array
from logitproof.graph.taps import role_of
from logitproof.progress import Advance
from logitproof.results.comparison import Comparison
from logitproof.results.difference import measure
from logitproof.results.findings import FileFault, Finding, finding
from logitproof.results.logits import LogitDistance, logit_distance, top_distance
from logitproof.results.vectors import cosine_distance
from logitproof.verify.diagnosis.explanations import SUSPICIOUS_MULTIPLE, Diagnosis, Explanation, noise_multiple
from logitproof.verify.diagnosis.faults import Fault
from logitproof.verify.diagnosis.findings import engine_findings, harmful
from logitproof.verify.engine.coverage import Threshold, coverage, unreached, unseen_window
from logitproof.verify.engine.experts import ExpertCoverage
from logitproof.verify.engine.judge import Judge
from logitproof.verify.engine.server_cache import UnstatedCache
from logitproof.verify.engine.spans import Span, free_outputs, is_spoiled, spans_of, whole_pass
from logitproof.verify.engine.summary import cache_cost, doubts, summarized
from logitproof.verify.file.alone import refusal
from logitproof.verify.file.costs import mean_kls
from logitproof.verify.legs import LegReport, joined
from logitproof.verify.tolerances import forward_profile

_NOISE_THAT_CAN_HIDE = 1e-4
_LATE_TOKENS = 24


@dataclass(frozen=True)
class _Suspect:
    """A tap that passed, and whose error is large enough for a fault to be most of it."""

    multiple: float
    judge: Judge
    span: Span
    comparison: Comparison


@dataclass(eq=False)
class _Pass:
    """One run of the engine, and how far its judging has come."""

    prompt: str
    token_ids: list[int]
    feed: Feed = PLAIN
    untapped: Backend | None = None
    """What gives its result with no tap read, where reading taps changes the engine's kernels."""
    last: Span | None = None
    """Set once all of it has been judged."""


class EngineLeg:
    def __init__(
        self, engine: Backend, reference: Reference, wanted: Sequence[Threshold] = (), allow: Collection[str] = ()
    ) -> None:
        """A finding of a cause in `allow` will not fail the verdict, so it does not end the runs either."""
        self._engine, self._wanted, self._allow, self._seen = engine, wanted, allow, LegReport()
        self._reference = _unlike(engine, reference)
        self._shares_outputs = self._reference is reference and reference.model is engine.model
        # llama.cpp runs whole prompts, so its taps must wait on disk if prompts are to share a block's weights.
        self._records = isinstance(engine, LlamaCppBackend) and engine.model.weights.is_large
        self._diagnosis = Diagnosis(self._reference)
        self._experts = ExpertCoverage()
        self._prompts: dict[str, Span] = {}
        self._suspect: _Suspect | None = None
        self._crash: Finding | None = None
        self._unstated_cache = UnstatedCache(self._reference, self._diagnosis)
        self._last_position = 0

    def run(
        self, prompts: Mapping[str, list[int]], advance: Advance, known: Mapping[str, dict[str, Array]] = {}
    ) -> None:
        """`known` has the reference's outputs by prompt, which spare a pass where the file leg has made them."""
        for passes in self._together(list(starmap(_Pass, prompts.items()))):
            if self._crash or "wrong_model" in self._failing_causes():
                return
            for each in passes:
                self._prompts[each.prompt] = whole_pass(
                    self._engine.model.graph, each.token_ids, self._engine.positions
                )
            self._judge(passes, advance)
            for prompt, last in ((each.prompt, each.last) for each in passes if each.last):
                self._compare_outputs(prompt, last, known.get(prompt) if self._shares_outputs else None)

    def run_other_ways(self) -> None:
        """On the opening of the longest prompt. They would only repeat a fault that has already been found."""
        if not self._prompts:
            return
        prompt, whole = max(self._prompts.items(), key=lambda item: len(item[1].token_ids))
        token_ids, context = whole.token_ids.tolist(), self._engine.model.extent.context_length
        feeds = self._engine.feeds(len(token_ids))
        for each in unreached(self._wanted, len(token_ids), self._last_position):
            count = min(_LATE_TOKENS, len(token_ids), context - each.position)
            feeds += filter(None, [None if each.counts_keys else self._engine.starting_at(each.position, count)])
        for passes in self._together([_Pass(f"{prompt}, {x.label}", x.opening(token_ids), x) for x in feeds]):
            if self._crash or self._failing_causes():
                self._seen.skip("The engine's cached decoding and its other kernels, because a fault was found first.")
                return
            self._judge(passes, lambda _: None)
            for label in (each.feed.label for each in passes if each.last):
                self._seen.summary.append(f"The engine was also judged on the opening of {prompt!r}, {label}.")

    def report(self, file: LegReport, probes: Probes) -> LegReport:
        """`file` is the file leg's report, whose findings are not repeated here."""
        if self._suspect and not self._failing_causes():
            suspect = self._suspect
            self._diagnosis.look_in_noise(suspect.judge, suspect.span, suspect.comparison)
        if not self._failing_causes():
            self._unstated_cache.look_in_noise()
        engine, explanations = self._engine, harmful(self._diagnosis.explanations)
        covered = coverage(engine, self._wanted, list(self._prompts.values()), self._last_position, probes)
        report = summarized(
            self._seen,
            f"intermediate tensors (taps) of {engine.name}",
            engine.name,
            f"the {self._reference.name} reference",
        )
        report = joined(report, doubts(report.comparisons, engine.rounding), covered)
        report = joined(report, self._experts.report())
        if len(explanations) < len(self._diagnosis.explanations):
            report.summary.append("The engine shifts the positions of Q and K alike, which changes no result.")
        whole_kl = report.metrics.get("engine.mean_kl")
        report.faults += map(FileFault, self._with_costs(explanations, whole_kl))
        if not self._failing_causes():
            report.add(self._unstated_cache.doubt())
        if whole_kl is not None and not explanations:
            report.add(cache_cost(engine.rounding, whole_kl))
        # An engine may refuse a file that is already known to be wrong.
        if self._crash and (report.comparisons or not file.failed()):
            report.fail(self._crash)
        causes = {each.finding.cause for each in file.faults + report.faults}
        if "sliding_window" not in causes and (window := unseen_window(engine)):
            report.warn(window)
        report.not_checked += [
            *engine.limits(),
            f"The engine at token positions from {self._last_position + 1} on, which no prompt reached.",
        ]
        return report

    def _failing_causes(self) -> set[str]:
        return {each.cause for each in harmful(self._diagnosis.explanations)}.difference(self._allow)

    def _together(self, passes: list[_Pass]) -> list[list[_Pass]]:
        return [passes] if self._records and passes else [[each] for each in passes]

    def _judge(self, passes: Sequence[_Pass], advance: Advance) -> None:
        with ExitStack() as stack:
            shown: dict[_Pass, Backend] = {}
            for each in takewhile(lambda _: not self._crash, passes):
                with self._catching_a_crash(each.prompt):
                    if backend := self._started(each, stack, record=len(passes) > 1):
                        shown[each] = backend
            if len(passes) > 1:
                # The engine loads again when it is next needed, and its memory is free until then.
                self._engine.close()
            with self._catching_a_crash(passes[0].prompt):
                self._judge_spans(shown, advance)
        self._last_position = max([self._last_position, *(int(x.last.token_positions[-1]) for x in passes if x.last)])

    def _started(self, one: _Pass, stack: ExitStack, record: bool) -> Backend | None:
        """Returns what shows the pass's taps."""
        engine = self._engine
        if (shown := engine.fed(one.token_ids, one.feed)) is None:
            self._seen.skip(f"The engine {one.feed.label}: this model or its cache does not allow that.")
            return None
        if shown is not engine:
            return stack.enter_context(shown)
        if not record:
            one.untapped = engine if engine.taps_change_graph else None
            return engine
        tapped = stack.enter_context(Recording.of(engine, one.token_ids, engine.taps()))
        one.untapped = stack.enter_context(Recording.of(engine, one.token_ids, [engine.model.graph.output]))
        return tapped

    @contextmanager
    def _catching_a_crash(self, prompt: str) -> Iterator[None]:
        try:
            yield
        except EngineError as error:
            crash = finding("engine", "unknown", f"On {prompt!r}, {error}")
            self._crash = refusal(error, self._engine.model) if isinstance(error, LoadError) else crash
            self._seen.skip(f"The engine's steps, from {prompt!r} on: {error}", True)

    def _judge_spans(self, shown: Mapping[_Pass, Backend], advance: Advance) -> None:
        """Each pass's next span is judged while that span's weights are unpacked."""
        latest: dict[_Pass, Span] = {}
        ended: list[_Pass] = []
        with ExitStack() as stack:
            apply = stack.enter_context(side_by_side()).map if len(shown) > 1 else map
            going = {x: stack.enter_context(closing(spans_of(shown[x], x.prompt, x.token_ids))) for x in shown}

            def next_span(one: _Pass) -> tuple[Span, Judge, list[Comparison]] | None:
                judge, span = Judge(shown[one]), next(going[one], None)
                return (span, judge, judge.judge(self._reference, span)) if span else None

            while going:
                with self._reference.model.weights.holding():
                    for one, found in list(zip(going, apply(next_span, going), strict=True)):
                        if found is None:
                            ended.append(one)
                        else:
                            latest[one] = found[0]
                            advance(len(one.token_ids) * len(found[0].stages))
                        if found is None or not self._take(*found):
                            going.pop(one).close()
        for one in shown:
            if one not in ended:
                self._seen.skip(f"The steps of {one.prompt!r} after its first value that is not finite.", True)
                continue
            if one.untapped:
                self._require_untapped_agreement(one, latest[one].taps[self._engine.model.graph.output])
            one.last = latest[one]

    def _take(self, span: Span, judge: Judge, comparisons: list[Comparison]) -> bool:
        """Records and explains a span's comparisons. Returns whether its values are finite, so that more can follow."""
        self._seen.comparisons += comparisons
        if wrong := [each for each in comparisons if not each.within_limit and _judgeable(each)]:
            self._unstated_cache.explain(judge, span, wrong)
        self._experts.add_span(self._engine.model.graph, judge, span)
        for each in comparisons:
            assert each.by_position is not None
            shares = each.by_position.astype(np.float64) / each.limit
            self._seen.add_curve("engine.share_of_limit", span.prompt, shares, span.rows(each.tap))
            self._suspect_if_worst(judge, span, each)
            self._unstated_cache.weigh(judge, span, each)
        return not any(is_spoiled(*item) for item in span.taps.items()) and all(map(_judgeable, comparisons))

    def _compare_outputs(self, prompt: str, last: Span, outputs: dict[str, Array] | None) -> None:
        if not last.taps.keys() & {"logits", "pooled"}:
            return
        if outputs is None or last.sample:
            outputs = free_outputs(self._reference, replace(self._prompts[prompt], sample=last.sample))
        if "logits" in last.taps:
            self._seen.add_distance("engine", prompt, _distance(last, outputs["logits"]), last.rows("logits"))
        if "pooled" in last.taps:
            self._seen.cosine_distances.append(cosine_distance(outputs["pooled"], last.taps["pooled"]))

    def _suspect_if_worst(self, judge: Judge, span: Span, comparison: Comparison) -> None:
        if comparison.within_limit and (comparison.noise or 0) > _NOISE_THAT_CAN_HIDE:
            multiple = noise_multiple(comparison)
            # A trace may declare more rounding than it has, and a quantized cache's noise can hide a large fault.
            is_wide = isinstance(self._engine, RecordedBackend) or judge.engine.rounding.has_quantized_cache
            least = 0 if is_wide else SUSPICIOUS_MULTIPLE
            if multiple > (self._suspect.multiple if self._suspect else least):
                self._suspect = _Suspect(multiple, judge, span, comparison)

    def _with_costs(self, explanations: list[Explanation], whole_kl: float | None) -> list[Finding]:
        """A fault that cannot be planted in the reference gets the engine's whole KL."""
        found = engine_findings(explanations, self._engine.model.graph)
        if "logits" not in self._engine.model.graph:
            return [each for each, _ in found]

        def logits(faults: Sequence[Fault], whole: Span) -> Array:
            return free_outputs(self._reference, whole, faults)["logits"]

        runs = [partial(logits, faults) for _, faults in found if faults]
        costs = iter(mean_kls(partial(logits, ()), runs, self._prompts.values()))
        return [replace(each, kl=next(costs) if faults else whole_kl) for each, faults in found]

    def _require_untapped_agreement(self, one: _Pass, tapped: Array) -> None:
        assert one.untapped
        engine, profile, prompt, token_ids = self._engine, forward_profile(), one.prompt, one.token_ids
        (untapped,) = one.untapped.trace(token_ids, [output := engine.model.graph.output]).values()
        if output == "pooled":
            moved = measure(tapped, untapped).relative_error
            difference = f"the vector moves by {moved:.2g} of its length" * (moved > profile.tap_limit)
        else:
            gap = 0.0 if (untapped == tapped).all() else float(logit_distance(tapped, untapped).logprob_error.max())
            metrics = self._seen.metrics
            metrics["engine.untapped_logprob_gap"] = max(gap, metrics.get("engine.untapped_logprob_gap", 0.0))
            difference = f"a log-probability moves by {gap:.2g}" * (gap > profile.logprob_limit)
        if difference and engine.has_known_kernels:
            self._seen.skip(f"The engine as it runs when no tensor is read from it: on {prompt!r}, {difference}.", True)
        elif difference:
            # A GPU fuses many steps when nobody looks between them, so that pass is judged by its result.
            with Recording(engine, engine.rounding, [len(token_ids)]) as recording:
                recording.add(output, untapped)
                self._judge_spans({_Pass(f"{prompt}, without taps", token_ids): recording}, lambda _: None)


def _distance(last: Span, reference_logits: Array) -> LogitDistance:
    if last.sample and last.sample.token_ids is not None:
        return top_distance(reference_logits, last.sample.token_ids, last.taps["logits"])
    return logit_distance(reference_logits, last.taps["logits"])


def _unlike(engine: Backend, reference: Reference) -> Reference:
    """A backend compared with itself would pass whatever it computed."""
    if engine.name != reference.name:
        return reference
    from logitproof.engines.torch_backend import TorchBackend

    return TorchBackend(engine.model) if isinstance(engine, NumpyBackend) else NumpyBackend(engine.model)


def _judgeable(comparison: Comparison) -> bool:
    """Where the reference itself is not finite, the engine cannot be blamed for the same."""
    expected = comparison.difference.expected
    return not expected.nan_count and not (expected.inf_count and role_of(comparison.tap) != "scores")
