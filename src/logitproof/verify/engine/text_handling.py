"""Judges what an engine does with text: how it tokenizes, where it stops, and how it renders a chat."""

import math
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress

from logitproof.engines.engine import Engine
from logitproof.engines.probes import Probes, open_tokenizer, tokenizer_probes
from logitproof.engines.server_client import ServerClient
from logitproof.errors import EngineError, InputError, LoadError
from logitproof.formats.prompts import Prompt
from logitproof.model.model import ModelFiles
from logitproof.model.tokenizer import Tokenizer
from logitproof.model.vocabulary import Vocabulary
from logitproof.results.findings import Differences, FileFault, finding
from logitproof.verify.engine.first_token import compare_first_token
from logitproof.verify.file.alone import readable_vocabulary
from logitproof.verify.file.tokenizer.renderings import OTHER_ENGINE, chats_to_ask, compare_renderings
from logitproof.verify.file.tokenizer.stops import intended_stops, named_tokens, only_embeds
from logitproof.verify.legs import LegReport, inconclusive

_OTHER_TOKENS = "Start it without overriding the file's tokenizer keys, or use a newer build of llama.cpp."
_OTHER_STOPS = "Start it without --ignore-eos or overrides of the file's tokenizer keys, or use a newer build."
# llama.cpp also stops at some marks of fill-in-the-middle prompts, which it knows by their spelling.
_FIM_MARK = re.compile(r"[<\[]\|?(fim[_-])?(pad|repo|repo_?name|file_sep)\|?[>\]]", re.IGNORECASE)


def other_file(engine: Engine) -> LegReport | None:
    """Returns the whole engine leg if the engine's sizes are another model's. Other weights show at the first token."""
    theirs, extent, file = engine.sizes, engine.model.extent, engine.model.gguf
    if theirs is None:
        return None
    sizes = {"tokens": (theirs.n_vocab, extent.vocab_size), "values in a row": (theirs.n_embd, extent.width)}
    # A server may load only a part of a file in another dialect.
    if file and theirs.n_params and theirs.size and not (file.adaptation or file.media_tensors):
        sizes["weights"] = theirs.n_params, sum(math.prod(each.shape) for each in file.tensors.values())
        sizes["bytes of weights"] = theirs.size, sum(each.nbytes for each in file.tensors.values())
    for what, (served, own) in sizes.items():
        if served != own:
            report = inconclusive("What the server computes: it has another file.")
            detail = f"The server's model has {served:,} {what}, and this file {own:,}."
            report.fail(finding("engine", "wrong_model", detail))
            return report
    return None


def compare_text_handling(engine: Engine, source: ModelFiles | None, probes: Probes) -> LegReport:
    """Judges each of these things that the engine says it can do."""
    report, file = LegReport(summary=list(engine.description)), engine.model
    report.add(compare_first_token(engine, source))
    if engine.can_tokenize:
        try:
            report.add(_compare_tokens(engine.tokenize, file, source, probes))
        except EngineError as error:
            # This is no finding yet, because a build that cannot load the file is judged on the first prompt.
            report.inconclusive(f"The engine's tokenizer: {error}")
    if engine.chat is None or only_embeds(file, source):
        return report
    if (stored := readable_vocabulary(file)) is None:
        report.skip("Where the server stops, and its chat template: the file has no vocabulary.")
        return report
    original = readable_vocabulary(source) if source else None
    report.add(_compare_stops(engine.chat, stored, original))
    report.add(_compare_chats(engine.chat, stored, original, probes.prompts if probes.users_own else []))
    return report


def _compare_tokens(
    encode: Callable[[str, bool], list[int]], file: ModelFiles, source: ModelFiles | None, probes: Probes
) -> Differences:
    """Tokenizes each text. The engine is right if it agrees with the source, or with the pinned llama.cpp."""
    report = Differences()
    texts = [(each.name, each.text) for each in (*tokenizer_probes(), *probes.prompts) if each.text]
    own = {each.text for each in probes.prompts if probes.users_own}
    with ExitStack() as stack:
        tokenizers: list[Tokenizer] = []
        for owner in [None, source] if source else [None]:
            with suppress(InputError, LoadError):
                tokenizers += filter(None, [open_tokenizer(file, owner, stack)])
        if not tokenizers:
            report.skip("The engine's tokenizer: there is none here to compare it with.")
            return report
        for name, text in texts:
            if (found := encode(text, True)) in (expected := [each.encode(text, True) for each in tokenizers]):
                continue
            is_framing = encode(text, False) in (each.encode(text, False) for each in tokenizers)
            at = next((at for at, pair in enumerate(zip(found, expected[0], strict=False)) if len(set(pair)) > 1), 0)
            detail = (
                f"From token {at} on, the engine reads {name!r} as {found[at : at + 4]}, "
                f"and the file's tokenizer as {expected[0][at : at + 4]}."
            )
            differs = finding("engine", "bos" if is_framing else "pretokenizer", detail, remedy=_OTHER_TOKENS)
            if is_framing or text.isascii() or text in own:
                return Differences([FileFault(differs)])
            # Builds differ in how much of Unicode they know, which a built-in text may be alone in showing.
            report.faults = report.faults or [FileFault(differs, warning=True)]
    if report.faults:
        return report
    report.summary.append(f"The engine tokenizes all {len(texts)} texts as it should.")
    return report


def _compare_stops(server: ServerClient, file: Vocabulary, source: Vocabulary | None) -> Differences:
    """Checks that the server stops where the file means it to, and only where the file or its source would."""
    report, problems = Differences(), []
    allowed = file.stops() | (source.stops() if source else set())
    # Where the file is wrong and the server was told better, the file leg has the finding.
    wanted = [token for token in intended_stops(source or file) if token in file.stops()]
    if not (stops := server.listed_stops()):
        report.skip("Other tokens at which the server may stop: it is too old to list them.")
    if lost := [token for token in wanted if not server.stops_at(token)]:
        problems.append(f"The server goes on after {named_tokens(file, lost)}, where the model ends a reply.")
    if extra := [token for token in sorted(stops - allowed) if not _FIM_MARK.fullmatch(file.text_of(token))]:
        problems.append(f"The server stops generating at {named_tokens(file, extra)}, and the file does not.")
    if problems:
        report.fail(finding("engine", "eos", " ".join(problems), remedy=_OTHER_STOPS))
    elif wanted:
        report.summary.append(f"The server stops generating at {named_tokens(file, wanted)}, as it should.")
    return report


def _compare_chats(
    server: ServerClient, file: Vocabulary, source: Vocabulary | None, own: Sequence[Prompt]
) -> Differences:
    if not (vocabularies := [each for each in (file, source) if each and each.chat_template]):
        return Differences(not_checked=["The server's chat template: the file has none."])
    theirs, remedy = server.chat_template, "Start it without --chat-template or --chat-template-file."
    if theirs.strip() == (file.chat_template or "").strip():
        remedy = f"Start it with --jinja and without --chat-template-kwargs. If it was, {OTHER_ENGINE}"
    chats = chats_to_ask([theirs, *(text for each in vocabularies for text in each.templates.values())], own)
    return compare_renderings(server, "The server", vocabularies, chats, remedy)
