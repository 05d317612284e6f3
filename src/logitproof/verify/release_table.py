"""Sums up the verdicts on the files of a release."""

import textwrap
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from logitproof import __version__
from logitproof.formats.sizes import readable_size
from logitproof.model.releases import MODEL, Description
from logitproof.results.findings import Finding
from logitproof.results.result import EXIT_CODES, CheckResult, Verdict

_GRAVEST_FIRST: tuple[Verdict, ...] = ("fail", "inconclusive", "pass")
_WIDEST_NOTE = 60


@dataclass(frozen=True)
class ReleaseRow:
    name: str
    description: Description
    result: CheckResult | None = None
    """Only a model has one."""
    run_id: str | None = None

    def as_dict(self) -> dict[str, Any]:
        result, about = self.result or CheckResult(), self.description
        return {
            **{"name": self.name, "kind": about.kind, "type": about.type, "bytes": about.bytes},
            "verdict": result.verdict,
            "findings": [asdict(each) for each in result.findings],
            "warnings": [asdict(each) for each in result.warnings],
            "inconclusive_because": result.inconclusive_because,
            "not_checked": result.not_checked,
            "legs": result.details.get("legs", {}),
            "metrics": result.metrics,
            "run_id": self.run_id,
        }


def release_result(files: Sequence[ReleaseRow], source: str | None, *, headers_only: bool) -> CheckResult:
    """Gives the release the gravest verdict and exit code of its models. There must be at least one."""
    results = {each.name: each.result for each in files if each.result}
    counts, codes = Counter(each.verdict for each in results.values()), {each.exit_code for each in results.values()}
    verdict = next(each for each in _GRAVEST_FIRST if counts[each])
    tally = ", ".join(f"{counts[each]} {each}" for each in _GRAVEST_FIRST[::-1] if counts[each])
    reasons = _with_owners(results, lambda each: list(filter(None, [each.inconclusive_because])))
    # The table has the figures of each file's quality.
    remarks = _with_owners(results, lambda each: [x for x in each.overview or () if not x.startswith("Quality:")])
    unchecked = "; weights: not checked" if headers_only else "" if source else "; files: not compared with a source"
    return CheckResult(
        headline=f"{verdict}; of {len(results)} {MODEL}{'' if len(results) == 1 else 's'}, {tally}{unchecked}",
        verdict=verdict,
        findings=_once_each(results, lambda each: each.findings),
        warnings=_once_each(results, lambda each: each.warnings),
        not_checked=_with_owners(results, lambda each: each.not_checked),
        inconclusive_because=" ".join(reasons) if verdict == "inconclusive" else None,
        table=_table(files),
        summary=[_what_was_checked(list(results.values()), source, headers_only=headers_only)],
        overview=remarks if verdict == "inconclusive" else [*(f"Not checked. {each}" for each in reasons), *remarks],
        metrics={each: counts[each] for each in _GRAVEST_FIRST},
        details={
            "files": [each.as_dict() for each in files],
            "release": True,
            "exit_code": next(EXIT_CODES[each] for each in _GRAVEST_FIRST if EXIT_CODES[each] in codes),
        },
    )


def _owners(names: Sequence[str], count: int) -> str:
    return f"In all {count} models" if len(names) == count > 1 else f"In {', '.join(names)}"


def _with_owners(results: dict[str, CheckResult], notes_of: Callable[[CheckResult], list[str]]) -> list[str]:
    owners: dict[str, list[str]] = {}
    for name, result in results.items():
        for note in dict.fromkeys(notes_of(result)):
            owners.setdefault(note, []).append(name)
    return [f"{_owners(names, len(results))}: {note}" for note, names in owners.items()]


def _once_each(results: dict[str, CheckResult], findings_of: Callable[[CheckResult], list[Finding]]) -> list[Finding]:
    """Merges the findings that differ only in their figures, as one fault's do under several roundings."""
    groups: dict[object, dict[str, Finding]] = {}
    for name, result in results.items():
        seen = Counter[object]()
        for found in findings_of(result):
            seen[fault := (found.blame, found.cause, found.tap, found.remedy)] += 1
            groups.setdefault((fault, seen[fault]), {})[name] = found
    merged = []
    for group in sorted(groups.values(), key=lambda each: -len(each)):
        name, first = next(iter(group.items()))
        example = "" if all(each.detail == first.detail for each in group.values()) else f", as for example in {name}"
        merged.append(replace(first, detail=f"{_owners(list(group), len(results))}{example}: {first.detail}"))
    return merged


def _table(files: Sequence[ReleaseRow]) -> list[tuple[str, ...]]:
    """Lists the models first, and leaves out a column that is empty throughout."""
    rows = [("File", "Type", "Size", "Verdict", "Mean KL", "Same top token", "Notes")]
    for file in sorted(files, key=lambda each: each.result is None):
        about, result = file.description, file.result or CheckResult()
        kl, same_top = (result.metrics.get(f"file.{key}") for key in ("mean_kl", "same_top_rate"))
        figures = "" if kl is None else f"{kl:.2g}", "" if same_top is None else f"{same_top:.1%}"
        note = _note(file.result) if file.result else f"not checked: {about.kind}"
        size = readable_size(about.bytes) if about.bytes else ""
        rows.append((file.name, about.type or "", size, result.verdict or "", *figures, note))
    return list(zip(*(column for column in zip(*rows, strict=True) if any(column[1:])), strict=True))


def _note(result: CheckResult) -> str:
    notes = [each.cause if each.blame == "file" else f"{each.cause} (engine)" for each in result.findings]
    if reason := result.inconclusive_because:
        is_expected = result.details.get("headers_only")
        notes.append(
            "weights not checked" if is_expected else textwrap.shorten(reason, _WIDEST_NOTE, placeholder="...")
        )
    return ", ".join(dict.fromkeys([*notes, *(f"{each.cause} (warning)" for each in result.warnings)]))


def _what_was_checked(results: Sequence[CheckResult], source: str | None, *, headers_only: bool) -> str:
    """Writes the line that a model card needs beneath the table."""
    against = f"against {source}" if source else "with no source to compare with"
    if headers_only:
        return f"logitproof {__version__} checked only the files' headers, {against}. The weights were not checked."
    judged = sum(each.details.get("legs", {}).get("engine") in ("pass", "fail") for each in results)
    which = "each" if judged == len(results) else f"{judged} of them"
    engine = f", and the engine's steps on {which}" if judged else ". No engine was judged"
    has_kl = any("file.mean_kl" in each.metrics for each in results)
    measured = " The KL is in nats, on a few short prompts; `logitproof quality` measures it on a long text."
    return f"logitproof {__version__} checked the files {against}{engine}.{measured if has_kl else ''}"
