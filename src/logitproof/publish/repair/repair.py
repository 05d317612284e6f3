"""Verifies a file, mends what its source can mend, and verifies the result, until nothing more can be done."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from itertools import starmap
from pathlib import Path

from pydantic import TypeAdapter

from logitproof.engines.llamacpp.process import require_llamacpp
from logitproof.engines.llamacpp.quantizer import Quantizer
from logitproof.engines.registry import BackendSettings
from logitproof.errors import InputError
from logitproof.formats.conf import read_conf
from logitproof.formats.files import replacing
from logitproof.formats.gguf_reader import read_gguf
from logitproof.formats.gguf_writer import PendingTensor, rewritable, typed, write_gguf
from logitproof.formats.hashes import content_hash
from logitproof.locations import user_path
from logitproof.model.opening import open_subject
from logitproof.model.subject import GenericSubject, Subject
from logitproof.publish.repair.ancestry import sign_of_training
from logitproof.publish.repair.plan import RoundPlan, plan_round, to_mend
from logitproof.publish.repair.stored_check import StoredCheck, is_refused
from logitproof.publish.repair.unchanged import require_rest_unchanged
from logitproof.publish.settings import RepairSettings
from logitproof.results.findings import FileFault, Finding
from logitproof.results.result import CheckResult
from logitproof.verify.conclusion import conclude
from logitproof.verify.inputs import require_verifiable
from logitproof.verify.legs import LegReport, Legs
from logitproof.verify.settings import VerifySettings
from logitproof.verify.verify import run_legs

CHANGES_KEY, INPUT_KEY = "logitproof.repair.changes", "logitproof.repair.input_sha256"
# One fault can hide another: a file that contradicts itself shows nothing else.
_MOST_ROUNDS = 6
_LISTED_CHANGES = 12


def repair(subject: Subject | GenericSubject, settings: RepairSettings) -> CheckResult:
    if subject.source is None or subject.model.gguf is None:
        raise InputError("repair takes a GGUF file, and the source that it was made from")
    require_llamacpp("repair")
    require_verifiable(subject, _backend(subject))
    given, source, out = subject.model, subject.source, user_path(settings.out)
    with replacing(out, [*given.files, *source.files]) as scratch, Quantizer() as quantizer:
        rounds = _Rounds(subject, scratch, quantizer, settings)
        legs, notes = rounds.run()
        if not rounds.descriptions:
            _copy(given.files, scratch)
        require_rest_unchanged(given.path, scratch, {*rounds.keys, *_keys_of_shards(given.path)}, rounds.tensors)
    result = conclude(legs, rounds.subject.model.extent, notes, allow=settings.keep)
    still = {each.finding.cause for each in to_mend([*legs.file.faults, *legs.engine.faults], settings.keep)}
    repaired = [cause for cause in rounds.causes if cause not in still]
    return _reported(result, repaired, rounds.descriptions, settings)


class _Rounds:
    """Mends a file step by step. Prompts are run only once the stored keys and tensors show nothing more to mend."""

    def __init__(
        self, subject: Subject | GenericSubject, scratch: Path, quantizer: Quantizer, settings: RepairSettings
    ) -> None:
        assert subject.source
        self.subject = subject
        """This is the file as the latest round left it."""
        self.descriptions, self.keys, self.tensors = list[str](), set[str](), set[str]()
        self._given, self._source, self._scratch = subject.model, subject.source, scratch
        self._quantizer, self._settings = quantizer, settings
        self._tried: dict[tuple[str, tuple[str, ...]], None] = {}
        self._hashes: list[str] = []

    @property
    def causes(self) -> list[str]:
        """Returns the causes that some round has worked on."""
        return list(dict.fromkeys(cause for cause, _ in self._tried))

    def run(self) -> tuple[Legs, list[str]]:
        """Returns what `verify` reports on the result."""
        stored = StoredCheck(self._settings.keep, VerifySettings())
        for _ in range(_MOST_ROUNDS):
            report = stored.check(self.subject)
            if not (plan := self._mend(report, report.faults)):
                legs, notes = _judged(self.subject)
                found = [*legs.file.faults, *legs.engine.faults]
                is_known = set(map(_identity, found)) <= set(map(_identity, report.faults))
                if is_known or not (plan := self._mend(legs.file, found)):
                    return legs, notes
            stored.keys_changed = bool(plan.keys)
        return _judged(self.subject)

    def _mend(self, report: LegReport, found: Sequence[FileFault]) -> RoundPlan | None:
        """Writes the file anew with what mends these faults. Returns None if nothing does."""
        if not (faults := to_mend(found, self._settings.keep)):
            return None
        if sign := sign_of_training(report, faults):
            raise InputError(
                f"{self._source.path} is another model than {self._given.path}, which may be its fine-tune: {sign}. "
                "Give the source that the file was made from, "
                "or leave the weights alone with --keep unknown,tensor_corrupt"
            )
        plan = plan_round(self.subject, found, self.causes, self._quantizer, self._settings)
        is_tried = self._tried.keys() >= set(map(_identity, faults))
        if not (plan and plan.descriptions) or (is_tried and set(plan.descriptions) <= set(self.descriptions)):
            return None
        self._write(plan, path := self._scratch.with_name(f"next-{self._scratch.name[:40]}"))
        if plan.is_guess and is_refused(self._opened(path)):
            path.unlink()
            return None
        path.replace(self._scratch)
        self.subject = self._opened(self._scratch)
        self.descriptions += plan.descriptions
        self.keys |= {*plan.keys, CHANGES_KEY, INPUT_KEY}
        self.tensors |= plan.tensors.keys()
        self._tried |= dict.fromkeys(map(_identity, faults))
        return plan

    def _write(self, plan: RoundPlan, path: Path) -> None:
        self._hashes = self._hashes or [content_hash(each) for each in self._given.files]
        record = {CHANGES_KEY: typed(self.descriptions + plan.descriptions), INPUT_KEY: typed(self._hashes)}
        tensors = {name: PendingTensor.copy_of(name, each) for name, each in plan.file.tensors.items()} | plan.tensors
        write_gguf(path, rewritable(plan.file.edited(plan.keys).fields) | record, list(filter(None, tensors.values())))

    def _opened(self, path: Path) -> Subject | GenericSubject:
        return open_subject(self.subject.name, path, self._source.path, "malformed")


def _identity(fault: FileFault) -> tuple[str, tuple[str, ...]]:
    return fault.finding.cause, (*fault.tensors, *fault.keys)


def _judged(subject: Subject | GenericSubject) -> tuple[Legs, list[str]]:
    return run_legs(subject, _backend(subject), VerifySettings())


def _backend(subject: Subject | GenericSubject) -> BackendSettings:
    """Without a native reference, only llama.cpp can show that a file agrees with a checkpoint."""
    engine = "none" if isinstance(subject, Subject) or (subject.source and subject.source.gguf) else "llamacpp"
    return TypeAdapter(BackendSettings).validate_python(read_conf("backend", engine))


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
    settings: RepairSettings,
) -> CheckResult:
    reasons = {each.cause: _why_left(each) for each in result.findings}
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


def _why_left(found: Finding) -> str:
    if found.blame == "engine":
        return "it is a limit of llama.cpp, which no file can mend."
    return "no key or tensor of this source mends it. Follow its own remedy, or check that the source is this file's."
