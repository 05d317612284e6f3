"""Compares what a GGUF stores about its tokenizer with the source's files."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from gguf import TokenType

from logitproof.compare.findings import Finding, finding
from logitproof.errors import InputError
from logitproof.formats.prompts import Prompt
from logitproof.model.chat import render_chat, renderable_chats
from logitproof.model.json_tokenizer import OTHER_KIND
from logitproof.model.tokenizer import SPACE_MARK, SourceTokenizer
from logitproof.model.vocabulary import BYTE_LEVEL_BPE, SENTENCEPIECE, Vocabulary

# llama.cpp's converter marks these as control tokens even where the source does not.
_LOOKS_SPECIAL = re.compile(r"<[|｜].*[|｜]>|<unused.*>|<pad>|<mask>|<2mass>|\[@BOS@\]")
_PADDING = re.compile(r"\[PAD\d+\]|<dummy\d+>")


@dataclass(frozen=True)
class VocabularyFault:
    finding: Finding
    tokens: frozenset[int] = frozenset()
    """Those that it changes."""
    texts: tuple[str, str] | None = None
    """A chat, as the source and the file render it."""


def compare_vocabularies(source: SourceTokenizer, file: Vocabulary, probes: Sequence[Prompt]) -> list[VocabularyFault]:
    wanted = source.vocabulary
    if wanted.kind not in (file.kind, OTHER_KIND):
        detail = f"The tokenizer is of the kind {file.kind!r} in the file and {wanted.kind!r} in the source."
        return [VocabularyFault(finding("file", "vocabulary", detail))]
    by_token = {"vocabulary": dict(_entries(source, file)), "special_token": dict(_types(wanted, file))}
    faults = [
        VocabularyFault(finding("file", cause, next(iter(details.values()))), frozenset(details))
        for cause, details in by_token.items()
        if details and wanted.kind != OTHER_KIND
    ]
    ends = {"bos": next(_bos(source, file), None), "eos": next(_eos(source, file), None)}
    faults += [VocabularyFault(finding("file", cause, detail)) for cause, detail in ends.items() if detail]
    chat = next(_chats(wanted, file, probes), None)
    return faults + ([chat] if chat and not (chat.finding.cause == "bos" and ends["bos"]) else [])


def first_mismatch(wanted: Sequence[object], found: Sequence[object]) -> int:
    return next(index for index, pair in enumerate(zip_longest(wanted, found)) if pair[0] != pair[1])


def _entries(source: SourceTokenizer, found: Vocabulary) -> Iterator[tuple[int, str]]:
    wanted = source.vocabulary
    for token, text in enumerate(wanted.tokens):
        stored, kind = found.text_of(token), wanted.type_of(token)
        if kind == TokenType.UNUSED:
            if found.type_of(token) != TokenType.UNUSED and stored != text and not _PADDING.fullmatch(stored):
                yield token, f"Token {token} is {stored!r} in the file, but only padding in the source."
        elif stored != text and not (kind == TokenType.USER_DEFINED and stored.replace(SPACE_MARK, " ") == text):
            yield token, f"Token {token} is {stored!r} in the file and {text!r} in the source."
        elif source.has_own_scores and kind == found.type_of(token) == TokenType.NORMAL:
            score = found.scores[token] if token < len(found.scores) else 0.0
            if score != wanted.scores[token]:
                yield (
                    token,
                    f"Token {token}, {text!r}, scores {score:g} in the file, {wanted.scores[token]:g} in the source.",
                )
    if wanted.kind == BYTE_LEVEL_BPE and wanted.merges != found.merges:
        index = first_mismatch(wanted.merges, found.merges)
        merged = "".join(wanted.merges[index : index + 1]).replace(" ", "")
        token = wanted.tokens.index(merged) if merged in wanted.tokens else len(wanted.tokens) - 1
        yield (
            token,
            f"The file's {len(found.merges)} merges and the source's {len(wanted.merges)} part at number {index}.",
        )


def _types(wanted: Vocabulary, found: Vocabulary) -> Iterator[tuple[int, str]]:
    names = {int(kind): kind.name.lower() for kind in TokenType}
    for token, text in enumerate(wanted.tokens):
        kind, stored = wanted.type_of(token), found.type_of(token)
        # SentencePiece merges its way to a piece of its own, so only the ids can tell whether this matters.
        merged_anyway = wanted.kind == SENTENCEPIECE and {kind, stored} == {TokenType.USER_DEFINED, TokenType.NORMAL}
        if not (merged_anyway or _same_effect(kind, stored, text)) and found.text_of(token) == text:
            types = f"{names.get(stored, stored)} in the file, {names[kind]} in the source"
            yield token, f"Token {token}, {text!r}, is {types}."


def _same_effect(kind: int, stored: int, text: str) -> bool:
    if (kind, stored) == (TokenType.USER_DEFINED, TokenType.CONTROL):
        return bool(_LOOKS_SPECIAL.fullmatch(text))
    return kind in (stored, TokenType.UNUSED) or {kind, stored} == {TokenType.CONTROL, TokenType.UNKNOWN}


def _bos(source: SourceTokenizer, found: Vocabulary) -> Iterator[str]:
    wanted = source.vocabulary
    if found.add_bos not in (None, wanted.add_bos, source.config.add_bos_token):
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


def _chats(wanted: Vocabulary, found: Vocabulary, probes: Sequence[Prompt]) -> Iterator[VocabularyFault]:
    def fault(detail: str, texts: tuple[str, str] | None = None) -> VocabularyFault:
        bos = wanted.text_of(wanted.bos)
        only_bos = texts and bos and (bos + texts[0] == texts[1] or texts[0] == bos + texts[1])
        return VocabularyFault(finding("file", "bos" if only_bos else "chat_template", detail), texts=texts)

    if wanted.chat_template in (None, found.chat_template):
        return
    if found.chat_template is None:
        yield fault("The source has a chat template and the file has none.")
    # With the source's tokens, so that a wrong BOS is not reported a second time here.
    theirs = wanted.model_copy(update={"chat_template": found.chat_template})
    for probe, expected in renderable_chats(wanted, probes):
        try:
            actual = render_chat(theirs, probe.messages or [])
        except InputError as error:
            yield fault(f"On probe {probe.name!r} the source's template works, but in the file {error}.")
            continue
        if actual != expected:
            at = first_mismatch(expected, actual)
            around = slice(max(at - 10, 0), at + 30)
            detail = f"On probe {probe.name!r} the file renders {actual[around]!r} and the source {expected[around]!r}."
            yield fault(detail, (expected, actual))
