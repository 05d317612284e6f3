"""Verifies a file, mends what its source can mend, and verifies the result, until nothing more can be done."""

import shutil
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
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
from logitproof.model.dialects import as_text_model
from logitproof.model.generic_family import NO_EXTENT
from logitproof.model.loadability import Departure, TensorDeparture, departures
from logitproof.model.opening import open_subject
from logitproof.model.subject import GenericSubject, Subject
from logitproof.publish.repair.ancestry import sign_of_training
from logitproof.publish.repair.keys import (
    DECLARED_CAUSES,
    KeyEdits,
    declared_edits,
    described,
    loading_edits,
    setting_edits,
)
from logitproof.publish.repair.original import Original, original_of, prediction_blocks_of
from logitproof.publish.repair.tensors import WRONG_TYPE, TensorEdit, TensorMender, header_after
from logitproof.publish.repair.unchanged import require_rest_unchanged
from logitproof.publish.settings import RepairSettings
from logitproof.results.findings import FileFault, Finding
from logitproof.results.result import CheckResult
from logitproof.verify.conclusion import conclude
from logitproof.verify.inputs import comparable
from logitproof.verify.legs import Legs
from logitproof.verify.settings import VerifySettings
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
    changes, seen = _Changes(), dict[str, None]()
    with replacing(out, [*given.files, *source.files]) as scratch, Quantizer() as quantizer:
        legs, notes = _judged(subject)
        for number in range(_MOST_ROUNDS):
            faults = _to_mend(legs, settings.keep)
            if sign := sign_of_training(legs.file, faults):
                raise InputError(
                    f"{source.path} is another model than {given.path}, which may be its fine-tune: {sign}. Give the "
                    "source that the file was made from, or leave the weights alone with --keep unknown,tensor_corrupt"
                )
            plan = _plan(subject, legs, seen, quantizer, settings) if faults else None
            seen |= dict.fromkeys(each.finding.cause for each in faults)
            if not (plan and plan.descriptions):
                break
            _write(plan, changes, given.files, path := scratch.with_name(f"{number}-{scratch.name[:40]}"))
            path.replace(scratch)
            subject = open_subject(subject.name, scratch, source.path, "malformed")
            legs, notes = _judged(subject)
        if not changes.descriptions:
            _copy(given.files, scratch)
        require_rest_unchanged(given.path, scratch, {*changes.keys, *_keys_of_shards(given.path)}, changes.tensors)
    result = conclude(legs, subject.model.extent, notes, allow=settings.keep)
    still = {each.finding.cause for each in _to_mend(legs, settings.keep)}
    repaired = [cause for cause in seen if cause not in still]
    return _reported(result, repaired, changes.descriptions, subject, settings)


@dataclass(frozen=True)
class _Plan:
    """One round's changes to `file`, under the names that it has on disk."""

    file: GGUFFile
    keys: KeyEdits
    tensors: dict[str, PendingTensor | None]
    descriptions: list[str]


@dataclass
class _Changes:
    """What all rounds so far have changed."""

    descriptions: list[str] = field(default_factory=list)
    keys: set[str] = field(default_factory=set)
    tensors: set[str] = field(default_factory=set)


def _judged(subject: Subject | GenericSubject) -> tuple[Legs, list[str]]:
    """Verifies the file. Without a native reference, only llama.cpp can show that it agrees with a checkpoint."""
    engine = "none" if isinstance(subject, Subject) or (subject.source and subject.source.gguf) else "llamacpp"
    backend: BackendSettings = TypeAdapter(BackendSettings).validate_python(read_conf("backend", engine))
    return run_legs(subject, backend, VerifySettings())


def _to_mend(legs: Legs, keep: Collection[str]) -> list[FileFault]:
    """Returns the file's faults. A warning may be the publisher's choice, so only a wrong context length counts."""
    return [
        fault
        for fault in (*legs.file.faults, *legs.engine.faults)
        if fault.finding.blame == "file" and fault.finding.cause not in keep
        if not fault.warning or fault.finding.cause == "context_length"
    ]


def _plan(
    subject: Subject | GenericSubject,
    legs: Legs,
    tried: Collection[str],
    quantizer: Quantizer,
    settings: RepairSettings,
) -> _Plan | None:
    """Returns None if the source is not this file's. `tried` holds the causes that earlier rounds worked on."""
    faults, keep = _to_mend(legs, settings.keep), settings.keep
    file, causes = as_text_model(read_gguf(subject.model.path)), {each.finding.cause for each in faults}
    # A file may rightly leave out the embedding's padding, but not the positions that its context lost.
    is_cut = isinstance(subject, Subject) and "context_length" not in causes
    source = comparable(subject)[0].source if is_cut else subject.source
    assert source
    original, imatrix = original_of(source, file), settings.imatrix and user_path(settings.imatrix)
    importance = fitted_to(file, read_importance(imatrix), imatrix) if imatrix else {}
    mender = TensorMender(file, original, quantizer, importance)
    if original.tensors and not _is_same_model(file, original, mender.absent_or_misshapen(), source.extent.layers):
        return None
    obstacles = _obstacles(subject, tried) if "metadata" in causes else []

    by_tensor: dict[str, list[str]] = defaultdict(list)
    for fault in faults:
        for name in fault.tensors:
            by_tensor[name].append(fault.finding.cause)
    of_settings = bool(original.tensors) and any(
        not x.tensors and x.finding.cause not in DECLARED_CAUSES for x in faults
    )
    if of_settings or "context_length" in causes:
        by_tensor |= {name: [] for name in mender.absent_or_misshapen() if name not in original.tables}
    by_tensor |= {each.name: [WRONG_TYPE] for each in obstacles if isinstance(each, TensorDeparture)}
    kept = {name for fault in legs.file.faults if fault.finding.cause in keep for name in fault.tensors}
    by_tensor = {name: own for name, own in by_tensor.items() if original.tensors and name not in kept}
    tensor_edits = list(mender.edits(by_tensor, with_tables=of_settings and "rope_scaling" not in keep))

    keys = loading_edits(file, original, obstacles) if "metadata" in causes else {}
    keys |= declared_edits(file, original, causes, tried, keep)
    if of_settings:
        # Where nothing tells why llama.cpp still refuses the file, it gets every setting as our converter writes it.
        takes_all = "metadata" in causes and "metadata" in tried and not (obstacles or keep)
        repaired = header_after(file.edited(keys), tensor_edits)
        keys |= setting_edits(file, original, repaired, keep, takes_all=takes_all)
    return _on_disk(file, keys, tensor_edits)


def _obstacles(subject: Subject | GenericSubject, tried: Collection[str]) -> list[Departure]:
    """Returns what may keep llama.cpp from loading the file. The doubtful ones wait while there are certain ones."""
    if subject.model.extent == NO_EXTENT:
        return []
    found = departures(subject.model, subject.source.gguf if subject.source else None)
    fatal = [each for each in found if each.is_fatal]
    return fatal if fatal and "metadata" not in tried else found


def _is_same_model(file: GGUFFile, original: Original, absent: Collection[str], layers: int) -> bool:
    """A file that contradicts itself was never compared with its source, and must not be turned into it."""
    ours, theirs = ({layer_of(name) for name in names} - {None} for names in (file.tensors, original.tensors))
    architecture = original.fields.get(ARCHITECTURE, file.fields[ARCHITECTURE]).value
    # Either side may lack the blocks that predict further tokens.
    has_its_blocks = set(range(layers)) <= ours and (ours <= theirs or len(ours) == layers + prediction_blocks_of(file))
    return architecture == file.architecture and has_its_blocks and 2 * len(absent) < len(original.tensors)


def _on_disk(model: GGUFFile, keys: KeyEdits, tensor_edits: Sequence[TensorEdit]) -> _Plan:
    """Takes edits under llama.cpp's names. A file in Ollama's dialect has others, and keeps them."""
    file, stored = read_gguf(model.paths[0]), model.tensors | model.media_tensors
    ours, theirs = (f"{each.architecture}." for each in (model, file))
    keys = {theirs + key.removeprefix(ours) if key.startswith(ours) else key: value for key, value in keys.items()}
    keys = {key: value for key, value in keys.items() if value != file.fields.get(key)}
    descriptions = described(file, keys) + [each.description for each in tensor_edits]
    tensors: dict[str, PendingTensor | None] = {}
    if interleaved := [each for each in file.tensors.values() if each.converted_from]:
        tensors |= {each.name: PendingTensor.copy_of(each.name, each) for each in interleaved}
        old, new = interleaved[0].converted_from, interleaved[0].type
        descriptions.append(f"Stored {len(interleaved)} tensors of {old} as {new}, with the same values.")
    for edit in tensor_edits:
        name = stored[edit.name].name if edit.name in stored else edit.name
        tensors[name] = edit.tensor and replace(edit.tensor, name=name)
    return _Plan(file, keys, tensors, descriptions)


def _write(plan: _Plan, changes: _Changes, inputs: Sequence[Path], path: Path) -> None:
    """Writes the file with the plan's changes, and adds those to `changes`."""
    changes.descriptions += plan.descriptions
    record = {CHANGES_KEY: typed(changes.descriptions), INPUT_KEY: typed([content_hash(each) for each in inputs])}
    changes.keys |= {*plan.keys, *record}
    changes.tensors |= plan.tensors.keys()
    tensors = {name: PendingTensor.copy_of(name, each) for name, each in plan.file.tensors.items()} | plan.tensors
    write_gguf(path, rewritable(plan.file.edited(plan.keys).fields) | record, list(filter(None, tensors.values())))


def _keys_of_shards(path: Path) -> set[str]:
    """Returns the keys that a file loses when its shards are joined."""
    fields = read_gguf(path).fields
    return fields.keys() - rewritable(fields).keys()


def _copy(files: Sequence[Path], path: Path) -> None:
    """Copies a model to one file, and joins its shards if it has several."""
    if len(files) == 1:
        shutil.copyfile(files[0], path)
    else:
        file = read_gguf(files[0])
        write_gguf(path, rewritable(file.fields), list(starmap(PendingTensor.copy_of, file.tensors.items())))


def _reported(
    result: CheckResult,
    repaired: list[str],
    changes: list[str],
    subject: Subject | GenericSubject,
    settings: RepairSettings,
) -> CheckResult:
    reasons = {each.cause: _why_left(each, subject) for each in result.findings}
    reasons |= {each.cause: "--keep names it." for each in result.warnings if each.cause in settings.keep}
    parts = [f"repaired {', '.join(repaired) or 'nothing'}"]
    if reasons:
        parts.append(f"left {', '.join(reasons)}")
    overview = [f"Left {cause}: {reason}" for cause, reason in reasons.items()] + changes[:_LISTED_CHANGES]
    if len(changes) > _LISTED_CHANGES:
        overview.append(f"There are {len(changes) - _LISTED_CHANGES} more changes; --json has all.")
    if not changes:
        overview.append("Nothing was changed, so the new file is a copy.")
    return replace(
        result,
        headline="; ".join([*parts, f"file: {result.details['legs']['file']}"]),
        overview=overview + _without_allow(result.overview or []),
        summary=overview + _without_allow(result.summary),
        metrics=result.metrics | {"changes": len(changes)},
        details=result.details | {"repaired": repaired, "left": list(reasons), "reasons": reasons, "changes": changes},
        outputs=[user_path(settings.out)],
    )


def _without_allow(lines: list[str]) -> list[str]:
    """Leaves out the note of `verify` about --allow, which `repair` has given the causes of --keep."""
    return [line for line in lines if not line.startswith("--allow ")]


def _why_left(found: Finding, subject: Subject | GenericSubject) -> str:
    if found.blame == "engine":
        return "it is a limit of llama.cpp, which no file can mend."
    is_unknown = isinstance(subject, GenericSubject) and not isinstance(subject.obstacle, MalformedGGUF)
    if is_unknown and subject.source and not subject.source.gguf:
        return "logitproof cannot convert this family. Give a GGUF of the model as the source."
    return "no key or tensor of this source mends it. Follow its own remedy, or check that the source is this file's."
