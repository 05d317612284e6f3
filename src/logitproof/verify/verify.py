"""Verifies a model of any family: compares what is stored, runs the prompts, and concludes."""

from contextlib import nullcontext

from logitproof.engines.probes import load_probes
from logitproof.engines.registry import BackendSettings, open_backend
from logitproof.formats.conf import read_conf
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
    legs, left_out = run_legs(subject, backend, settings)
    return conclude(legs, subject.model.extent, left_out, settings.allow, settings.strict)


def run_legs(
    subject: Subject | GenericSubject, backend: BackendSettings, settings: VerifySettings
) -> tuple[Legs, list[str]]:
    """With notes of what was cut from the inputs."""
    require_verifiable(subject, backend, settings)
    if broken := contradiction(subject):
        return Legs(broken, LegReport(judged=False)), []
    subject, notes = comparable(subject)
    if broken := miswiring(subject):
        return Legs(broken, LegReport(judged=False)), notes
    native = subject if isinstance(subject, Subject) else None
    with open_backend(backend, native.model) if native and backend.name != "none" else nullcontext() as engine:
        probes = open_probes(subject, backend, engine, settings)
        stored = compare_stored(subject, probes)
        if native:
            legs = run_with_reference(native, engine, probes, stored)
        else:
            legs = run_without_reference(subject.model, subject.source, backend, probes, stored)
    return legs, probes.left_out + notes


def verify_stored(subject: Subject | GenericSubject) -> CheckResult:
    """The file leg without its forward passes, for a caller that runs the file itself."""
    subject, notes = comparable(subject)
    probes = load_probes(None, subject.model, subject.source, read_conf("check", "verify")["max_tokens"])
    engine = LegReport(not_checked=["The engine, step by step: `logitproof verify` does that."], judged=False)
    return conclude(Legs(compare_stored(subject, probes), engine), subject.model.extent, notes)
