"""Compares what a GGUF stores about its tokenizer with the source's files."""

import re
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from gguf import TokenType

from logitproof.compare.findings import Finding, finding
from logitproof.errors import InputError
from logitproof.formats.prompts import Prompt
from logitproof.model.chat import render_chat, renderable_chats
from logitproof.model.tokenizer import SourceTokenizer
from logitproof.model.vocabulary import Vocabulary

# llama.cpp's converter marks these as control tokens even where the source does not.
_LOOKS_SPECIAL = re.compile(r"<[|｜].*[|｜]>|<unused.*>|<pad>|<mask>|<2mass>|\[@BOS@\]")
_PADDING = re.compile(r"\[PAD\d+\]|<dummy\d+>")


def compare_vocabularies(source: SourceTokenizer, file: Vocabulary, probes: Sequence[Prompt]) -> list[Finding]:
    wanted = source.vocabulary
    if file.kind != wanted.kind:
        return [finding("file", "vocabulary", f"The source's tokenizer is byte-level BPE, the file's {file.kind!r}.")]
    problems = {
        "vocabulary": _entries(wanted, file),
        "special_token": _types(wanted, file),
        "bos": _bos(source, file),
        "eos": _eos(source, file),
        "chat_template": _chats(wanted, file, probes),
    }
    return [finding("file", cause, detail) for cause, found in problems.items() if (detail := next(found, None))]


def first_mismatch(wanted: Sequence[object], found: Sequence[object]) -> int:
    return next(index for index, pair in enumerate(zip_longest(wanted, found)) if pair[0] != pair[1])


def _entries(wanted: Vocabulary, found: Vocabulary) -> Iterator[str]:
    for token, text in enumerate(wanted.tokens):
        stored = found.text_of(token)
        if wanted.type_of(token) != TokenType.UNUSED:
            if stored != text:
                yield f"Token {token} is {stored!r} in the file and {text!r} in the source."
        elif found.type_of(token) != TokenType.UNUSED and not _PADDING.fullmatch(stored):
            yield f"Token {token} is {stored!r} in the file, but only padding in the source."
    if wanted.merges != found.merges:
        index = first_mismatch(wanted.merges, found.merges)
        yield f"The file's {len(found.merges)} merges and the source's {len(wanted.merges)} part at number {index}."


def _types(wanted: Vocabulary, found: Vocabulary) -> Iterator[str]:
    names = {int(kind): kind.name.lower() for kind in TokenType}
    for token, text in enumerate(wanted.tokens):
        kind, stored = wanted.type_of(token), found.type_of(token)
        if not _same_effect(kind, stored, text) and found.text_of(token) == text:
            yield f"Token {token}, {text!r}, is {names.get(stored, stored)} in the file, {names[kind]} in the source."


def _same_effect(kind: int, stored: int, text: str) -> bool:
    if (kind, stored) == (TokenType.USER_DEFINED, TokenType.CONTROL):
        return bool(_LOOKS_SPECIAL.fullmatch(text))
    return kind in (stored, TokenType.UNUSED) or (kind, stored) == (TokenType.CONTROL, TokenType.UNKNOWN)


def _bos(source: SourceTokenizer, found: Vocabulary) -> Iterator[str]:
    wanted = source.vocabulary
    if found.add_bos not in (None, wanted.add_bos, source.configured_add_bos):
        yield "The file adds a BOS token and the source does not." if found.add_bos else "The file adds no BOS token."
    matters = found.bos is not None or wanted.add_bos or "bos_token" in (wanted.chat_template or "")
    if matters and wanted.bos not in (None, found.bos):
        yield f"BOS is token {found.bos} in the file and {wanted.bos} in the source."


def _eos(source: SourceTokenizer, found: Vocabulary) -> Iterator[str]:
    wanted = source.vocabulary
    if found.add_eos not in (None, wanted.add_eos):
        yield "The file adds an EOS token and the source does not." if found.add_eos else "The file adds no EOS token."
    if wanted.eos is not None and (found.eos not in source.stop_tokens or wanted.eos not in found.stop_tokens):
        yield f"EOS is token {found.eos} in the file and {wanted.eos}, {wanted.text_of(wanted.eos)!r}, in the source."
    for token in found.stop_tokens:
        if token not in source.stop_tokens and wanted.type_of(token) == TokenType.NORMAL:
            yield f"The file ends a turn at token {token}, {wanted.text_of(token)!r}, an ordinary one in the source."


def _chats(wanted: Vocabulary, found: Vocabulary, probes: Sequence[Prompt]) -> Iterator[str]:
    if wanted.chat_template in (None, found.chat_template):
        return
    if found.chat_template is None:
        yield "The source has a chat template and the file has none."
    # With the source's tokens, so that a wrong BOS is not reported a second time here.
    theirs = wanted.model_copy(update={"chat_template": found.chat_template})
    for probe, expected in renderable_chats(wanted, probes):
        try:
            actual = render_chat(theirs, probe.messages or [])
        except InputError as error:
            yield f"On probe {probe.name!r} the source's template works, but in the file {error}."
            continue
        if actual != expected:
            at = first_mismatch(expected, actual)
            around = slice(max(at - 10, 0), at + 30)
            yield f"On probe {probe.name!r} the file renders {actual[around]!r} and the source {expected[around]!r}."
