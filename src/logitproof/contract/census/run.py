"""The `census` check: makes each architecture's pair, verifies it against transformers, and scores the verdicts."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import transformers

from logitproof.contract.census.differences import DIFFERENCES, SLIGHT_DIFFERENCES
from logitproof.contract.census.entries import TYPES, CensusEntry, FileVerdict, file_of
from logitproof.contract.census.page import page, totals
from logitproof.contract.pairs.converter import convertible_architectures, source_package
from logitproof.contract.verifying import verified_on_general_path
from logitproof.contract.workers import worker_pool
from logitproof.engines.cores import usable_cores
from logitproof.errors import InputError, LogitproofError, suggestion
from logitproof.evidence.identity import identify_code, identify_environment, identify_shipped_settings
from logitproof.formats.files import replacing, require_writable, sha256_text
from logitproof.formats.thresholds import threshold
from logitproof.progress import progress_bar
from logitproof.results.result import CheckResult


def shared_architectures() -> list[str]:
    return sorted(set(convertible_architectures(source_package())) & set(dir(transformers)))


def census(wanted: list[str] | None, folder: Path, table: Path) -> CheckResult:
    """Keeps the pairs and outcomes that an earlier run of the same code left in the folder."""
    shared = shared_architectures()
    names = sorted(set(shared if wanted == ["all"] else wanted or shared))
    if strangers := set(names) - set(shared):
        stranger = min(strangers)
        raise InputError(f"the converter and transformers do not share {stranger!r}{suggestion(stranger, shared)}")
    require_writable(table)
    folder.mkdir(parents=True, exist_ok=True)
    code = sha256_text(identify_code("contract").sha256 + identify_environment().sha256 + identify_shipped_settings())
    # The converter takes seconds to start, so each worker gets one share of the names.
    shares = [names[first :: usable_cores()] for first in range(min(usable_cores(), len(names)))]
    entries = []
    with worker_pool(len(names)) as pool, progress_bar("Taking the census", len(names)) as advance:
        list(pool.map(partial(_write_pairs, folder), shares))
        for entry in pool.map(partial(judged, folder, code), names):
            entries.append(entry)
            advance(1)
    with replacing(table) as scratch:
        scratch.write_text(page(entries), encoding="utf-8")
    return scored(entries)


def judged(folder: Path, code: str, architecture: str) -> CensusEntry:
    """Verifies each of the pair's files, unless this code has done so."""
    entry, source = CensusEntry.read(folder, architecture), folder / architecture
    assert entry
    if entry.code != code and not entry.not_made:
        outcomes = {type_name: _outcome(file_of(source, type_name), source) for type_name in TYPES}
        entry = entry.model_copy(update={"code": code, "outcomes": outcomes})
        entry.write(folder)
    return entry


def scored(entries: Sequence[CensusEntry]) -> CheckResult:
    """Passes if just the known differences are found, each in every type, and if few pairs are left open."""
    counts, problems = Counter(entry.standing for entry in entries), []
    for entry in entries:
        is_known = entry.architecture in DIFFERENCES
        for type_name, outcome in entry.outcomes.items():
            place = f"{entry.architecture} as {type_name}"
            if outcome.verdict == "crashed":
                problems.append(f"crashed: {place}: {outcome.reason}")
            elif outcome.verdict == "fail" and not is_known and entry.architecture not in SLIGHT_DIFFERENCES:
                problems.append(f"unexplained: {place}: {outcome.findings[0].detail}")
            elif outcome.verdict == "pass" and is_known and not outcome.warnings:
                problems.append(f"missed: {place}: {DIFFERENCES[entry.architecture]}")
    pairs = counts.total() - counts["no pair"]
    if counts["inconclusive"] > threshold("contract.most_inconclusive_in_census") * pairs:
        problems.append(f"too often inconclusive: {counts['inconclusive']} of {pairs} pairs")
    if not pairs:
        problems.append("no pair could be made")
    return CheckResult(
        headline=f"census: {'fail' if problems else 'pass'}; {totals(entries)}",
        verdict="fail" if problems else "pass",
        summary=problems,
        metrics={"pairs": pairs, **{each: counts[each] for each in ("agrees", "differs", "inconclusive")}},
        attachments={"entries": [entry.model_dump() for entry in entries]},
    )


def _write_pairs(folder: Path, architectures: Sequence[str]) -> None:
    # Only the workers need PyTorch.
    from logitproof.contract.census.generation import write_pairs

    write_pairs(folder, architectures)


def _outcome(path: Path, source: Path) -> FileVerdict:
    try:
        result = verified_on_general_path(path, source)
    except LogitproofError as error:
        return FileVerdict(verdict="refused", reason=str(error).replace(f"{source.parent}/", ""))
    # A fault of ours on one architecture fails the check, but must not stop the others.
    except Exception as error:
        return FileVerdict(verdict="crashed", reason=f"{type(error).__name__}: {error}")
    assert result.verdict
    warnings = [each for each in result.warnings if each.tap]
    return FileVerdict(
        verdict=result.verdict, findings=result.findings, warnings=warnings, reason=result.inconclusive_because
    )
