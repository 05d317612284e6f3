"""Sorts the files that were found into distinct models and skips, and compares their sweeps."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from logitproof.errors import InputError, LogitproofError, UnsupportedError
from logitproof.formats.gguf_reader import read_gguf
from logitproof.formats.hashes import content_hash
from logitproof.model.model import model_from_gguf
from logitproof.model.stores import Found, side_file_problem
from logitproof.progress import progress_bar
from logitproof.results.measures import MEASURE_NAMES, measure_of
from logitproof.results.result import CheckResult


@dataclass
class Member:
    name: str
    path: Path
    reason: str | None = None
    """Why it was not swept."""
    aliases: list[str] = field(default_factory=list)
    run_id: str | None = None
    result: CheckResult | None = None


def distinct_models(found: Sequence[Found]) -> list[Member]:
    """Fine-tunes share their size and their first megabytes, so only the whole content can merge two files."""
    members: dict[object, Member] = {}
    with progress_bar("Reading models", len(found)) as advance:
        for each in found:
            content, reason = ((), each.problem) if each.problem else _content(each.path)
            member = Member(each.name, each.path, reason)
            first = members.setdefault(content or each, member)
            if each.name not in (first.name, *first.aliases):
                first.aliases.append(each.name)
            advance(1)
    return list(members.values())


def _content(path: Path) -> tuple[tuple[str, ...], str | None]:
    """Returns the hash of each shard, or else why the file cannot be run."""
    try:
        if not path.is_file():
            raise InputError(f"{path}: no such file")
        file = read_gguf(path)
        if problem := side_file_problem(file.metadata):
            return (), problem
        return tuple(map(content_hash, model_from_gguf(file).files)), None
    except UnsupportedError as error:
        return (), f"unsupported: {error}"
    except (LogitproofError, OSError) as error:
        return (), f"unreadable: {error}"


def compare_members(members: Sequence[Member]) -> CheckResult:
    models = [_described(member) for member in members]
    swept = [each for each in models if each["status"] == "swept"]
    rows = [
        (
            each["name"],
            str(each["layers"]),
            *(f"{each[end]['name']} ({each[end][measure]:.3g})" for end in ("most", "least")),
            f"{each[f'median_{measure}']:.3g}",
            each["run_id"][:8],
        )
        for each, measure in ((each, measure_of(each["most"])) for each in swept)
    ]
    others = {each["name"]: measure_of(each["most"]) for each in swept if measure_of(each["most"]) != "kl"}
    return CheckResult(
        headline=f"swept {len(swept)} of {len(models)} models",
        table=[("model", "blocks", "matters most (KL)", "least", "median KL", "run"), *rows] if rows else [],
        summary=[
            *(f"The figures of {name} give the {MEASURE_NAMES[key]}, and not the KL." for name, key in others.items()),
            *(f"{each['name']} is also {', '.join(each['aliases'])}." for each in models if each["aliases"]),
            *(f"Skipped {each['name']}. {each['reason']}" for each in models if each["reason"]),
        ],
        metrics={"swept": len(swept), "skipped": len(models) - len(swept)},
        details={"models": models},
    )


def _described(member: Member) -> dict[str, Any]:
    facts = {"name": member.name, "status": "skipped", "reason": member.reason, "aliases": member.aliases}
    if member.result is None:
        return facts
    rows = member.result.details["components"]
    measures = [measure for measure in MEASURE_NAMES if measure in rows[0]]
    ranked = sorted(rows, key=lambda row: abs(row[measures[0]]))
    # The coarsest kind that was swept.
    kind, by_layer = next(iter(member.result.layer_metrics.items()), (None, []))
    return facts | {
        "status": "swept",
        "run_id": member.run_id,
        "layers": len(by_layer),
        "most": {key: ranked[-1][key] for key in ("name", *measures)},
        "least": {key: ranked[0][key] for key in ("name", *measures)},
        **{f"median_{measure}": statistics.median(row[measure] for row in rows) for measure in measures},
        "measure": kind,
        "by_layer": by_layer,
    }
