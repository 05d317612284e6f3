"""Compares a backend on a float32 GGUF with transformers on its source, and lets the error build up."""

import numpy as np

from logitproof.engines.base import Backend
from logitproof.engines.probes import Probes, load_probes
from logitproof.engines.registry import BackendSettings, PlainSettings, open_backend
from logitproof.errors import InputError
from logitproof.model.subject import Subject
from logitproof.progress import progress_bar
from logitproof.results.findings import finding, root_cause_first
from logitproof.results.logits import describe_logits, logit_distance, logit_metrics
from logitproof.results.result import CheckResult, verdict_of, worst_by_layer
from logitproof.verify.file.forward import compare_passes
from logitproof.verify.file.steps import compare_steps, require_same_shape
from logitproof.verify.file.weights.pairing import compare_weights
from logitproof.verify.settings import ParitySettings
from logitproof.verify.tolerances import forward_profile


def parity(subject: Subject, backend: BackendSettings, settings: ParitySettings) -> CheckResult:
    model, source = subject.model, subject.source
    if source is None or any(weight.stored.type != "F32" for weight in model.weights.lazy.values()):
        raise InputError("parity needs a float32 GGUF and its source; use verify for other files")
    if "logits" not in model.graph:
        raise InputError("parity compares logits, and an encoder has none; use verify")
    require_same_shape(source := source.with_settings(pooling=model.settings.pooling), model)
    probes = load_probes(settings.prompts, model, source, forward_profile().max_tokens)
    # Otherwise a fault of the file would be held against the backend.
    if faults := compare_steps(source, model) + compare_weights(source, model).faults:
        ordered = root_cause_first((fault.finding for fault in faults), model.graph)
        return CheckResult("parity: fail", "fail", ordered, not_checked=["The backend, because the file is wrong."])
    with (
        open_backend(backend, model) as other,
        open_backend(PlainSettings(name="transformers"), source) as reference,
    ):
        return compare_backends(reference, other, probes)


def compare_backends(reference: Backend, other: Backend, probes: Probes) -> CheckResult:
    profile = forward_profile()
    result = CheckResult(not_checked=list(probes.left_out), attachments={"prompts": probes.identities})
    distances = {}
    with progress_bar("Running prompts", probes.tokens * len(other.model.extent.stages)) as advance:
        for prompt, token_ids in probes.token_ids.items():
            compared = compare_passes(reference, other, {prompt: token_ids}, advance, every_tap=True)[prompt]
            result.comparisons += compared.comparisons
            distances[prompt] = logit_distance(compared.expected["logits"], compared.actual["logits"])

    if first := next((each for each in result.comparisons if not each.within_limit), None):
        detail = f"On {first.prompt!r} it is {first.error:.2g} from {reference.name}; the limit is {first.limit:.2g}."
        result.findings.append(finding("engine", "unknown", detail, first.tap, first.position))
    prompt, worst = max(distances.items(), key=lambda item: item[1].logprob_error.max())
    if (over := np.flatnonzero(worst.logprob_error > profile.logprob_limit)).size:
        detail = (
            f"On {prompt!r} a log-probability is {worst.logprob_error.max():.2g} from {reference.name}'s; "
            f"the limit is {profile.logprob_limit:.2g}."
        )
        result.findings.append(finding("engine", "unknown", detail, "logits", int(over[0])))

    tap_error = max(each.error for each in result.comparisons)
    result.metrics = {"parity.max_tap_error": tap_error} | logit_metrics("parity", list(distances.values()))
    result.layer_metrics["parity.tap_error"] = worst_by_layer((each.tap, each.error) for each in result.comparisons)
    result.summary = [
        f"Ran {probes.described}.",
        f"{other.name}: {describe_logits(result.metrics, 'parity', reference.name)}.",
        f"The largest error in {len(result.comparisons):,} taps is {tap_error:.2g} of a row's length.",
    ]
    result.verdict = verdict_of(result.findings, complete=True)
    result.headline = f"parity: {result.verdict}"
    return result
