"""Judges what an engine does with text: how it tokenizes, where it stops, and how it renders a chat."""

import math
import re
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext, suppress
from functools import partial

from logitproof.engines.engine import Engine
from logitproof.engines.probes import Probes, open_tokenizer, tokenizer_probes
from logitproof.engines.servers.adapter import Server
from logitproof.errors import EngineError, InputError, LoadError
from logitproof.formats.prompts import Prompt
from logitproof.model.model import ModelFiles
from logitproof.model.source_tokenizer import source_tokenizer
from logitproof.model.tokenizer import Tokenizer
from logitproof.model.vocabulary import Vocabulary, read_vocabulary
from logitproof.results.findings import Differences, FileFault, finding
from logitproof.verify.engine.first_token import compare_first_token
from logitproof.verify.file.alone import readable_vocabulary
from logitproof.verify.file.tokenizer.renderings import chats_to_ask, compare_renderings
from logitproof.verify.file.tokenizer.stops import intended_stops, named_tokens, only_embeds
from logitproof.verify.file.tokenizer.templates import Encode
from logitproof.verify.legs import LegReport, inconclusive

_OTHER_TOKENS = "Start it without overriding the file's tokenizer keys, or use a newer build of llama.cpp."
_OF_THE_TOKENIZER = ("pretokenizer", "vocabulary", "special_token", "bos", "eos")
_LETTER = "a"
_LEAST_BYTES_OF_A_FLOAT = 1.9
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
            return _wrong_model(f"The server's model has {served:,} {what}, and this file {own:,}.")
    if not file and theirs.n_params and theirs.size and theirs.size < _LEAST_BYTES_OF_A_FLOAT * theirs.n_params:
        bits = 8 * theirs.size / theirs.n_params
        return _wrong_model(f"The server has a quantized GGUF, of {bits:.1f} bits a weight, and not this checkpoint.")
    return None


def _wrong_model(detail: str) -> LegReport:
    report = inconclusive("What the server computes: it has another file.")
    report.fail(finding("engine", "wrong_model", detail))
    return report


def compare_text_handling(engine: Engine, source: ModelFiles | None, probes: Probes, stored: Differences) -> LegReport:
    """Judges each of these things that the engine says it can do. `stored` is the file leg's report so far."""
    report, file, server = LegReport(summary=list(engine.description)), engine.model, engine.server
    if engine.lacks:
        report.inconclusive(f"What the server computes: {engine.lacks}")
    report.add(compare_first_token(engine, source))
    if not (engine.can_tokenize or (server and not engine.lacks)):
        return report
    with ExitStack() as stack:
        # Another engine may share llama.cpp's reading of the tokenizer only where the file is to blame for that.
        may_follow_file = engine.is_llamacpp or stored.failed(*_OF_THE_TOKENIZER)
        tokenizers = _tokenizers(file, source, stack, with_files=may_follow_file)
        try:
            with server.catching_a_crash() if server else nullcontext():
                report.add(tokens := _compare_tokens(engine, tokenizers, probes))
        except EngineError as error:
            # This is no finding yet, because a build that cannot load the file is judged on the first prompt.
            report.inconclusive(f"The engine's tokenizer: {error}")
            return report
        if server is None or only_embeds(file, source):
            return report
        if (vocabulary := readable_vocabulary(file)) is None:
            report.skip("Where the server stops, and its chat template: the file has no vocabulary.")
            return report
        original = readable_vocabulary(source) if source else None
        report.add(_compare_stops(server, file, source, vocabulary, original))
        # With another tokenizer, the ids of a chat say nothing of its template.
        is_alike = tokenizers and all(each.warning for each in tokens.faults)
        encode = partial(tokenizers[-1].encode, add_special=False) if is_alike else None
        report.add(_compare_chats(server, vocabulary, original, probes.prompts if probes.users_own else [], encode))
    return report


def _tokenizers(file: ModelFiles, source: ModelFiles | None, stack: ExitStack, *, with_files: bool) -> list[Tokenizer]:
    """Opens the file's tokenizer, as the pinned llama.cpp runs it, and then the source's."""
    tokenizers: list[Tokenizer] = []
    for owner in [source, None] if source else [None]:
        if owner or with_files or not tokenizers:
            with suppress(InputError, LoadError):
                tokenizers[:0] = filter(None, [open_tokenizer(file, owner, stack)])
    return tokenizers


def _compare_tokens(engine: Engine, tokenizers: Sequence[Tokenizer], probes: Probes) -> Differences:
    """Tokenizes each text, or has a server count its tokens. The engine is right if it agrees with any tokenizer."""
    report, server = Differences(), engine.server
    if not tokenizers:
        return Differences(not_checked=["The engine's tokenizer: there is none here to compare it with."])
    texts = [(each.name, each.text) for each in (*tokenizer_probes(), *probes.prompts) if each.text]
    own = {each.text for each in probes.prompts if probes.users_own}
    if counter := None if engine.can_tokenize else server:
        # Counting runs the text.
        texts = [(name, text) for name, text in texts if len(tokenizers[0].encode(text, True)) <= probes.room]
    for name, text in texts:
        expected = [each.encode(text, True) for each in tokenizers]
        if counter:
            difference = _other_count(counter, tokenizers[0], name, text, expected)
        else:
            difference = _other_ids(engine, tokenizers, name, text, expected)
        if difference is None:
            continue
        differs = finding("engine", *difference, remedy=server.tokenizer_remedy if server else _OTHER_TOKENS)
        if differs.cause == "bos" or text.isascii() or text in own:
            return Differences([FileFault(differs)])
        # Engines differ in how much of Unicode they know, which a built-in text may be alone in showing.
        report.faults = report.faults or [FileFault(differs, warning=True)]
    if counter:
        report.skip(f"The ids that the server makes of {len(texts)} texts: it tells only how many there are.")
    elif not report.faults:
        report.summary.append(f"The engine tokenizes all {len(texts)} texts as it should.")
    return report


def _other_ids(
    engine: Engine, tokenizers: Sequence[Tokenizer], name: str, text: str, expected: list[list[int]]
) -> tuple[str, str] | None:
    """Returns the cause and the evidence, if the engine's ids are none of the `expected` ones."""
    if (found := engine.tokenize(text, True)) in expected:
        return None
    is_framing = engine.tokenize(text, False) in (each.encode(text, False) for each in tokenizers)
    at = next((at for at, pair in enumerate(zip(found, expected[0], strict=False)) if len(set(pair)) > 1), 0)
    return "bos" if is_framing else "pretokenizer", (
        f"From token {at} on, the engine reads {name!r} as {found[at : at + 4]}, "
        f"and the model's tokenizer as {expected[0][at : at + 4]}."
    )


def _other_count(
    server: Server, tokenizer: Tokenizer, name: str, text: str, expected: list[list[int]]
) -> tuple[str, str] | None:
    """Returns the cause and the evidence, if the server's count is that of none of the `expected` ids."""
    if (found := server.count_tokens(text)) in map(len, expected):
        return None
    detail = f"The server makes {found} tokens of {name!r}, and the model's tokenizer {len(expected[0])}."
    if added := server.count_tokens(_LETTER) - len(tokenizer.encode(_LETTER, True)):
        return "bos", f"{detail} A single letter is off by {added:+} too, so it {'adds' if added > 0 else 'drops'} BOS."
    return "pretokenizer", detail


def _compare_stops(
    server: Server, model: ModelFiles, source: ModelFiles | None, file: Vocabulary, original: Vocabulary | None
) -> Differences:
    """Checks that the server stops where the file means it to, and only where the file or its source would."""
    report, problems = Differences(), []
    allowed = file.stops() | (original.stops() if original else set())
    # Where the file is wrong and the server was told better, the file leg has the finding.
    wanted = [token for token in intended_stops(original or file) if token in file.stops()]
    if not server.is_llamacpp:
        # Only llama.cpp knows a stop by its spelling.
        wanted = [token for token in wanted if token in _named_stops(source if original and source else model)]
    ends = {token: server.stops_at(token) for token in wanted}
    if None in ends.values():
        return Differences(not_checked=["Where the server stops generating: it cannot be made to choose a token."])
    if not (stops := server.listed_stops()):
        report.skip("Other tokens at which the server may stop: it does not list them.")
    if lost := [token for token in wanted if not ends[token]]:
        problems.append(f"The server goes on after {named_tokens(file, lost)}, where the model ends a reply.")
    if extra := [token for token in sorted(stops - allowed) if not _FIM_MARK.fullmatch(file.text_of(token))]:
        problems.append(f"The server stops generating at {named_tokens(file, extra)}, and the file does not.")
    if problems:
        report.fail(finding("engine", "eos", " ".join(problems), remedy=server.stops_remedy))
    elif wanted:
        report.summary.append(f"The server stops generating at {named_tokens(file, wanted)}, as it should.")
    return report


def _named_stops(model: ModelFiles) -> list[int]:
    if model.gguf:
        return read_vocabulary(model.gguf).stop_tokens
    return tokenizer.stop_tokens if (tokenizer := source_tokenizer(model)) else []


def _compare_chats(
    server: Server, file: Vocabulary, source: Vocabulary | None, own: Sequence[Prompt], encode: Encode | None
) -> Differences:
    if not (vocabularies := [each for each in (file, source) if each and each.chat_template]):
        return Differences(not_checked=["The server's chat template: the file has none."])
    templates = [server.chat_template, *(text for each in vocabularies for text in each.templates.values())]
    remedy = server.template_remedy(file.chat_template or "")
    return compare_renderings(server, "The server", vocabularies, chats_to_ask(templates, own), remedy, encode)
