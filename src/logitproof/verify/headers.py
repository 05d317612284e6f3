"""Verifies all of a GGUF that its header decides: settings, tensor shapes, tokenizer, stop tokens and templates."""

from dataclasses import replace

from logitproof.engines.registry import BackendSettings
from logitproof.errors import InputError
from logitproof.model.subject import GenericSubject, Subject
from logitproof.results.findings import Differences
from logitproof.results.result import CheckResult
from logitproof.verify.conclusion import conclude
from logitproof.verify.file.alone import unread_key_warnings
from logitproof.verify.file.leg import compare_header, contradiction, miswiring
from logitproof.verify.file.loading import judge_without_loading
from logitproof.verify.file.tokenizer.template_engine import judge_template_engine
from logitproof.verify.inputs import comparable, open_probes
from logitproof.verify.legs import LegReport, Legs, inconclusive, joined
from logitproof.verify.settings import VerifySettings

_WEIGHTS = "The weights, because --headers-only does not read them."
_ENGINE = "The engine's arithmetic, because --headers-only runs no prompt."
_MOST_NAMED = 3


def verify_headers(
    subject: Subject | GenericSubject, backend: BackendSettings, settings: VerifySettings
) -> CheckResult:
    """Fails, or is inconclusive. It never passes, since a sound header can stand before any weights."""
    if not subject.model.gguf:
        raise InputError(f"{subject.name} is a checkpoint, and --headers-only judges GGUF files")
    if backend.is_external:
        raise InputError("--headers-only runs no prompt, so it cannot judge a trace or a server")
    notes: list[str] = []
    if not (report := contradiction(subject)):
        subject, notes = comparable(subject)
        report = miswiring(subject) or _compare(subject, settings)
    report.add(judge_template_engine(subject, backend, settings.prompts, report))
    legs = Legs(replace(joined(inconclusive(_WEIGHTS), report), judged=True), LegReport(judged=False))
    result = conclude(legs, subject.model.extent, [_ENGINE, *notes], settings.allow, strict=settings.strict)
    return replace(
        result,
        headline=f"{result.headline}; weights: not checked",
        overview=[*_what_held(result, report, subject), *(result.overview or ())],
        details=result.details | {"headers_only": True},
    )


def _compare(subject: Subject | GenericSubject, settings: VerifySettings) -> LegReport:
    file, source = subject.model, subject.source
    report = compare_header(subject, open_probes(subject, None, settings))
    if isinstance(subject, Subject):
        if subject.source and not subject.source.gguf:
            report.add(unread_key_warnings(subject.source))
        report.add(unread_key_warnings(subject.model))
        report.add(_optional_weights(subject))
    elif source:
        reason = subject.reason.split(": ", 1)[-1]
        unjudged = "The tensors' shapes" if source.gguf else "The settings and the tensors' shapes"
        report.inconclusive(f"{unjudged}, because there are no built-in steps to go by: {reason}.")
    report.add(judge_without_loading(file, source, report))
    return report


def _optional_weights(subject: Subject) -> Differences:
    """Notes the weights that only one side stores. Only their values tell whether that changes the model."""
    differences = Differences()
    if subject.source:
        wanted, found = (each.stored_weights().keys() for each in (subject.source, subject.model))
        for side, names in (("source", sorted(wanted - found)), ("file", sorted(found - wanted))):
            if names:
                more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
                differences.inconclusive(
                    f"Weights that only the {side} stores: {', '.join(names[:_MOST_NAMED])}{more}. "
                    "That is a fault, unless a bias is zero or the output head is a copy of the embedding."
                )
    return differences


def _what_held(result: CheckResult, report: LegReport, subject: Subject | GenericSubject) -> list[str]:
    """Says what an inconclusive verdict is worth, since every sound file gets one."""
    if result.verdict != "inconclusive":
        return []
    if not report.complete:
        return [f"Also not checked: {note}" for note in report.needed]
    if subject.source is None:
        return ["No fault was found in the header by itself. Give --source to compare its settings and tokenizer."]
    return ["No fault was found in the settings, tensor shapes, tokenizer, stop tokens or chat template."]
