"""What can be told of a server, or of a user's build of llama.cpp, before it computes anything."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress

from logitproof.engines.probes import Probes, open_tokenizer, tokenizer_probes
from logitproof.engines.server import ServerBackend
from logitproof.engines.server_client import ServerRefusal
from logitproof.errors import InputError
from logitproof.formats.prompts import Message, Prompt
from logitproof.model.chat import render_chat
from logitproof.model.model import ModelFiles
from logitproof.model.tokenizer import Tokenizer
from logitproof.model.vocabulary import Vocabulary, read_vocabulary
from logitproof.results.findings import Differences, FileFault, Finding, finding

_CHATS = [
    [Message(role="user", content="Name a colour.")],
    [
        Message(role="system", content="Answer briefly."),
        Message(role="user", content="Name a colour."),
        Message(role="assistant", content="Green."),
        Message(role="user", content="Another."),
    ],
]
_OTHER_TOKENS = "Start it without overriding the file's tokenizer keys, or use a newer build of llama.cpp."


def other_file(server: ServerBackend) -> Finding | None:
    """By the sizes that the server tells. A file of the same sizes shows when its first token is compared."""
    theirs, extent, file = server.sizes, server.model.extent, server.model.gguf
    if theirs is None:
        return None
    sizes = {"tokens": (theirs.n_vocab, extent.vocab_size), "values in a row": (theirs.n_embd, extent.width)}
    # Of a file in another dialect, a server may load only a part.
    if file and theirs.n_params and theirs.size and not (file.adaptation or file.media_tensors):
        sizes["weights"] = theirs.n_params, sum(math.prod(each.shape) for each in file.tensors.values())
        sizes["bytes of weights"] = theirs.size, sum(each.nbytes for each in file.tensors.values())
    for what, (served, own) in sizes.items():
        if served != own:
            return finding("engine", "wrong_model", f"The server's model has {served:,} {what}, and this file {own:,}.")
    return None


def compare_tokens(
    encode: Callable[[str, bool], list[int]], file: ModelFiles, source: ModelFiles | None, probes: Probes
) -> Differences:
    """An engine is right if it agrees with the source, or with the pinned llama.cpp."""
    report = Differences()
    texts = [(each.name, each.text) for each in (*tokenizer_probes(), *probes.prompts) if each.text]
    own = {each.text for each in probes.prompts if probes.users_own}
    with ExitStack() as stack:
        tokenizers: list[Tokenizer] = []
        for owner in [None, source] if source else [None]:
            with suppress(InputError):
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


def compare_chats(server: ServerBackend) -> Differences:
    report, file = Differences(), server.model.gguf
    vocabulary = read_vocabulary(file) if file else None
    if not (vocabulary and vocabulary.chat_template):
        report.skip("The server's chat template: the file has none.")
        return report
    compared = 0
    for messages in _CHATS:
        if not (expected := list(_renderings(vocabulary, messages))):
            continue
        try:
            found = _undated(server.client.render([each.as_given() for each in messages]), vocabulary)
        except ServerRefusal as refusal:
            report.skip(f"The server's chat template: {refusal}")
            return report
        if found not in expected:
            detail = f"The server renders a chat as {found[:200]!r}, and the file's template as {expected[0][:200]!r}."
            if server.properties.chat_template.strip() == vocabulary.chat_template.strip():
                remedy = "Start it with --jinja, so that it runs the file's template, or send it token ids."
                report.warn(finding("engine", "chat_template", detail, remedy=remedy))
            else:
                remedy = "Start it without --chat-template or --chat-template-file."
                report.fail(finding("engine", "chat_template", detail, remedy=remedy))
            return report
        compared += 1
    report.summary += [f"The server renders {compared} chats as the file's template does."] * bool(compared)
    return report


def _renderings(vocabulary: Vocabulary, messages: list[Message]) -> Iterator[str]:
    """A server has its own default for thinking. A template may refuse a chat."""
    for switches in ({}, {"enable_thinking": True}, {"enable_thinking": False}):
        with suppress(InputError):
            yield _undated(
                render_chat(vocabulary, Prompt("", "", messages=messages, chat_template_kwargs=switches)), vocabulary
            )


def _undated(text: str, vocabulary: Vocabulary) -> str:
    """A template may write today's date, and a server leaves the first BOS to its tokenizer."""
    text = text.removeprefix(vocabulary.text_of(vocabulary.bos) or "")
    return re.sub(r"\d{4}-\d\d-\d\d|\d\d? [A-Z][a-z]+ \d{4}|[A-Z][a-z]+ \d\d?, \d{4}", "DATE", text)
