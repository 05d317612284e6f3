"""Sums up how an engine did on each model of a kit."""

import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from logitproof.conformance.kit import KitModel
from logitproof.results.findings import Finding
from logitproof.results.result import CheckResult, Verdict, verdict_of

ModelVerdict = Verdict | Literal["unsupported"]

_GRAVEST_FIRST: tuple[ModelVerdict, ...] = ("fail", "inconclusive", "pass", "unsupported")
_WIDEST_NOTE = 80


@dataclass(frozen=True)
class FileOutcome:
    type: str
    verdict: ModelVerdict
    findings: list[Finding] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)
    reason: str | None = None
    """This says why the engine refused the file, why it could not be judged, or what a pass does not cover."""


@dataclass(frozen=True)
class ModelOutcome:
    model: KitModel
    files: list[FileOutcome]

    @property
    def gravest(self) -> FileOutcome:
        """Returns the file that decides the model's verdict."""
        return min(self.files, key=lambda each: (_GRAVEST_FIRST.index(each.verdict), not each.reason))

    @property
    def note(self) -> str:
        found = (each.cause + (f" at {each.tap}" if each.tap else "") for each in self.gravest.findings)
        return "; ".join(found) or textwrap.shorten(self.gravest.reason or "", _WIDEST_NOTE, placeholder="...")

    def as_dict(self) -> dict[str, Any]:
        gravest = asdict(self.gravest)
        return {
            **self.model.model_dump(exclude={"sha256"}),
            **{key: gravest[key] for key in ("verdict", "findings", "warnings")},
            **({"unsupported": gravest["reason"]} if gravest["verdict"] == "unsupported" else {}),
            "files": [asdict(each) for each in self.files],
        }


def conformance_result(engine: str, types: Sequence[str], outcomes: Sequence[ModelOutcome]) -> CheckResult:
    counts = Counter(each.gravest.verdict for each in outcomes)
    findings = [
        replace(found, detail=f"On {each.model.name} as {each.gravest.type}: {found.detail}")
        for each in outcomes
        for found in each.gravest.findings
    ]
    verdict = verdict_of(findings, complete=counts["pass"] > 0 and not counts["inconclusive"])
    table = [("model", *types, "")]
    for each in outcomes:
        verdicts = {file.type: str(file.verdict) for file in each.files}
        table.append((each.model.name, *(verdicts.get(name, "-") for name in types), each.note))
    tally = ", ".join(f"{counts[name]} {name}" for name in ("pass", "fail", "inconclusive", "unsupported"))
    reasons = [f"{each.model.name}: {each.gravest.reason}" for each in outcomes if each.gravest.reason]
    return CheckResult(
        headline=f"{engine}: {verdict}; of {len(outcomes)} {'model' if len(outcomes) == 1 else 'models'}, {tally}",
        verdict=verdict,
        findings=findings,
        not_checked=reasons,
        table=table,
        overview=[],
        inconclusive_because=_why_inconclusive(outcomes) if verdict == "inconclusive" else None,
        metrics={name: counts[name] for name in _GRAVEST_FIRST},
        details={"engine": engine, "models": [each.as_dict() for each in outcomes]},
    )


def _why_inconclusive(outcomes: Sequence[ModelOutcome]) -> str:
    for each in outcomes:
        if each.gravest.verdict == "inconclusive":
            return f"{each.model.name} as {each.gravest.type}: {each.gravest.reason}"
    return "Anything at all: the engine refused every model. With --type, it gets them in another form."
