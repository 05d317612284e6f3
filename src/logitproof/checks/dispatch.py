"""Runs the check that the settings name."""

from logitproof.checks.convert import convert
from logitproof.checks.fetch import fetch
from logitproof.checks.foreign import verify_foreign
from logitproof.checks.parity import parity
from logitproof.checks.resolve import ForeignSubject, Subject, gguf_path
from logitproof.checks.result import Result
from logitproof.checks.settings import Settings
from logitproof.checks.trace import trace
from logitproof.checks.verify import verify
from logitproof.errors import InputError
from logitproof.locations import user_path


def run_check(settings: Settings, subject: Subject | ForeignSubject) -> Result:
    check = settings.check
    if isinstance(subject, ForeignSubject):
        assert check.name == "verify"
        return verify_foreign(subject, settings.backend, check)
    match check.name:
        case "fetch":
            return fetch(subject)
        case "convert":
            if check.out is None and subject.profile is None:
                raise InputError("check.out must name the GGUF to write")
            type_name = settings.model.type
            out = gguf_path(subject.name, type_name) if check.out is None else user_path(check.out)
            return convert(subject.model, out, type_name)
        case "trace":
            return trace(subject, settings.backend, check)
        case "verify":
            return verify(subject, settings.backend, check)
        case "parity":
            return parity(subject, settings.backend, check)
    raise ValueError(f"{check.name} belongs to the contract")
