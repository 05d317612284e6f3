"""Both legs of verification, over the same prompts."""

from contextlib import nullcontext

from logitproof.backends.base import Backend
from logitproof.backends.registry import BackendSettings, open_backend
from logitproof.checks.engine_leg import EngineLeg
from logitproof.checks.file_leg import FileLeg
from logitproof.checks.probes import Probes, load_probes
from logitproof.checks.resolve import Subject
from logitproof.checks.result import Result, verdict_of
from logitproof.checks.settings import VerifySettings
from logitproof.compare.all_weights import nonfinite_weights
from logitproof.compare.findings import root_cause_first
from logitproof.compare.specs import require_same_shape
from logitproof.errors import InputError
from logitproof.model.model import Model
from logitproof.model.taps import tap_names
from logitproof.progress import progress_bar


def verify(subject: Subject, backend: BackendSettings, settings: VerifySettings) -> Result:
    model, source = subject.model, subject.source
    if source:
        require_same_shape(source, model)
    elif backend.name == "none":
        raise InputError("nothing to verify: give a source, an engine, or both")
    probes = load_probes(settings.prompts, model, source, settings.max_tokens)
    with nullcontext() if backend.name == "none" else open_backend(backend, model) as engine:
        return verify_legs(model, source, engine, probes)


def verify_legs(model: Model, source: Model | None, engine: Backend | None, probes: Probes) -> Result:
    result = Result(summary=[f"Ran {probes.described}."], attachments={"prompts": probes.identities})
    result.metrics |= {"prompts": len(probes.token_ids), "tokens": probes.tokens}
    file_leg = FileLeg(source, model, result) if source else None
    engine_leg = EngineLeg(engine, result) if engine else None
    if file_leg:
        file_leg.compare_stored(probes)
    else:
        result.findings += nonfinite_weights(model)
        result.not_checked.append("The file: without a source, a wrong conversion looks the same to both sides.")
    legs = {"engine": "not checked", "file": "fail" if result.findings else "not checked"}

    work = probes.tokens * len(tap_names(model.spec.layers)) * (bool(file_leg) + bool(engine_leg))
    with progress_bar("Running prompts", work) as advance:
        for prompt, token_ids in probes.token_ids.items():
            logits = file_leg.run(prompt, token_ids, advance) if file_leg else None
            if engine_leg:
                engine_leg.run(prompt, token_ids, advance, logits)

    if file_leg:
        legs["file"] = file_leg.finish()
    if engine_leg:
        legs["engine"] = engine_leg.finish()
    else:
        result.not_checked.append("The engine: none was given.")
    result.not_checked += probes.left_out
    result.findings = root_cause_first(result.findings, model.spec.layers)
    result.verdict = verdict_of(result.findings, complete="inconclusive" not in legs.values())
    result.headline = "; ".join(f"{leg}: {verdict}" for leg, verdict in legs.items())
    result.details["legs"] = legs
    return result
