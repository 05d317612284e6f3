"""Verifies a model of any family: compares what is stored, runs the prompts, and concludes."""

from contextlib import ExitStack
from dataclasses import replace

from logitproof.engines.llamacpp.process import HOW_TO_INSTALL
from logitproof.engines.numpy_backend import NumpyBackend
from logitproof.engines.probes import load_probes
from logitproof.engines.reference import Reference
from logitproof.engines.registry import BackendSettings, LlamaCppSettings, open_backend
from logitproof.errors import InputError
from logitproof.formats.conf import read_conf
from logitproof.model.adapter_base import tied_merge_note
from logitproof.model.model import NativeModel, is_adapter_file
from logitproof.model.subject import GenericSubject, Subject
from logitproof.results.findings import finding
from logitproof.results.result import CheckResult
from logitproof.verify.adapter_file import adapter_legs
from logitproof.verify.conclusion import conclude
from logitproof.verify.file.leg import compare_stored, contradiction, miswiring
from logitproof.verify.file.loading import judge_loading
from logitproof.verify.file.passes import ReferencePasses
from logitproof.verify.file.tokenizer.template_engine import judge_template_engine
from logitproof.verify.inputs import can_judge_without_steps, comparable, open_probes, require_verifiable
from logitproof.verify.legs import LegReport, Legs, inconclusive, joined
from logitproof.verify.running import plan_with_steps, run_prompts
from logitproof.verify.settings import VerifySettings
from logitproof.verify.unknown_family import file_alone, plan_without_steps, shared_out

_NO_LLAMACPP = (
    f"The engine: llama.cpp is not installed. To add it, {HOW_TO_INSTALL}. "
    "Or give a build of your own as --engine FOLDER, or check the file alone with --source and --engine none."
)
_NO_CHECKPOINTS = "The engine: llama.cpp runs no checkpoint. Give a trace or a server's address as --engine."


def verify(subject: Subject | GenericSubject, backend: BackendSettings, settings: VerifySettings) -> CheckResult:
    if isinstance(subject, GenericSubject) and subject.source and is_adapter_file(subject.model.gguf):
        legs = adapter_legs(subject, backend)
        return conclude(legs, subject.source.extent, (), settings.allow, strict=settings.strict)
    legs, left_out = run_legs(subject, backend, settings)
    templates = judge_template_engine(subject, backend, settings.prompts, legs.file)
    legs = replace(legs, file=joined(legs.file, templates))
    if caution := tied_merge_note((subject.source or subject.model).path):
        remedy = "To get the trained model, give the base an output head of its own, and turn tying off."
        legs.file.warn(finding("file", "output_head", caution, "logits", remedy=remedy))
    return conclude(legs, subject.model.extent, left_out, settings.allow, strict=settings.strict)


def run_legs(
    subject: Subject | GenericSubject, backend: BackendSettings, settings: VerifySettings
) -> tuple[Legs, list[str]]:
    """Returns the reports of both legs, and notes of what was cut from the inputs."""
    require_verifiable(subject, backend)
    no_engine, notes = _why_no_engine(subject, backend), list[str]()
    if not (broken := contradiction(subject)):
        subject, notes = comparable(subject)
    if broken := broken or miswiring(subject):
        return Legs(broken, no_engine if no_engine and not backend.is_installed() else LegReport(judged=False)), notes
    if isinstance(subject, GenericSubject) and subject.source and not subject.model.gguf:
        return _legs_apart(subject, backend, settings, no_engine)
    file, source, allow = subject.model, subject.source, settings.allow
    native = subject if isinstance(subject, Subject) else None
    if settings.device != "cpu" and not native:
        raise InputError(f"{file.path} has no built-in reference that could run on {settings.device}")

    with ExitStack() as stack:
        stepwise = (
            stack.enter_context(open_backend(backend, native.model, source)) if native and not no_engine else None
        )
        by_value = stack.enter_context(backend.open_any_family(file, source)) if not (native or no_engine) else None
        arithmetic = native and _arithmetic(native.model, settings.device, stack)
        probes = open_probes(subject, stepwise or by_value, settings)

        passes = ReferencePasses(arithmetic, native.source, probes) if native and arithmetic else None
        stored = compare_stored(subject, probes, passes.read_weights(for_engine=bool(stepwise)) if passes else {})
        stored.add(loading := judge_loading(file, source, stored, backend.build(), stepwise or by_value))
        # Even with no source, a doubt about loading must keep the file from passing.
        stored.judged |= not loading.complete
        if loading.is_refused and stepwise and stepwise.is_llamacpp and stepwise.computes_here:
            stepwise, no_engine = None, inconclusive("The engine: llama.cpp does not run this file.")

        if native and arithmetic:
            plan = plan_with_steps(native, arithmetic, stepwise, probes, stored, allow, passes)
        else:
            plan = plan_without_steps(by_value, source, probes, stored, allow, stack)
        legs = run_prompts(subject, plan, probes, stored)

    if by_value and backend.is_external and file.gguf:
        # A trace or a server may not run this file, so only llama.cpp can confirm what the converter did to it.
        in_llamacpp = LlamaCppSettings.model_validate(read_conf("backend", "llamacpp"))
        legs = replace(legs, file=file_alone(run_legs(subject, in_llamacpp, settings)[0].file, legs.file))
    elif not (native or (by_value and backend.is_external)):
        legs = shared_out(legs, source)
    title = (engine.title if (engine := stepwise or by_value) else None) or backend.title
    legs = replace(legs, engine=no_engine) if no_engine else replace(legs, engine_title=title)
    return legs, probes.left_out + notes


def _why_no_engine(subject: Subject | GenericSubject, backend: BackendSettings) -> LegReport | None:
    """Returns the whole engine leg if there is no engine that could run the model."""
    if backend.name == "none":
        return LegReport(not_checked=["The engine: none was given."], judged=False)
    if backend.name == "llamacpp" and not backend.build() and subject.source and not subject.model.gguf:
        return LegReport(not_checked=[_NO_CHECKPOINTS], judged=False)
    if subject.model.gguf and not backend.is_installed():
        return inconclusive(_NO_LLAMACPP)
    if isinstance(subject, GenericSubject) and not can_judge_without_steps(subject, backend):
        return inconclusive(
            "The engine: without a built-in reference, only llama.cpp, a server or a trace can be judged."
        )
    return None


def _legs_apart(
    subject: GenericSubject, backend: BackendSettings, settings: VerifySettings, no_engine: LegReport | None
) -> tuple[Legs, list[str]]:
    """Judges a checkpoint that has no built-in steps. transformers runs it as it is, so the engine needs no source."""
    if settings.device != "cpu":
        raise InputError(f"{subject.model.path} has no built-in reference that could run on {settings.device}")
    probes = load_probes(settings.prompts, subject.model, subject.source, settings.max_tokens)
    stored = compare_stored(subject, probes)
    if no_engine:
        return Legs(stored, no_engine), probes.left_out
    alone = settings.model_copy(update={"prompts": None}) if backend.name == "recorded" else settings
    legs, left_out = run_legs(replace(subject, source=None), backend, alone)
    return replace(legs, file=stored), left_out


def _arithmetic(model: NativeModel, device: str, stack: ExitStack) -> Reference:
    """Returns the backend of our own that runs the model's steps on that device."""
    if device == "cpu":
        return NumpyBackend(model)
    from logitproof.verify.devices import reference_on

    return stack.enter_context(reference_on(device, model))


def verify_stored(subject: Subject | GenericSubject) -> CheckResult:
    """Runs the file leg without its forward passes, for a caller that runs the file itself."""
    subject, notes = comparable(subject)
    probes = load_probes(None, subject.model, subject.source, read_conf("check", "verify")["max_tokens"])
    engine = LegReport(not_checked=["The engine, step by step: `logitproof verify` does that."], judged=False)
    return conclude(Legs(compare_stored(subject, probes), engine), subject.model.extent, notes)
