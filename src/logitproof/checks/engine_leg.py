"""The engine leg of `verify`: an engine against the reference, on the same file."""

from collections import defaultdict

from logitproof.backends.base import Backend
from logitproof.backends.numpy_backend import NumpyBackend
from logitproof.backends.registry import PlainSettings, open_backend
from logitproof.checks.result import Result, Verdict, verdict_of, worst_by_layer
from logitproof.compare.comparison import Comparison
from logitproof.compare.findings import Finding, finding
from logitproof.compare.logits import LogitDistance, logit_distance, logit_metrics
from logitproof.compare.steps import StepJudge
from logitproof.compare.tolerance import forward_profile
from logitproof.errors import EngineError
from logitproof.formats.stored import Array
from logitproof.model.taps import layer_of, role_of
from logitproof.progress import Advance


class EngineLeg:
    def __init__(self, engine: Backend, result: Result) -> None:
        self._engine, self._result = engine, result
        # A backend compared with itself would pass whatever it computed.
        is_numpy = isinstance(engine, NumpyBackend)
        self._reference = (
            open_backend(PlainSettings(name="torch"), engine.model) if is_numpy else NumpyBackend(engine.model)
        )
        self._judge = StepJudge(self._reference, engine)
        self._distances: list[LogitDistance] = []
        self._crash: Finding | None = None
        self._complete = True
        self._longest = 0

    def run(self, prompt: str, token_ids: list[int], advance: Advance, reference_logits: Array | None) -> None:
        """`reference_logits` spares a pass where the file leg has already made them."""
        if self._crash:
            return
        try:
            logits = self._judge.judge(prompt, token_ids, advance)
            if logits is None:
                self._skip(f"The steps of {prompt!r} after its first value that is not finite.")
                return
            self._require_untapped_agreement(prompt, token_ids, logits)
        except EngineError as error:
            self._crash = finding("engine", "unknown", f"On {prompt!r}, {error}")
            self._skip(f"The engine's steps, from {prompt!r} on: {error}")
            return
        if reference_logits is None or self._reference.name != "numpy":
            reference_logits = self._reference.logits(token_ids)
        self._distances.append(logit_distance(reference_logits, logits))
        self._longest = max(self._longest, len(token_ids))

    def finish(self) -> Verdict:
        result, comparisons = self._result, self._judge.comparisons
        # An engine may refuse a file that is already known to be wrong.
        excused = any(found.blame == "file" for found in result.findings) and not comparisons
        findings = _step_findings(comparisons) + ([self._crash] if self._crash and not excused else [])
        if doubtful := [each for each in comparisons if each.doubtful]:
            self._skip(
                f"Why {len(doubtful)} steps, from {doubtful[0].tap} on, stray from the engine's known rounding. "
                "Other 8-bit kernels could do that, and so could a small fault."
            )
        result.findings += findings
        result.comparisons += comparisons
        result.metrics |= {"engine.steps": len(comparisons)} | logit_metrics("engine", self._distances)
        if comparisons:
            worst = max(comparisons, key=lambda each: each.share_of_limit)
            result.metrics["engine.worst_share_of_limit"] = worst.share_of_limit
            result.layer_metrics["engine.step_error"] = worst_by_layer(
                (each.tap, each.relative_error) for each in comparisons
            )
            result.summary.append(
                f"{sum(each.within_limit for each in comparisons):,} of {len(comparisons):,} {self._engine.name} steps "
                f"are within tolerance; the worst, {worst.tap}, is at {worst.share_of_limit:.2g} of its limit."
            )
        if self._distances:
            result.summary.append(
                f"{self._engine.name} against the {self._reference.name} reference: {result.describe_logits('engine')}."
            )
        result.not_checked.append(
            f"The engine's cached decoding, its other kernels, and positions from {self._longest} on."
        )
        return verdict_of(findings, self._complete)

    def _skip(self, what: str) -> None:
        self._result.not_checked.append(what)
        self._complete = False

    def _require_untapped_agreement(self, prompt: str, token_ids: list[int], tapped: Array) -> None:
        if not self._engine.taps_change_graph:
            return
        untapped = self._engine.logits(token_ids)
        gap = 0.0 if (untapped == tapped).all() else float(logit_distance(tapped, untapped).logprob_error.max())
        metrics = self._result.metrics
        metrics["engine.untapped_logprob_gap"] = max(gap, metrics.get("engine.untapped_logprob_gap", 0.0))
        if gap > forward_profile().logprob_limit:
            self._skip(f"The engine without taps: on {prompt!r} its log-probabilities then move by {gap:.2g}.")


def _step_findings(comparisons: list[Comparison]) -> list[Finding]:
    """One for each kind of step that is wrong, at its earliest block."""
    by_role = defaultdict(list)
    for comparison in comparisons:
        expected = comparison.difference.expected
        # Where the reference itself is not finite, the engine cannot be blamed for the same.
        judgeable = not expected.nan_count and not (expected.inf_count and role_of(comparison.tap) != "scores")
        if judgeable and not comparison.within_limit:
            by_role[role_of(comparison.tap)].append(comparison)
    return [_step_finding(wrong) for wrong in by_role.values()]


def _step_finding(wrong: list[Comparison]) -> Finding:
    first = min(wrong, key=lambda each: (layer_of(each.tap) or 0, each.position))
    expected, actual = first.difference.expected, first.difference.actual
    if actual.nan_count or actual.inf_count != expected.inf_count:
        evidence = (
            f"holds {actual.nan_count} NaN and {actual.inf_count} infinite values "
            f"where the reference holds {expected.inf_count} infinite ones"
        )
    else:
        evidence = f"is off by {first.error:.2g}, and the {first.profile} profile allows {first.limit:.2g}"
    detail = f"On {first.prompt!r}, given the engine's own inputs, this step {evidence}."
    if (blocks := len({each.tap for each in wrong})) > 1:
        detail += f" It is wrong in {blocks} blocks."
    return finding("engine", "unknown", detail, first.tap, first.position)
