"""What a check hands back."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from logitproof.formats.stored import Array
from logitproof.graph.taps import layer_of
from logitproof.results.comparison import Comparison
from logitproof.results.findings import Finding

Verdict = Literal["pass", "fail", "inconclusive"]
EXIT_CODES = {None: 0, "pass": 0, "fail": 1, "inconclusive": 3}


@dataclass
class CheckResult:
    headline: str = ""
    verdict: Verdict | None = None
    """It is None for a check that makes something instead of judging it."""
    findings: list[Finding] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list, kw_only=True)
    """These are true differences that do not make the model wrong here, and findings that the user allows."""
    table: list[tuple[str, ...]] = field(default_factory=list)
    summary: list[str] = field(default_factory=list)
    """These lines say what was done and measured."""
    overview: list[str] | None = field(default=None, kw_only=True)
    """If set, the terminal shows these lines, and keeps `summary` and `not_checked` for `--verbose`."""
    inconclusive_because: str | None = field(default=None, kw_only=True)
    """This is the first thing that a pass needs and that could not be checked."""
    metrics: dict[str, float] = field(default_factory=dict)
    layer_metrics: dict[str, list[float]] = field(default_factory=dict)
    """Each metric has one value for each block."""
    curves: dict[str, dict[str, dict[int, float]]] = field(default_factory=dict)
    """The values are keyed by measure, prompt and position."""
    comparisons: list[Comparison] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)
    """These are the check's own JSON keys."""
    attachments: dict[str, Any] = field(default_factory=dict)
    """Each is kept in the result's folder, as a JSON file of that name."""
    arrays: dict[str, dict[str, Array]] = field(default_factory=dict)
    """Each is kept in the result's folder, as a safetensors file of that name."""
    outputs: list[Path] = field(default_factory=list)

    @property
    def exit_code(self) -> int:
        """Returns the verdict's exit code, unless `--strict` or `--allow inconclusive` changes it."""
        return int(self.details.get("exit_code", EXIT_CODES[self.verdict]))

    def as_dict(self) -> dict[str, Any]:
        """Returns the result's JSON keys. It leaves out the comparisons, which number thousands."""
        judged = {
            "verdict": self.verdict,
            "findings": [asdict(found) for found in self.findings],
            "warnings": [asdict(found) for found in self.warnings],
            "not_checked": self.not_checked,
            **({"inconclusive_because": self.inconclusive_because} if self.inconclusive_because else {}),
        }
        return {
            "headline": self.headline,
            **(judged if self.verdict else {}),
            **({} if self.overview is None else {"overview": self.overview}),
            "summary": self.summary,
            "metrics": self.metrics,
            "layer_metrics": self.layer_metrics,
            **self.details,
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "CheckResult":
        details = dict(stored)
        plain = ("headline", "verdict", "not_checked", "summary", "metrics", "layer_metrics")
        later = ("overview", "inconclusive_because")
        return cls(
            **{key: details.pop(key) for key in plain + later if key in details},
            findings=[Finding(**found) for found in details.pop("findings", ())],
            warnings=[Finding(**found) for found in details.pop("warnings", ())],
            table=[tuple(row) for row in details.pop("table", ())],
            details=details,
        )


def verdict_of(findings: Iterable[Finding], complete: bool) -> Verdict:
    return "fail" if any(findings) else "pass" if complete else "inconclusive"


def worst_by_layer(values: Iterable[tuple[str, float]]) -> list[float]:
    """Returns the largest value among each block's taps, or NaN for none, up to the last block that has one."""
    worst: dict[int, float] = {}
    for tap, value in values:
        if (layer := layer_of(tap)) is not None:
            worst[layer] = max(value, worst.get(layer, 0.0))
    return [worst.get(layer, float("nan")) for layer in range(max(worst, default=-1) + 1)]
