"""Both legs of verification, over the same prompts."""

from contextlib import nullcontext
from dataclasses import replace

from gguf import TokenType

from logitproof.engines.base import Backend
from logitproof.engines.numpy_backend import NumpyBackend
from logitproof.engines.probes import Probes, identity, load_probes, plain_id_probes
from logitproof.engines.recorded import RecordedBackend
from logitproof.engines.registry import BackendSettings, open_backend
from logitproof.engines.server import ServerBackend
from logitproof.errors import InputError, LoadError
from logitproof.formats.prompts import Prompt
from logitproof.model.model import Model
from logitproof.model.source_tokenizer import source_tokenizer
from logitproof.model.subject import GenericSubject, Subject
from logitproof.progress import progress_bar
from logitproof.results.findings import Finding, finding
from logitproof.results.result import Coverage, Result, conclude, with_allowances
from logitproof.verify.checks import VerifySettings
from logitproof.verify.engine.leg import EngineLeg
from logitproof.verify.file.alone import (
    NO_SOURCE,
    chat_faults,
    header_faults,
    refusal,
    unread_key_warnings,
)
from logitproof.verify.file.blame import ignored_window
from logitproof.verify.file.leg import FileLeg
from logitproof.verify.file.perplexity import judge_perplexity, prose_ids
from logitproof.verify.file.steps import require_same_shape
from logitproof.verify.file.weights.scan import scan_weights
from logitproof.verify.generic_family import verify_generic


def verify(subject: Subject | GenericSubject, backend: BackendSettings, settings: VerifySettings) -> Result:
    if backend.name == "none" and not subject.source:
        raise InputError("nothing to verify: give a source, an engine, or both")
    if isinstance(subject, GenericSubject):
        result = verify_generic(subject, backend, settings)
    else:
        result = _verify_native(subject, backend, settings)
    return with_allowances(result, settings.allow, settings.strict)


def _verify_native(subject: Subject, backend: BackendSettings, settings: VerifySettings) -> Result:
    model, source = subject.model, subject.source
    notes: list[str] = []
    if source:
        source, notes = _without_padding(source, model)
        require_same_shape(source, model)
    elif backend.name == "recorded" and settings.prompts:
        raise InputError("a trace has its own token ids, so prompts are of use only with a source")
    with nullcontext() if backend.name == "none" else open_backend(backend, model) as engine:
        probes = Probes([])
        if source or backend.name != "recorded":
            room = min(
                engine.max_tokens if isinstance(engine, ServerBackend) else settings.max_tokens, settings.max_tokens
            )
            try:
                probes = load_probes(settings.prompts, model, source, room)
            except LoadError as error:
                probes = plain_id_probes(model, room, error)
        if isinstance(engine, RecordedBackend) and len(engine.token_ids) > settings.max_tokens:
            raise InputError(f"{engine.path} has {len(engine.token_ids)} tokens; raise --max-tokens to judge it")
        probes.left_out += notes
        return verify_legs(model, source, engine, probes)


def verify_legs(model: Model, source: Model | None, engine: Backend | None, probes: Probes) -> Result:
    traced = Probes([])
    if isinstance(engine, RecordedBackend):
        name, ids = engine.path.name, engine.token_ids
        traced = Probes([], {name: ids}, identities=[identity(Prompt(name, "", token_ids=ids), None, ids)])
    both = Probes(
        [], {f"{index}": ids for index, ids in enumerate([*probes.token_ids.values(), *traced.token_ids.values()])}
    )
    result = Result(summary=[f"Ran {both.described}."], attachments={"prompts": probes.identities + traced.identities})
    result.metrics |= {"prompts": len(both.token_ids), "tokens": both.tokens}
    file_leg = FileLeg(source, model, result) if source else None
    engine_leg = EngineLeg(engine, result) if engine else None
    legs: dict[str, Coverage] = {"engine": "not checked", "file": "not checked"}
    if file_leg:
        file_leg.compare_stored(probes)
    else:
        result.not_checked.append(NO_SOURCE)
        result.take(scan_weights(model.stored_weights()))
        result.take(chat_faults(model))
    result.take(header_faults(model))
    result.take(unread_key_warnings(model))

    prose = prose_ids(model, probes.room) if probes.room and not source else []
    work = probes.tokens * bool(file_leg) + (traced.tokens or probes.tokens) * bool(engine_leg)
    with progress_bar("Running prompts", work * len(model.spec.stages)) as advance:
        for prompt, token_ids in probes.token_ids.items():
            logits = file_leg.run(prompt, token_ids, advance) if file_leg else None
            if token_ids == prose:
                # The engine leg needs the same logits.
                judge_perplexity(prose, logits := NumpyBackend(model).logits(prose), result)
                prose = []
            if engine_leg and not traced.tokens:
                engine_leg.run(prompt, token_ids, advance, logits)
        for prompt, token_ids in traced.token_ids.items() if engine_leg else ():
            assert engine_leg
            engine_leg.run(prompt, token_ids, advance)

    if file_leg:
        legs["file"] = file_leg.finish()
    elif prose:
        judge_perplexity(prose, NumpyBackend(model).logits(prose), result)
    if probes.refused and not any(each.blame == "file" for each in result.findings):
        result.findings.append(refusal(probes.refused, model))
    if traced.tokens:
        # So far, whatever blames an engine speaks of llama.cpp, which is not the one that is judged.
        result.warnings += [each for each in result.findings if each.blame == "engine"]
        result.findings = [each for each in result.findings if each.blame != "engine"]
    if engine_leg:
        legs["engine"] = engine_leg.finish()
    else:
        result.not_checked.append("The engine: none was given.")
    if engine and "sliding_window" not in {each.cause for each in result.findings + result.warnings}:
        ignored = ignored_window(model) if engine.name in ("llamacpp", "server") else None
        result.warnings += filter(None, [_unreached_window(model, traced.longest) if traced.tokens else ignored])
    result.not_checked += probes.left_out
    return conclude(result, legs)


def _unreached_window(model: Model, tokens: int) -> Finding | None:
    if not (window := model.spec.window) or not tokens <= window < model.spec.context_length:
        return None
    detail = f"The trace has {tokens:,} tokens, so it cannot show whether the engine applies the window of {window:,}."
    return finding("engine", "sliding_window", detail, remedy=f"Trace a prompt of more than {window:,} tokens.")


def _without_padding(source: Model, file: Model) -> tuple[Model, list[str]]:
    """Converters may leave out embedding rows that no text reaches, as llama.cpp's does for Gemma 3."""
    size = file.spec.vocab_size
    tokenizer = source_tokenizer(source) if size < source.spec.vocab_size and not source.gguf else None
    if tokenizer is None:
        return source, []
    # The token that stands for an image is no text either.
    unreached = {TokenType.UNUSED, TokenType.CONTROL} if source.multimodal else {TokenType.UNUSED}
    if not unreached.issuperset(tokenizer.vocabulary.token_types[size:]):
        return source, []
    lazy = source.weights.lazy
    cut = {name: replace(lazy[name], stored=lazy[name].stored.part(0, size)) for name in ("embed", "logits")}
    note = f"The source's embedding rows from {size} on, which no text reaches and the file leaves out."
    return replace(source.respecified(vocab_size=size), weights=source.weights.changed(cut)), [note]
