"""Verifies a file, mends what its source can mend, and verifies the result, until nothing more can be done."""

import shutil
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import starmap
from pathlib import Path

from pydantic import TypeAdapter

from logitproof.engines.llamacpp.process import require_llamacpp
from logitproof.engines.llamacpp.quantizer import Quantizer
from logitproof.engines.registry import BackendSettings
from logitproof.errors import InputError
from logitproof.formats.conf import read_conf
from logitproof.formats.files import replacing
from logitproof.formats.gguf_cursor import MalformedGGUF
from logitproof.formats.gguf_reader import ARCHITECTURE, GGUFFile, read_gguf
from logitproof.formats.gguf_writer import PendingTensor, rewritable, typed, write_gguf
from logitproof.formats.hashes import content_hash
from logitproof.formats.importance import fitted_to, read_importance
from logitproof.graph.taps import layer_of
from logitproof.locations import user_path
from logitproof.model.opening import open_subject
from logitproof.model.subject import GenericSubject, Subject
from logitproof.publish.checks import RepairSettings
from logitproof.publish.repair.keys import DECLARED_CAUSES, declared_edits, described, edited, setting_edits
from logitproof.publish.repair.original import Original, original_of
from logitproof.publish.repair.tensors import TensorMender, header_after
from logitproof.results.findings import FileFault, Finding
from logitproof.results.result import CheckResult
from logitproof.verify.checks import VerifySettings
from logitproof.verify.conclusion import conclude
from logitproof.verify.inputs import comparable
from logitproof.verify.legs import Legs
from logitproof.verify.verify import run_legs

CHANGES_KEY, INPUT_KEY = "logitproof.repair.changes", "logitproof.repair.input_sha256"
# One fault can hide another: a file that contradicts itself shows nothing else.
_MOST_ROUNDS = 4
_LISTED_CHANGES = 12


def repair(subject: Subject | GenericSubject, settings: RepairSettings) -> CheckResult:
    if subject.source is None or subject.model.gguf is None:
        raise InputError("repair takes a GGUF file, and the source that it was made from")
    require_llamacpp("repair")
    given, source, out = subject.model, subject.source, user_path(settings.out)
    changes: list[str] = []
    seen: dict[str, None] = {}
    with replacing(out, [*given.files, *source.files]) as scratch, Quantizer() as quantizer:
        legs, notes = _judged(subject)
        for number in range(_MOST_ROUNDS):
            faults = [each for each in (*legs.file.faults, *legs.engine.faults) if _is_mendable(each)]
            plan = _plan(subject, faults, seen, quantizer, settings) if faults else None
            seen |= dict.fromkeys(each.finding.cause for each in faults)
            if not (plan and plan.changes):
                break
            changes += plan.changes
            _write(plan, changes, given.files, path := scratch.with_name(f"{number}-{scratch.name[:40]}"))
            path.replace(scratch)
            subject = open_subject(subject.name, scratch, source.path, "malformed")
            legs, notes = _judged(subject)
        if not changes:
            _copy(given.files, scratch)
    result = conclude(legs, subject.model.extent, notes)
    still = {each.finding.cause for each in (*legs.file.faults, *legs.engine.faults) if _is_mendable(each)}
    return _reported(result, [cause for cause in seen if cause not in still], changes, subject, out)


@dataclass(frozen=True)
class _Plan:
    header: GGUFFile
    tensors: list[PendingTensor]
    changes: list[str]


def _judged(subject: Subject | GenericSubject) -> tuple[Legs, list[str]]:
    """Without a reference, only llama.cpp can show that a file agrees with a checkpoint."""
    engine = "none" if isinstance(subject, Subject) or (subject.source and subject.source.gguf) else "llamacpp"
    backend: BackendSettings = TypeAdapter(BackendSettings).validate_python(read_conf("backend", engine))
    return run_legs(subject, backend, VerifySettings.model_validate(read_conf("check", "verify")))


def _is_mendable(fault: FileFault) -> bool:
    """Most warnings are of choices that a publisher may have made, but the source can give a context its length."""
    return fault.finding.blame == "file" and (not fault.warning or fault.finding.cause == "context_length")


def _plan(
    subject: Subject | GenericSubject,
    faults: Sequence[FileFault],
    tried: Collection[str],
    quantizer: Quantizer,
    settings: RepairSettings,
) -> _Plan | None:
    """None if the source is not this file's."""
    file, causes = read_gguf(subject.model.path), {each.finding.cause for each in faults}
    # A file may rightly leave out the embedding's padding, but not the positions that its context lost.
    is_cut = isinstance(subject, Subject) and "context_length" not in causes
    source = comparable(subject)[0].source if is_cut else subject.source
    assert source
    original, imatrix = original_of(source, file), settings.imatrix and user_path(settings.imatrix)
    importance = fitted_to(file, read_importance(imatrix), imatrix) if imatrix else {}
    mender = TensorMender(file, original, quantizer, importance)
    if original.tensors and not _is_same_model(file, original, mender.absent_or_misshapen()):
        return None

    by_tensor: dict[str, list[str]] = defaultdict(list)
    for fault in faults if original.tensors else ():
        for name in fault.tensors:
            by_tensor[name].append(fault.finding.cause)
    of_settings = bool(original.tensors) and any(
        not x.tensors and x.finding.cause not in DECLARED_CAUSES for x in faults
    )
    if of_settings or "context_length" in causes:
        by_tensor |= {name: [] for name in mender.absent_or_misshapen() if name not in original.tables}
    tensor_edits = list(mender.edits(by_tensor, of_settings))
    keys = declared_edits(file, original, causes, tried)
    if of_settings:
        keys |= setting_edits(file, original, header_after(edited(file, keys), tensor_edits))

    changes = described(file, keys) + [each.description for each in tensor_edits]
    if woven := [each for each in file.tensors.values() if each.converted_from]:
        changes.append(
            f"Stored {len(woven)} tensors of {woven[0].converted_from} as {woven[0].type}, with the same values."
        )
    tensors = {name: PendingTensor.copy_of(name, each) for name, each in file.tensors.items()}
    replaced = tensors | {each.name: each.tensor for each in tensor_edits}
    return _Plan(edited(file, keys), [each for each in replaced.values() if each], changes)


def _is_same_model(file: GGUFFile, original: Original, absent: Collection[str]) -> bool:
    """A file that contradicts itself was never compared with its source, and must not be turned into it."""
    ours, theirs = ({layer_of(name) for name in names} for names in (file.tensors, original.tensors))
    architecture = original.fields.get(ARCHITECTURE, file.fields[ARCHITECTURE]).value
    return architecture == file.metadata[ARCHITECTURE] and ours == theirs and 2 * len(absent) < len(original.tensors)


def _write(plan: _Plan, changes: list[str], inputs: Sequence[Path], path: Path) -> None:
    record = {CHANGES_KEY: typed(changes), INPUT_KEY: typed([content_hash(each) for each in inputs])}
    write_gguf(path, rewritable(plan.header.fields) | record, plan.tensors)


def _copy(files: Sequence[Path], path: Path) -> None:
    """Shards are joined, because one name was given."""
    if len(files) == 1:
        shutil.copyfile(files[0], path)
    else:
        file = read_gguf(files[0])
        write_gguf(path, rewritable(file.fields), list(starmap(PendingTensor.copy_of, file.tensors.items())))


def _reported(
    result: CheckResult, repaired: list[str], changes: list[str], subject: Subject | GenericSubject, out: Path
) -> CheckResult:
    reasons = {each.cause: _why_left(each, subject) for each in result.findings}
    parts = [f"repaired {', '.join(repaired) or 'nothing'}", *[f"left {', '.join(reasons)}"] * bool(reasons)]
    more = len(changes) - _LISTED_CHANGES
    overview = [
        *(f"Left {cause}: {reason}" for cause, reason in reasons.items()),
        *changes[:_LISTED_CHANGES],
        *[f"There are {more} more changes; --json has all."] * (more > 0),
        *["Nothing was changed, so the new file is a copy."] * (not changes),
    ]
    return replace(
        result,
        headline="; ".join([*parts, f"file: {result.details['legs']['file']}"]),
        overview=overview + (result.overview or []),
        summary=overview + result.summary,
        metrics=result.metrics | {"changes": len(changes)},
        details=result.details | {"repaired": repaired, "left": list(reasons), "reasons": reasons, "changes": changes},
        outputs=[out],
    )


def _why_left(found: Finding, subject: Subject | GenericSubject) -> str:
    if found.blame == "engine":
        return "it is a limit of llama.cpp, which no file can mend."
    if (
        isinstance(subject, GenericSubject)
        and not isinstance(subject.obstacle, MalformedGGUF)
        and subject.source
        and not subject.source.gguf
    ):
        return "logitproof cannot convert this family. Give a GGUF of the model as the source."
    return "no key or tensor of this source mends it. Check that the file was made from this source."
