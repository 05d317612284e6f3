"""Runs the check that the settings name."""

from pathlib import Path

from logitproof.errors import InputError
from logitproof.evidence.resolve import gguf_path
from logitproof.evidence.settings import Settings
from logitproof.locations import user_path
from logitproof.model.subject import GenericSubject, Subject
from logitproof.publish.convert import convert
from logitproof.publish.fetch import fetch
from logitproof.results.result import Result
from logitproof.verify.parity import parity
from logitproof.verify.trace import trace
from logitproof.verify.verify import verify


def output_paths(settings: Settings, subject: Subject | GenericSubject) -> list[Path]:
    """The files that the check writes outside its result's folder."""
    check = settings.check
    if check.name == "fetch":
        return (
            [subject.model.path / name for name in subject.profile.hub.files]
            if subject.profile and subject.profile.hub
            else []
        )
    if check.name == "convert" and check.out is None:
        if subject.profile is None:
            raise InputError("check.out must name the GGUF to write")
        return [gguf_path(subject.profile, settings.model.type)]
    return [user_path(check.out or "")] if hasattr(check, "out") and check.name != "malformed_corpus" else []


def run_check(settings: Settings, subject: Subject | GenericSubject, bookmark: Path | None = None) -> Result:
    check = settings.check
    # These, and the last two below, import PyTorch, which takes seconds.
    if check.name == "calibrate":
        from logitproof.steering.calibrate import calibrate

        return calibrate(subject, check)
    if check.name == "steer":
        from logitproof.steering.steer import steer

        return steer(subject, check)
    if check.name == "verify":
        return verify(subject, settings.backend, check)
    assert isinstance(subject, Subject)
    match check.name:
        case "fetch":
            return fetch(subject)
        case "convert":
            return convert(subject.model, output_paths(settings, subject)[0], settings.model.type)
        case "trace":
            return trace(subject, settings.backend, check)
        case "parity":
            return parity(subject, settings.backend, check)
        case "ablate":
            from logitproof.ablation.ablate import ablate

            return ablate(subject, check, bookmark)
        case "device_parity":
            from logitproof.ablation.device_parity import device_parity

            return device_parity(subject.model, check.device)
    raise ValueError(f"{check.name} belongs to the contract")
