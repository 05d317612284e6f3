"""The engine leg of `verify`: an engine against the reference, on the same file."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np

from logitproof.engines.base import Backend, Reference
from logitproof.engines.numpy_backend import NumpyBackend
from logitproof.engines.recorded import RecordedBackend
from logitproof.errors import EngineError, LoadError
from logitproof.formats.stored import Array
from logitproof.graph.taps import role_of
from logitproof.progress import Advance
from logitproof.results.comparison import Comparison
from logitproof.results.difference import measure
from logitproof.results.findings import FileFault, Finding, finding
from logitproof.results.logits import LogitDistance, logit_distance, top_distance
from logitproof.results.vectors import cosine_distance
from logitproof.verify.diagnosis.findings import engine_findings, harmful
from logitproof.verify.diagnosis.search import Diagnosis, Explanation
from logitproof.verify.engine.judge import Judge
from logitproof.verify.engine.spans import Span, free_logits, is_spoiled, rerun, spans_of
from logitproof.verify.engine.summary import hidden_by_noise, summarized
from logitproof.verify.file.alone import refusal
from logitproof.verify.file.blame import ignored_window
from logitproof.verify.file.costs import mean_kls
from logitproof.verify.legs import LegReport, joined
from logitproof.verify.tolerances import forward_profile


class EngineLeg:
    def __init__(self, engine: Backend) -> None:
        self._engine, self._seen = engine, LegReport()
        self._reference = _reference_for(engine)
        self._judge = Judge(engine)
        self._diagnosis = Diagnosis(self._reference, self._judge)
        self._explanations: list[Explanation] = []
        self._prompts: list[Sequence[int]] = []
        self._crash: Finding | None = None

    def run(self, prompt: str, token_ids: list[int], advance: Advance, outputs: dict[str, Array] | None = None) -> None:
        """`outputs` are the NumPy reference's, which spare a pass where the file leg has already made them."""
        if self._crash:
            return
        self._prompts.append(token_ids)
        try:
            last = self._judge_spans(prompt, token_ids, advance)
            if last is None:
                self._seen.skip(f"The steps of {prompt!r} after its first value that is not finite.", True)
                return
            if self._engine.taps_change_graph:
                self._require_untapped_agreement(prompt, token_ids, last.taps[self._engine.model.graph.output])
        except EngineError as error:
            crash = finding("engine", "unknown", f"On {prompt!r}, {error}")
            self._crash = refusal(error, self._engine.model) if isinstance(error, LoadError) else crash
            self._seen.skip(f"The engine's steps, from {prompt!r} on: {error}", True)
            return
        if outputs is None or self._reference.name != "numpy":
            outputs = self._reference.trace(token_ids, self._engine.model.graph.outputs)
        if "logits" in outputs:
            self._seen.add_distance("engine", prompt, self._distance(last, outputs["logits"]), last.positions("logits"))
        if "pooled" in last.taps:
            self._seen.cosine_distances.append(cosine_distance(outputs["pooled"], last.taps["pooled"]))

    def report(self, file: LegReport) -> LegReport:
        """`file` is the file leg's report, whose findings are not repeated here."""
        engine, explanations = self._engine, harmful(self._explanations)
        report = summarized(self._seen, f"{engine.name} taps", engine.name, f"the {self._reference.name} reference")
        report = joined(report, _doubts(report.comparisons))
        if len(explanations) < len(self._explanations):
            report.summary.append("The engine shifts the positions of Q and K alike, which changes no result.")
        report.faults += map(FileFault, self._with_costs(explanations, report.metrics.get("engine.mean_kl", np.inf)))
        # An engine may refuse a file that is already known to be wrong.
        if self._crash and (report.comparisons or not file.failed()):
            report.fail(self._crash)
        causes = {each.finding.cause for each in file.faults + report.faults}
        if "sliding_window" not in causes and (window := _unseen_window(engine)):
            report.warn(window)
        report.not_checked += [*engine.limits(), f"The engine at positions from {max(map(len, self._prompts))} on."]
        return report

    def _judge_spans(self, prompt: str, token_ids: list[int], advance: Advance) -> Span | None:
        """Returns the last span, or None if a value that is not finite came first."""
        with closing(spans_of(self._engine, prompt, token_ids)) as spans:
            for span in spans:
                comparisons = self._judge.judge(self._reference, span)
                self._seen.comparisons += comparisons
                if wrong := [each for each in comparisons if not each.within_limit and _judgeable(each)]:
                    self._explanations += self._diagnosis.explain(span, wrong)
                for each in comparisons:
                    assert each.by_position is not None
                    shares = each.by_position / each.limit
                    self._seen.add_curve("engine.share_of_limit", prompt, shares, span.positions(each.tap))
                advance(len(token_ids) * len(span.stages))
                if any(is_spoiled(*item) for item in span.taps.items()) or not all(map(_judgeable, comparisons)):
                    return None
        return span

    def _distance(self, last: Span, reference_logits: Array) -> LogitDistance:
        if "logits" not in last.taps:
            # The logits that the engine's taps lead to, if its later steps are right.
            rest = replace(last, stages=range(last.stages.start, self._engine.model.extent.stages.stop))
            logits = rerun(self._reference, rest, lambda call, x: last.carried(call.step.tap, x))
            return logit_distance(reference_logits, logits)
        if last.sample and last.sample.token_ids is not None:
            return top_distance(reference_logits[last.sample.positions], last.sample.token_ids, last.taps["logits"])
        return logit_distance(last.as_shown("logits", reference_logits), last.taps["logits"])

    def _with_costs(self, explanations: list[Explanation], whole_kl: float) -> list[Finding]:
        """A fault that cannot be planted in the reference gets the engine's whole KL."""
        found = engine_findings(explanations, self._engine.model.graph)
        if "logits" not in self._engine.model.graph:
            return [each for each, _ in found]
        runs = [partial(free_logits, self._reference, faults=faults) for _, faults in found if faults]
        costs = iter(mean_kls(self._reference.logits, runs, self._prompts))
        return [replace(each, kl=next(costs) if faults else whole_kl) for each, faults in found]

    def _require_untapped_agreement(self, prompt: str, token_ids: list[int], tapped: Array) -> None:
        (untapped,) = self._engine.trace(token_ids, [output := self._engine.model.graph.output]).values()
        if output == "pooled":
            if (moved := measure(tapped, untapped).relative_error) > forward_profile().tap_limit:
                self._seen.skip(
                    f"The engine without taps: on {prompt!r}, the vector moves by {moved:.2g} of its length.", True
                )
            return
        gap = 0.0 if (untapped == tapped).all() else float(logit_distance(tapped, untapped).logprob_error.max())
        metrics = self._seen.metrics
        metrics["engine.untapped_logprob_gap"] = max(gap, metrics.get("engine.untapped_logprob_gap", 0.0))
        if gap > forward_profile().logprob_limit:
            self._seen.skip(f"The engine without taps: on {prompt!r}, a log-probability moves by {gap:.2g}.", True)


def _doubts(comparisons: list[Comparison]) -> LegReport:
    report = LegReport()
    if doubtful := [each for each in comparisons if each.doubtful]:
        report.skip(
            f"Why {len(doubtful)} steps, from {doubtful[0].tap} on, stray from the engine's known rounding. "
            "Other 8-bit kernels could do that, and so could a small fault.",
            needed=True,
        )
    if left_out := sum(each.left_out for each in comparisons if each.within_limit):
        report.metrics["engine.tokens_left_out"] = left_out
        report.skip(
            f"{left_out} tokens, counted at each tap, for which rounding may have changed a router's choice. "
            "A `routing` tap would settle them.",
            needed=any(each.unsure for each in comparisons),
        )
    if spans := [each for each in comparisons if each.noise is not None and each.within_limit]:
        report.skip(*hidden_by_noise(spans))
    return report


def _unseen_window(engine: Backend) -> Finding | None:
    """Warns of a sliding window that the prompts were too short to test."""
    if not isinstance(engine, RecordedBackend):
        return ignored_window(engine.model) if engine.name in ("llamacpp", "server") else None
    window, tokens = engine.model.graph.window, len(engine.token_ids)
    if not window or not tokens <= window < engine.model.extent.context_length:
        return None
    detail = f"The trace has {tokens:,} tokens, so it cannot show whether the engine applies the window of {window:,}."
    return finding("engine", "sliding_window", detail, remedy=f"Trace a prompt of more than {window:,} tokens.")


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
