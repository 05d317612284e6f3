"""The engine leg of `verify`: an engine against the reference, on the same file."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np

from logitproof.engines.base import Backend, Reference
from logitproof.engines.numpy_backend import NumpyBackend
from logitproof.errors import EngineError, LoadError
from logitproof.formats.stored import Array
from logitproof.graph.taps import role_of
from logitproof.progress import Advance
from logitproof.results.comparison import Comparison
from logitproof.results.findings import Finding, finding
from logitproof.results.logits import LogitDistance, logit_distance, logit_metrics, top_distance
from logitproof.results.result import Coverage, Result, worst_by_layer
from logitproof.verify.diagnosis.findings import engine_findings, harmful
from logitproof.verify.diagnosis.search import Diagnosis, Explanation
from logitproof.verify.engine.noise_judge import NoiseJudge
from logitproof.verify.engine.spans import Judge, Span, free_logits, is_spoiled, rerun, spans_of
from logitproof.verify.engine.step_judge import StepJudge
from logitproof.verify.file.alone import refusal
from logitproof.verify.file.costs import mean_kls
from logitproof.verify.tolerances import forward_profile, span_profile

# Where rounding alone moves a tap by this share of its length, a real fault would be within the limit too.
_TOO_NOISY = 0.1


class EngineLeg:
    def __init__(self, engine: Backend, result: Result) -> None:
        self._engine, self._result = engine, result
        self._reference = _reference_for(engine)
        self._judge: Judge = StepJudge(engine) if engine.shows_each_step else NoiseJudge(engine)
        self._diagnosis = Diagnosis(self._reference, self._judge)
        self._comparisons: list[Comparison] = []
        self._explanations: list[Explanation] = []
        self._distances: list[LogitDistance] = []
        self._prompts: list[Sequence[int]] = []
        self._crash: Finding | None = None
        self._complete = True

    def run(self, prompt: str, token_ids: list[int], advance: Advance, reference_logits: Array | None = None) -> None:
        """`reference_logits` spares a pass where the file leg has already made them."""
        if self._crash:
            return
        self._prompts.append(token_ids)
        try:
            last = self._judge_spans(prompt, token_ids, advance)
            if last is None:
                self._skip(f"The steps of {prompt!r} after its first value that is not finite.")
                return
            if self._engine.taps_change_graph:
                self._require_untapped_agreement(prompt, token_ids, last.taps["logits"])
        except EngineError as error:
            crash = finding("engine", "unknown", f"On {prompt!r}, {error}")
            self._crash = refusal(error, self._engine.model) if isinstance(error, LoadError) else crash
            self._skip(f"The engine's steps, from {prompt!r} on: {error}")
            return
        if reference_logits is None or self._reference.name != "numpy":
            reference_logits = self._reference.logits(token_ids)
        self._distances.append(distance := self._distance(last, reference_logits))
        self._result.add_curve("engine.kl", prompt, last.positions("logits"), distance.kl)

    def finish(self) -> Coverage:
        result, comparisons = self._result, self._comparisons
        result.comparisons += comparisons
        result.metrics |= {"engine.steps": len(comparisons)} | logit_metrics("engine", self._distances)
        # An engine may refuse a file that is already known to be wrong.
        excused = any(found.blame == "file" for found in result.findings) and not comparisons
        findings = self._priced_findings() + ([self._crash] if self._crash and not excused else [])
        result.findings += findings
        if comparisons:
            self._summarize()
            self._list_doubts()
        result.not_checked += self._engine.limits()
        result.not_checked.append(f"The engine at positions from {max(map(len, self._prompts))} on.")
        return "pass" if self._complete else "inconclusive"

    def _judge_spans(self, prompt: str, token_ids: list[int], advance: Advance) -> Span | None:
        """The last span, or None if a value that is not finite came first."""
        with closing(spans_of(self._engine, prompt, token_ids)) as spans:
            for span in spans:
                comparisons = self._judge.judge(self._reference, span)
                self._comparisons += comparisons
                if wrong := [each for each in comparisons if not each.within_limit and _judgeable(each)]:
                    self._explanations += self._diagnosis.explain(span, wrong)
                for each in comparisons:
                    assert each.by_position is not None
                    shares = each.by_position / each.limit
                    self._result.add_curve("engine.share_of_limit", prompt, span.positions(each.tap), shares)
                advance(len(token_ids) * len(span.stages))
                if any(is_spoiled(*item) for item in span.taps.items()) or not all(map(_judgeable, comparisons)):
                    return None
        return span

    def _distance(self, last: Span, reference_logits: Array) -> LogitDistance:
        if "logits" not in last.taps:
            # The logits that the engine's taps lead to, if its later steps are right.
            rest = replace(last, stages=range(last.stages.start, self._engine.model.spec.stages.stop))
            return logit_distance(
                reference_logits, rerun(self._reference, rest, lambda tap, x, _: last.carried(tap, x))
            )
        if last.sample and last.sample.token_ids is not None:
            return top_distance(reference_logits[last.sample.positions], last.sample.token_ids, last.taps["logits"])
        return logit_distance(last.as_shown("logits", reference_logits), last.taps["logits"])

    def _priced_findings(self) -> list[Finding]:
        explanations = harmful(self._explanations)
        if len(explanations) < len(self._explanations):
            self._result.summary.append("The engine shifts the positions of Q and K alike, which changes no result.")
        found = engine_findings(explanations, self._engine.model.spec.layers)
        runs = [partial(free_logits, self._reference, faults=faults) for _, faults in found if faults]
        costs = iter(mean_kls(self._reference.logits, runs, self._prompts))
        # What cannot be planted cannot be priced apart from the engine's other differences.
        together = self._result.metrics.get("engine.mean_kl", np.inf)
        return [replace(each, kl=next(costs) if faults else together) for each, faults in found]

    def _summarize(self) -> None:
        result, comparisons, name = self._result, self._comparisons, self._engine.name
        worst = max(comparisons, key=lambda each: each.share_of_limit)
        result.metrics["engine.worst_share_of_limit"] = worst.share_of_limit
        result.layer_metrics["engine.step_error"] = worst_by_layer(
            (each.tap, each.relative_error) for each in comparisons
        )
        result.summary.append(
            f"{sum(each.within_limit for each in comparisons):,} of {len(comparisons):,} {name} taps "
            f"are within tolerance; the worst, {worst.tap}, is at {worst.share_of_limit:.2g} of its limit."
        )
        if self._distances:
            result.summary.append(
                f"{name} against the {self._reference.name} reference: {result.describe_logits('engine')}."
            )

    def _list_doubts(self) -> None:
        comparisons = self._comparisons
        if doubtful := [each for each in comparisons if each.doubtful]:
            self._skip(
                f"Why {len(doubtful)} steps, from {doubtful[0].tap} on, stray from the engine's known rounding. "
                "Other 8-bit kernels could do that, and so could a small fault."
            )
        if left_out := sum(each.left_out for each in comparisons if each.within_limit):
            self._result.metrics["engine.tokens_left_out"] = left_out
            self._skip(
                f"{left_out} tokens, counted at each tap, for which rounding may have changed a router's choice. "
                "A `routing` tap would settle them.",
                needed=any(each.unsure for each in comparisons),
            )
        if spans := [each for each in comparisons if each.noise is not None and each.within_limit]:
            noisiest = max(spans, key=lambda each: each.noise or 0)
            hidden = (noisiest.noise or 0) * span_profile().typical_limit
            self._skip(
                f"Faults within the rounding noise, which at {noisiest.tap} could hide a change of {hidden:.1g} "
                "of its length.",
                needed=hidden > _TOO_NOISY * span_profile().typical_limit,
            )

    def _skip(self, what: str, needed: bool = True) -> None:
        self._result.not_checked.append(what)
        self._complete &= not needed

    def _require_untapped_agreement(self, prompt: str, token_ids: list[int], tapped: Array) -> None:
        untapped = self._engine.logits(token_ids)
        gap = 0.0 if (untapped == tapped).all() else float(logit_distance(tapped, untapped).logprob_error.max())
        metrics = self._result.metrics
        metrics["engine.untapped_logprob_gap"] = max(gap, metrics.get("engine.untapped_logprob_gap", 0.0))
        if gap > forward_profile().logprob_limit:
            self._skip(f"The engine without taps: on {prompt!r} its log-probabilities then move by {gap:.2g}.")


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
