"""What changed between two results, and what held: settings, verdicts, values and ranks."""

import math
from typing import Any

from logitproof.evidence.identity import content_of
from logitproof.evidence.manifest import Manifest
from logitproof.formats.thresholds import threshold
from logitproof.results.findings import Finding
from logitproof.results.measures import SIGNED_MEASURE
from logitproof.results.result import CheckResult

_OF_THE_MACHINE = ("peak_memory_bytes", "waves", "resumed_share")
_LISTED_COMPONENTS = 30

Stored = tuple[Manifest, CheckResult]


def changes(before: Stored, after: Stored) -> CheckResult:
    facts = [_facts(*each) for each in (before, after)]
    values: list[dict[str, Any]] = [
        {
            "name": name,
            "before": (old := facts[0].get(name)),
            "after": (new := facts[1].get(name)),
            "held": _same(old, new),
        }
        for name in facts[0] | facts[1]
    ]
    components = _components(before[1], after[1], measure := _shared_measure(before[1], after[1]))
    table = [("", "before", "after", "")]
    table += [(each["name"], _shown(each["before"]), _shown(each["after"]), _word(each["held"])) for each in values]
    summary = []
    if components:
        table += [("",) * 4, ("component", "effect and rank before", "after", "")]
        for each in components[:_LISTED_COMPONENTS]:
            sides = [
                f"{_shown(each[f'{measure}_{side}'])}  #{each[f'rank_{side}'] or '-'}" for side in ("before", "after")
            ]
            table.append((each["name"], *sides, f"value {_word(each['value_held'])}, rank {_word(each['rank_held'])}"))  # type: ignore[arg-type]
        held = [sum(each[f"{what}_held"] for each in components) for what in ("value", "rank")]
        summary.append(f"Of {len(components)} components, {held[0]} kept their effect and {held[1]} their rank.")
    changed = sum(not each["held"] for each in values) + sum(not each["value_held"] for each in components)
    return CheckResult(
        headline=f"{changed} of {len(values) + len(components)} values changed",
        table=list(table),
        summary=summary,
        details={"values": values, "ranks": components},
    )


def _facts(manifest: Manifest, result: CheckResult) -> dict[str, Any]:
    judged = {"verdict": result.verdict, "findings": _listed(result.findings), "warnings": _listed(result.warnings)}
    return {
        **(judged if result.verdict else {}),
        **{f"verdict of {check['id']}": check["standing"] for check in result.details.get("checks", ())},
        **_of_a_kit(result),
        "code": manifest.code.sha256[:12],
        "environment": manifest.environment.sha256[:12],
        **{f"{role} content": content_of(files)[:12] for role, files in manifest.inputs.items()},
        **({"output content": content_of(manifest.outputs)[:12]} if manifest.outputs else {}),
        **{key: value for key, value in manifest.settings.items() if value is not None},
        **{key: value for key, value in result.metrics.items() if key not in _OF_THE_MACHINE},
    }


def _of_a_kit(result: CheckResult) -> dict[str, str]:
    """Returns the engine of a `conform` run, and what became of each file that it was given."""
    if "engine" not in result.details:
        return {}
    facts = {"engine": result.details["engine"]}
    for model in result.details["models"]:
        for file in model["files"]:
            causes = ", ".join(each["cause"] for each in file["findings"])
            facts[f"{model['name']} as {file['type']}"] = f"fail: {causes}" if causes else file["verdict"]
    return facts


def _listed(findings: list[Finding]) -> str:
    described = (f"{each.blame}: {each.cause}" + (f" at {each.tap}" if each.tap else "") for each in findings)
    return "; ".join(described) or "none"


def _shared_measure(*results: CheckResult) -> str:
    """Two sweeps on a task are compared by their signed effects, and any others by their KL."""
    return SIGNED_MEASURE if all(each.details.get("measure") == SIGNED_MEASURE for each in results) else "kl"


def _components(before: CheckResult, after: CheckResult, measure: str) -> list[dict[str, Any]]:
    """Compares each component's effect and rank. The one that ranks highest in either result comes first."""
    old, new = _ranked(before, measure), _ranked(after, measure)
    rows = []
    for name in old | new:
        row: dict[str, Any] = {"name": name}
        for key in ("kl", measure, "rank"):
            row[f"{key}_before"], row[f"{key}_after"] = old.get(name, {}).get(key), new.get(name, {}).get(key)
        row["value_held"] = _same(row[f"{measure}_before"], row[f"{measure}_after"])
        row["rank_held"] = row["rank_before"] == row["rank_after"]
        rows.append(row)
    return sorted(rows, key=lambda row: min(filter(None, (row["rank_before"], row["rank_after"]))))


def _ranked(result: CheckResult, measure: str) -> dict[str, dict[str, Any]]:
    """Returns the rows of the measured components by name, each with its rank."""
    # An encoder's cosine distance stands in for the KL that it does not have.
    rows = [{"kl": row.get("cosine_distance")} | row for row in result.details.get("components", ())]
    measured = sorted((row for row in rows if row.get("exact", True)), key=lambda row: -abs(row[measure]))
    return {row["name"]: row | {"rank": rank} for rank, row in enumerate(measured, 1)}


def _same(old: Any, new: Any) -> bool:
    if isinstance(old, float) and isinstance(new, float):
        return math.isclose(old, new, rel_tol=threshold("changes.relative"), abs_tol=threshold("changes.absolute"))
    return bool(old == new)


def _shown(value: Any) -> str:
    return "-" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)[:60]


def _word(held: bool) -> str:
    return "held" if held else "changed"
