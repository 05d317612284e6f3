"""Compares the tokens, merges and scores that a GGUF stores with the source's files."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from gguf import TokenType

from logitproof.model.json_tokenizer import OTHER_KIND
from logitproof.model.tokenizer import SPACE_MARK, SourceTokenizer
from logitproof.model.vocabulary import BYTE_LEVEL_BPE, GEMMA4_VISIBLE, SENTENCEPIECE, WORDPIECE, Vocabulary
from logitproof.results.findings import FileFault, finding

# llama.cpp's converter marks these as control tokens even where the source does not.
_LOOKS_SPECIAL = re.compile(r"<[|｜].*[|｜]>|<unused.*>|<pad>|<mask>|<2mass>|\[@BOS@\]")
_PADDING = re.compile(r"▁?\[PAD\d+\]|<dummy\d+>")
_TYPE_NAMES = {int(kind): kind.name.lower() for kind in TokenType}


@dataclass(frozen=True)
class VocabularyFault(FileFault):
    tokens: frozenset[int] = frozenset()
    """The tokens that it changes."""


def is_same_kind(source: SourceTokenizer, file: Vocabulary) -> bool:
    """Says whether both tokenize by one method. GGUF can hold SentencePiece with scores, or with merges."""
    return source.vocabulary.kind in (file.kind, OTHER_KIND) or bool(source.merges and file.merges)


def compare_vocabularies(
    source: SourceTokenizer, file: Vocabulary, special: Collection[int] = ()
) -> list[VocabularyFault]:
    """Compares the tokens and their types. `special` are those that llama.cpp treats as special, also by spelling."""
    wanted = source.vocabulary
    if not is_same_kind(source, file):
        detail = f"The tokenizer is of the kind {file.kind!r} in the file and {wanted.kind!r} in the source."
        return [VocabularyFault(finding("file", "vocabulary", detail))]
    if wanted.kind == OTHER_KIND:
        return []
    types = dict(_types(wanted, file))
    plain = {token for token in special if file.type_of(token) == TokenType.NORMAL}
    repaired = {
        token: f"{types.pop(token)} llama.cpp goes by this token's spelling, so only other engines can be misled."
        for token in sorted(types.keys() & (plain | file.stops_by_spelling()))
    }
    groups = (("vocabulary", dict(_entries(source, file)), False), ("special_token", types, False))
    return [
        VocabularyFault(finding("file", cause, _first_of(details)), tokens=frozenset(details), warning=warning)
        for cause, details, warning in (*groups, ("special_token", repaired, True))
        if details
    ]


def loosely_typed(wanted: Vocabulary, found: Vocabulary) -> set[int]:
    """Returns SentencePiece's tokens that are added on one side only. Only the ids can tell whether that matters."""
    loose = {TokenType.USER_DEFINED, TokenType.NORMAL}
    types = enumerate(zip(wanted.token_types, found.token_types, strict=False))
    return {token for token, pair in types if wanted.kind == SENTENCEPIECE and pair[0] != pair[1] and {*pair} == loose}


def first_mismatch(wanted: Sequence[object], found: Sequence[object]) -> int:
    return next(index for index, pair in enumerate(zip_longest(wanted, found)) if pair[0] != pair[1])


def _first_of(details: dict[int, str]) -> str:
    first, others = next(iter(details.values())), len(details) - 1
    return f"{first} {others:,} more token{'s differ' if others > 1 else ' differs'}." if others else first


def _entries(source: SourceTokenizer, found: Vocabulary) -> Iterator[tuple[int, str]]:
    wanted = source.vocabulary
    for token, text in enumerate(wanted.tokens):
        stored, kind = found.text_of(token), wanted.type_of(token)
        if kind == TokenType.UNUSED:
            if found.type_of(token) != TokenType.UNUSED and stored != text and not _PADDING.fullmatch(stored):
                yield token, f"Token {token} is {stored!r} in the file, but only padding in the source."
        elif stored != text and not _spelled_alike(wanted, token, stored):
            yield token, f"Token {token} is {stored!r} in the file and {text!r} in the source."
        elif source.has_own_scores and not found.merges and kind == found.type_of(token) == TokenType.NORMAL:
            score = found.scores[token] if token < len(found.scores) else 0.0
            if score != wanted.scores[token]:
                scores = f"{score:g} in the file, {wanted.scores[token]:g} in the source"
                yield token, f"Token {token}, {text!r}, scores {scores}."
    has_merges = (wanted.kind == BYTE_LEVEL_BPE or found.merges) and wanted.kind != WORDPIECE
    if has_merges and not source.merges_alike(found.merges):
        merges = list(source.merges) or wanted.merges
        index = first_mismatch(merges, found.merges)
        merged = "".join(merges[index : index + 1]).replace(" ", "")
        token = wanted.tokens.index(merged) if merged in wanted.tokens else len(wanted.tokens) - 1
        counts = f"The file has {len(found.merges)} merges and the source {len(merges)}"
        yield token, f"The merge lists first differ at index {index}. {counts}."


def _spelled_alike(wanted: Vocabulary, token: int, stored: str) -> bool:
    text = wanted.text_of(token)
    if wanted.type_of(token) == TokenType.USER_DEFINED:
        if wanted.kind == WORDPIECE:
            return text == SPACE_MARK + stored
        return stored.replace(SPACE_MARK, " ") == text.replace(SPACE_MARK, " ")
    # Converters differ on whether WordPiece's spare tokens, such as [unused0], get the mark that starts a word.
    return wanted.kind == WORDPIECE and bool(re.fullmatch(r"\[\w+\]", stored)) and text == SPACE_MARK + stored


def _types(wanted: Vocabulary, found: Vocabulary) -> Iterator[tuple[int, str]]:
    loose = loosely_typed(wanted, found)
    for token, text in enumerate(wanted.tokens):
        kind, stored = wanted.type_of(token), found.type_of(token)
        if kind != stored and not (token in loose or _same_effect(kind, stored, text)) and found.text_of(token) == text:
            types = f"{_TYPE_NAMES.get(stored, stored)} in the file, {_TYPE_NAMES[kind]} in the source"
            yield token, f"Token {token}, {text!r}, is {types}."


def _same_effect(kind: int, stored: int, text: str) -> bool:
    if (kind, stored) == (TokenType.USER_DEFINED, TokenType.CONTROL):
        return bool(_LOOKS_SPECIAL.fullmatch(text))
    if (kind, stored) == (TokenType.CONTROL, TokenType.USER_DEFINED):
        return text in GEMMA4_VISIBLE
    return kind == TokenType.UNUSED or {kind, stored} == {TokenType.CONTROL, TokenType.UNKNOWN}
