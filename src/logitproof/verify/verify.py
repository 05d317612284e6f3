"""Verifies a model of any family: compares what is stored, runs the prompts, and concludes."""

from contextlib import nullcontext

from logitproof.engines.registry import BackendSettings, open_backend
from logitproof.model.subject import GenericSubject, Subject
from logitproof.results.result import CheckResult
from logitproof.verify.checks import VerifySettings
from logitproof.verify.conclusion import conclude
from logitproof.verify.file.leg import compare_stored, contradiction, miswiring
from logitproof.verify.inputs import comparable, open_probes, require_verifiable
from logitproof.verify.legs import LegReport, Legs
from logitproof.verify.with_reference import run_with_reference
from logitproof.verify.without_reference import run_without_reference


def verify(subject: Subject | GenericSubject, backend: BackendSettings, settings: VerifySettings) -> CheckResult:
    require_verifiable(subject, backend, settings)
    if broken := contradiction(subject):
        return conclude(
            Legs(broken, LegReport(judged=False)), subject.model.extent, [], settings.allow, settings.strict
        )
    subject, notes = comparable(subject)
    if broken := miswiring(subject):
        return conclude(
            Legs(broken, LegReport(judged=False)), subject.model.extent, notes, settings.allow, settings.strict
        )
    native = subject if isinstance(subject, Subject) else None
    with open_backend(backend, native.model) if native and backend.name != "none" else nullcontext() as engine:
        probes = open_probes(subject, backend, engine, settings)
        stored = compare_stored(subject, probes)
        if native:
            legs = run_with_reference(native, engine, probes, stored)
        else:
            legs = run_without_reference(subject.model, subject.source, backend, probes, stored)
    return conclude(legs, subject.model.extent, probes.left_out + notes, settings.allow, settings.strict)
