"""What a check hands back."""

from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from logitproof.formats.stored import Array
from logitproof.graph.taps import layer_of
from logitproof.results.comparison import Comparison
from logitproof.results.findings import Differences, Finding, root_cause_first

Verdict = Literal["pass", "fail", "inconclusive"]
Coverage = Literal["pass", "inconclusive", "not checked"]
"""What a leg's verdict is if nothing is blamed on it."""
EXIT_CODES = {None: 0, "pass": 0, "fail": 1, "inconclusive": 3}


@dataclass
class Result:
    headline: str = ""
    verdict: Verdict | None = None
    """None for a check that makes something instead of judging it."""
    findings: list[Finding] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list, kw_only=True)
    """True differences that do not make the model wrong here, and findings that the user allows."""
    table: list[tuple[str, ...]] = field(default_factory=list)
    summary: list[str] = field(default_factory=list)
    """What was done and measured, in words."""
    metrics: dict[str, float] = field(default_factory=dict)
    layer_metrics: dict[str, list[float]] = field(default_factory=dict)
    """One value for each block."""
    curves: dict[str, dict[str, dict[int, float]]] = field(default_factory=dict)
    """By measure, prompt and position."""
    comparisons: list[Comparison] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)
    """The check's own JSON keys."""
    attachments: dict[str, Any] = field(default_factory=dict)
    """Kept in the result's folder, each as a JSON file of that name."""
    arrays: dict[str, dict[str, Array]] = field(default_factory=dict)
    """Likewise, as safetensors files."""
    outputs: list[Path] = field(default_factory=list)
    coverage: dict[str, Coverage] = field(default_factory=dict)
    """Of each leg of `verify`."""

    @property
    def exit_code(self) -> int:
        """The verdict's, unless `--strict` or `--allow inconclusive` changes it."""
        return int(self.details.get("exit_code", EXIT_CODES[self.verdict]))

    def take(self, differences: Differences) -> None:
        for fault in differences.faults:
            (self.warnings if fault.warning else self.findings).append(fault.finding)
        self.summary += differences.summary
        self.not_checked += differences.not_checked

    def take_weights(self, comparisons: list[Comparison]) -> None:
        self.comparisons += comparisons
        self.metrics |= {
            "file.tensors": len(comparisons),
            "file.tensors_differing": sum(not each.within_limit for each in comparisons),
            "file.max_weight_error": max((each.relative_error for each in comparisons), default=0.0),
        }
        self.layer_metrics["file.weight_error"] = worst_by_layer(
            (each.tap, each.relative_error) for each in comparisons
        )

    def add_curve(self, measure: str, prompt: str, positions: Array, values: Array) -> None:
        """Keeps the largest value at each position."""
        curve = self.curves.setdefault(measure, {}).setdefault(prompt, {})
        for position, value in zip(positions.tolist(), values.tolist(), strict=True):
            curve[position] = max(value, curve.get(position, 0.0))

    def describe_logits(self, prefix: str) -> str:
        kl, error, same = (self.metrics[f"{prefix}.{key}"] for key in ("mean_kl", "max_logprob_error", "same_top_rate"))
        return f"mean KL {kl:.2g}, largest log-probability error {error:.2g}, same top token {same:.1%}"

    def as_dict(self) -> dict[str, Any]:
        """All but the comparisons, which number thousands."""
        judged = {
            "verdict": self.verdict,
            "findings": [asdict(found) for found in self.findings],
            "warnings": [asdict(found) for found in self.warnings],
            "not_checked": self.not_checked,
        }
        return {
            "headline": self.headline,
            **(judged if self.verdict else {}),
            "summary": self.summary,
            "metrics": self.metrics,
            "layer_metrics": self.layer_metrics,
            **self.details,
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Result":
        details = dict(stored)
        plain = ("headline", "verdict", "not_checked", "summary", "metrics", "layer_metrics")
        return cls(
            **{key: details.pop(key) for key in plain if key in details},
            findings=[Finding(**found) for found in details.pop("findings", ())],
            warnings=[Finding(**found) for found in details.pop("warnings", ())],
            table=[tuple(row) for row in details.pop("table", ())],
            details=details,
        )


def verdict_of(findings: Iterable[Finding], complete: bool) -> Verdict:
    return "fail" if any(findings) else "pass" if complete else "inconclusive"


def conclude(result: Result, legs: dict[str, Coverage]) -> Result:
    """Gives a result of `verify` its verdict. A leg fails if a finding blames its side, whichever leg found it."""
    result.coverage = legs
    result.findings, result.warnings = root_cause_first(result.findings), root_cause_first(result.warnings)
    blamed: set[str] = {found.blame for found in result.findings}
    verdicts = {leg: "fail" if leg in blamed else coverage for leg, coverage in legs.items()}
    complete = "pass" in legs.values() and "inconclusive" not in legs.values()
    result.verdict = verdict_of(result.findings, complete)
    result.headline = "; ".join(f"{leg}: {verdict}" for leg, verdict in verdicts.items())
    result.details |= {"legs": verdicts, "exit_code": EXIT_CODES[result.verdict]}
    return result


def with_allowances(result: Result, allow: Collection[str], strict: bool) -> Result:
    """Applies `--allow` and `--strict` to a concluded result."""
    result.warnings += (allowed := [found for found in result.findings if found.cause in allow])
    result.findings = [found for found in result.findings if found.cause not in allow]
    conclude(result, result.coverage)
    if allowed:
        causes = ", ".join(dict.fromkeys(found.cause for found in allowed))
        result.summary.append(f"--allow turned the findings of these causes into warnings: {causes}.")
    if strict and result.warnings:
        result.details["exit_code"] = EXIT_CODES["fail"]
        result.summary.append("--strict makes the exit code 1, because there are warnings.")
    elif result.verdict == "inconclusive" and "inconclusive" in allow:
        result.details["exit_code"] = EXIT_CODES["pass"]
        result.summary.append("--allow inconclusive makes the exit code 0.")
    return result


def worst_by_layer(values: Iterable[tuple[str, float]]) -> list[float]:
    """The largest value among each block's taps, up to the last block that was reached. NaN where there is none."""
    worst: dict[int, float] = {}
    for tap, value in values:
        if (layer := layer_of(tap)) is not None:
            worst[layer] = max(value, worst.get(layer, 0.0))
    return [worst.get(layer, float("nan")) for layer in range(max(worst, default=-1) + 1)]
