"""The engine leg of `verify`: an engine against the reference, on the same file."""

from collections.abc import Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from logitproof.engines.base import Backend
from logitproof.engines.feeds import PLAIN, Feed
from logitproof.engines.numpy_backend import NumpyBackend
from logitproof.engines.probes import Probes
from logitproof.engines.recording import Recording
from logitproof.engines.reference import Reference
from logitproof.engines.server import ServerBackend
from logitproof.errors import EngineError, LoadError
from logitproof.formats.stored import Array
from logitproof.graph.taps import role_of
from logitproof.progress import Advance
from logitproof.results.comparison import Comparison
from logitproof.results.difference import measure
from logitproof.results.findings import FileFault, Finding, finding
from logitproof.results.logits import LogitDistance, logit_distance, top_distance
from logitproof.results.vectors import cosine_distance
from logitproof.verify.diagnosis.explanations import Diagnosis, Explanation
from logitproof.verify.diagnosis.faults import Fault
from logitproof.verify.diagnosis.findings import engine_findings, harmful
from logitproof.verify.engine.coverage import Threshold, coverage, unreached, unseen_window
from logitproof.verify.engine.judge import Judge
from logitproof.verify.engine.noise import multiples_of
from logitproof.verify.engine.server_cache import ServerCache
from logitproof.verify.engine.spans import Span, free_outputs, is_spoiled, spans_of, whole_pass
from logitproof.verify.engine.summary import cache_cost, doubts, summarized
from logitproof.verify.file.alone import refusal
from logitproof.verify.file.costs import mean_kls
from logitproof.verify.legs import LegReport, joined
from logitproof.verify.tolerances import forward_profile

_SUSPICIOUS_MULTIPLE, _NOISE_THAT_CAN_HIDE = 0.8, 1e-4
_LATE_TOKENS = 24


@dataclass(frozen=True)
class _Suspect:
    """A tap that passed, and whose error is large enough for a fault to be most of it."""

    multiple: float
    judge: Judge
    span: Span
    comparison: Comparison


class EngineLeg:
    def __init__(self, engine: Backend, wanted: Sequence[Threshold] = ()) -> None:
        self._engine, self._wanted, self._seen = engine, wanted, LegReport()
        self._reference = _reference_for(engine)
        self._diagnosis = Diagnosis(self._reference)
        self._explanations: list[Explanation] = []
        self._prompts: dict[str, Span] = {}
        self._suspect: _Suspect | None = None
        self._crash: Finding | None = None
        self._server_cache = ServerCache(self._reference)
        self._last_position = 0

    def run(self, prompt: str, token_ids: list[int], advance: Advance, outputs: dict[str, Array] | None = None) -> None:
        """`outputs` are the NumPy reference's, which spare a pass where the file leg has already made them."""
        if self._crash or any(each.cause == "wrong_model" for each in self._explanations):
            return
        self._prompts[prompt] = whole = whole_pass(self._engine.model.graph, token_ids, self._engine.positions)
        if not (last := self._judged(prompt, token_ids, PLAIN, advance)) or not last.taps.keys() & {"logits", "pooled"}:
            return
        if outputs is None or self._reference.name != "numpy" or last.sample:
            outputs = free_outputs(self._reference, replace(whole, sample=last.sample))
        if "logits" in last.taps:
            self._seen.add_distance("engine", prompt, _distance(last, outputs["logits"]), last.rows("logits"))
        if "pooled" in last.taps:
            self._seen.cosine_distances.append(cosine_distance(outputs["pooled"], last.taps["pooled"]))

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
        for feed in feeds:
            if self._crash or harmful(self._explanations):
                self._seen.skip("The engine's other ways of running, because a fault was found first.")
                return
            if self._judged(f"{prompt}, {feed.label}", feed.opening(token_ids), feed, lambda _: None):
                self._seen.summary.append(f"The engine was also judged on the opening of {prompt!r}, {feed.label}.")

    def report(self, file: LegReport, probes: Probes) -> LegReport:
        """`file` is the file leg's report, whose findings are not repeated here."""
        if self._suspect and not harmful(self._explanations):
            suspect = self._suspect
            self._explanations += self._diagnosis.hidden_in_noise(suspect.judge, suspect.span, suspect.comparison)
            if isinstance(self._engine, ServerBackend) and not self._explanations:
                self._server_cache.account_for(suspect.judge, suspect.span, suspect.comparison)
        engine, explanations = self._engine, harmful(self._explanations)
        covered = coverage(engine, self._wanted, list(self._prompts.values()), self._last_position, probes)
        report = summarized(self._seen, f"{engine.name} taps", engine.name, f"the {self._reference.name} reference")
        report = joined(report, doubts(report.comparisons, self._server_cache.assumed or engine.rounding), covered)
        if len(explanations) < len(self._explanations):
            report.summary.append("The engine shifts the positions of Q and K alike, which changes no result.")
        whole_kl = report.metrics.get("engine.mean_kl")
        report.faults += map(FileFault, self._with_costs(explanations, whole_kl))
        if whole_kl is not None and not explanations:
            assumed = self._server_cache.assumed
            report.add(cache_cost(assumed or engine.rounding, bool(assumed), whole_kl))
        # An engine may refuse a file that is already known to be wrong.
        if self._crash and (report.comparisons or not file.failed()):
            report.fail(self._crash)
        causes = {each.finding.cause for each in file.faults + report.faults}
        if "sliding_window" not in causes and (window := unseen_window(engine)):
            report.warn(window)
        report.not_checked += [*engine.limits(), f"The engine at positions from {self._last_position + 1} on."]
        return report

    def _judged(self, prompt: str, token_ids: list[int], feed: Feed, advance: Advance) -> Span | None:
        """Returns the last span, or None if the engine did not get that far."""
        try:
            if (shown := self._engine.fed(token_ids, feed)) is None:
                self._seen.skip(f"The engine {feed.label}: this model or its cache does not allow that.")
                return None
            with nullcontext() if shown is self._engine else shown:
                last = self._judge_spans(shown, prompt, token_ids, advance)
            if last is None:
                self._seen.skip(f"The steps of {prompt!r} after its first value that is not finite.", True)
                return None
            if shown.taps_change_graph:
                self._require_untapped_agreement(prompt, token_ids, last.taps[self._engine.model.graph.output])
        except EngineError as error:
            crash = finding("engine", "unknown", f"On {prompt!r}, {error}")
            self._crash = refusal(error, self._engine.model) if isinstance(error, LoadError) else crash
            self._seen.skip(f"The engine's steps, from {prompt!r} on: {error}", True)
            return None
        self._last_position = max(self._last_position, int(last.token_positions[-1]))
        return last

    def _judge_spans(self, shown: Backend, prompt: str, token_ids: list[int], advance: Advance) -> Span | None:
        """Returns the last span, or None if a value that is not finite came first."""
        with closing(spans_of(shown, prompt, token_ids)) as spans:
            for span in spans:
                judge, comparisons = self._compare(shown, span)
                self._seen.comparisons += comparisons
                if wrong := [each for each in comparisons if not each.within_limit and _judgeable(each)]:
                    self._explanations += self._diagnosis.explain(judge, span, wrong)
                for each in comparisons:
                    assert each.by_position is not None
                    shares = each.by_position / each.limit
                    self._seen.add_curve("engine.share_of_limit", prompt, shares, span.rows(each.tap))
                    self._suspect_if_worst(judge, span, each)
                advance(len(token_ids) * len(span.stages))
                if any(is_spoiled(*item) for item in span.taps.items()) or not all(map(_judgeable, comparisons)):
                    return None
        return span

    def _compare(self, shown: Backend, span: Span) -> tuple[Judge, list[Comparison]]:
        if isinstance(self._engine, ServerBackend):
            return self._server_cache.judged(shown, span)
        return (judge := Judge(shown)), judge.judge(self._reference, span)

    def _suspect_if_worst(self, judge: Judge, span: Span, comparison: Comparison) -> None:
        if comparison.within_limit and (comparison.noise or 0) > _NOISE_THAT_CAN_HIDE:
            # A fault of positions shows only in the later tokens.
            multiple = float(np.quantile(multiples_of(comparison), 0.75))
            least = 0 if self._server_cache.assumed else _SUSPICIOUS_MULTIPLE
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

    def _require_untapped_agreement(self, prompt: str, token_ids: list[int], tapped: Array) -> None:
        engine, profile = self._engine, forward_profile()
        (untapped,) = engine.trace(token_ids, [output := engine.model.graph.output]).values()
        if output == "pooled":
            moved = measure(tapped, untapped).relative_error
            difference = f"the vector moves by {moved:.2g} of its length" * (moved > profile.tap_limit)
        else:
            gap = 0.0 if (untapped == tapped).all() else float(logit_distance(tapped, untapped).logprob_error.max())
            metrics = self._seen.metrics
            metrics["engine.untapped_logprob_gap"] = max(gap, metrics.get("engine.untapped_logprob_gap", 0.0))
            difference = f"a log-probability moves by {gap:.2g}" * (gap > profile.logprob_limit)
        if difference and engine.has_known_kernels:
            self._seen.skip(f"The engine without taps: on {prompt!r}, {difference}.", True)
        elif difference:
            # A GPU fuses many steps when nobody looks between them, so that pass is judged by its result.
            with Recording(engine, engine.rounding, [len(token_ids)]) as recording:
                recording.add(output, untapped)
                self._judge_spans(recording, f"{prompt}, without taps", token_ids, lambda _: None)


def _distance(last: Span, reference_logits: Array) -> LogitDistance:
    if last.sample and last.sample.token_ids is not None:
        return top_distance(reference_logits, last.sample.token_ids, last.taps["logits"])
    return logit_distance(reference_logits, last.taps["logits"])


def _reference_for(engine: Backend) -> Reference:
    """A backend compared with itself would pass whatever it computed."""
    if not isinstance(engine, NumpyBackend):
        return NumpyBackend(engine.model)
    from logitproof.engines.torch_backend import TorchBackend

    return TorchBackend(engine.model)


def _judgeable(comparison: Comparison) -> bool:
    """Where the reference itself is not finite, the engine cannot be blamed for the same."""
    expected = comparison.difference.expected
    return not expected.nan_count and not (expected.inf_count and role_of(comparison.tap) != "scores")
