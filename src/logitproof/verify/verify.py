"""Verifies a model of any family: compares what is stored, runs the prompts, and concludes."""

from contextlib import ExitStack
from dataclasses import replace

from logitproof.engines.llamacpp.backend import LlamaCppBackend
from logitproof.engines.llamacpp.process import HOW_TO_INSTALL, llamacpp_installed
from logitproof.engines.numpy_backend import NumpyBackend
from logitproof.engines.probes import load_probes
from logitproof.engines.reference import Reference
from logitproof.engines.registry import BackendSettings, PlainSettings, open_backend
from logitproof.errors import InputError
from logitproof.formats.conf import read_conf
from logitproof.model.model import NativeModel
from logitproof.model.subject import GenericSubject, Subject
from logitproof.results.result import CheckResult
from logitproof.verify.checks import VerifySettings
from logitproof.verify.conclusion import conclude
from logitproof.verify.file.leg import compare_stored, contradiction, miswiring
from logitproof.verify.file.loading import judge_loading
from logitproof.verify.file.tokenizer.template_engine import judge_template_engine
from logitproof.verify.inputs import comparable, open_probes, require_verifiable
from logitproof.verify.legs import LegReport, Legs, joined, undecided
from logitproof.verify.with_reference import run_with_reference
from logitproof.verify.without_reference import run_without_reference

_NO_LLAMACPP = (
    f"The engine: llama.cpp is not installed. To add it, {HOW_TO_INSTALL}. "
    "Or give a build of your own as --engine FOLDER, or check the file alone with --source and --engine none."
)
_NOT_RUN = "The engine: llama.cpp does not run this file."


def verify(subject: Subject | GenericSubject, backend: BackendSettings, settings: VerifySettings) -> CheckResult:
    legs, left_out = run_legs(subject, backend, settings)
    templates = judge_template_engine(subject, backend, settings.prompts, legs.file)
    legs = replace(legs, file=joined(legs.file, templates))
    return conclude(legs, subject.model.extent, left_out, settings.allow, settings.strict)


def run_legs(
    subject: Subject | GenericSubject, backend: BackendSettings, settings: VerifySettings
) -> tuple[Legs, list[str]]:
    """With notes of what was cut from the inputs."""
    require_verifiable(subject, backend, settings)
    if backend.name == "llamacpp" and backend.folder is None and subject.model.gguf and not llamacpp_installed():
        legs, notes = _run_legs(subject, PlainSettings(name="none"), settings)
        return replace(legs, engine=undecided(_NO_LLAMACPP)), notes
    return _run_legs(subject, backend, settings)


def _run_legs(
    subject: Subject | GenericSubject, backend: BackendSettings, settings: VerifySettings
) -> tuple[Legs, list[str]]:
    if broken := contradiction(subject):
        return Legs(broken, LegReport(judged=False)), []
    subject, notes = comparable(subject)
    if broken := miswiring(subject):
        return Legs(broken, LegReport(judged=False)), notes
    native = subject if isinstance(subject, Subject) else None
    if settings.device != "cpu" and not native:
        raise InputError(f"{subject.model.path} has no built-in reference that could run on {settings.device}")
    with ExitStack() as stack:
        engine = stack.enter_context(open_backend(backend, native.model)) if native and backend.name != "none" else None
        reference = native and _reference(native.model, settings.device, stack)
        probes = open_probes(subject, backend, engine, settings)
        stored = compare_stored(subject, probes)
        runner = engine.runner if isinstance(engine, LlamaCppBackend) else None
        build = backend.build() if backend.name == "llamacpp" else None
        loading = judge_loading(subject.model, subject.source, stored, build, runner)
        stored.add(loading)
        # Even with no source, a doubt about loading must keep the file from passing.
        stored.judged |= not loading.complete
        if native and reference and runner and loading.is_refused:
            legs = run_with_reference(native, reference, None, probes, stored)
            return replace(legs, engine=undecided(_NOT_RUN)), probes.left_out + notes
        if native and reference:
            legs = run_with_reference(native, reference, engine, probes, stored, settings.allow)
        else:
            legs = run_without_reference(subject.model, subject.source, backend, probes, stored, settings.allow)
    return replace(legs, backend=backend), probes.left_out + notes


def _reference(model: NativeModel, device: str, stack: ExitStack) -> Reference:
    if device == "cpu":
        return NumpyBackend(model)
    from logitproof.verify.devices import reference_on

    return stack.enter_context(reference_on(device, model))


def verify_stored(subject: Subject | GenericSubject) -> CheckResult:
    """The file leg without its forward passes, for a caller that runs the file itself."""
    subject, notes = comparable(subject)
    probes = load_probes(None, subject.model, subject.source, read_conf("check", "verify")["max_tokens"])
    engine = LegReport(not_checked=["The engine, step by step: `logitproof verify` does that."], judged=False)
    return conclude(Legs(compare_stored(subject, probes), engine), subject.model.extent, notes)
