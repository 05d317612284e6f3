"""Compares a GGUF's vocabulary, chat template and tokenization with its source's."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest

from gguf import TokenType

from logitproof.compare.findings import Finding, finding
from logitproof.errors import InputError
from logitproof.formats.prompts import Prompt
from logitproof.model.chat import render_chat
from logitproof.model.tokenizer import SourceTokenizer, Tokenizer
from logitproof.model.vocabulary import Vocabulary

# Converters also mark added tokens as control when they merely look special.
_ALLOWED_TYPES: dict[int, tuple[int, ...]] = {
    TokenType.NORMAL: (TokenType.NORMAL,),
    TokenType.CONTROL: (TokenType.CONTROL, TokenType.UNKNOWN),
    TokenType.USER_DEFINED: (TokenType.USER_DEFINED, TokenType.CONTROL),
}


def compare_vocabularies(source: SourceTokenizer, file: Vocabulary, probes: Sequence[Prompt]) -> list[Finding]:
    wanted = source.vocabulary
    if file.kind != wanted.kind:
        return [finding("file", "vocabulary", f"The source's tokenizer is byte-level BPE, the file's {file.kind!r}.")]
    problems = {
        "vocabulary": _entries(wanted, file),
        "special_token": _types(wanted, file),
        "bos": _bos(wanted, file),
        "eos": _eos(source, file),
        "chat_template": _chats(wanted, file, probes),
    }
    return [finding("file", cause, detail) for cause, found in problems.items() if (detail := next(found, None))]


def compare_tokenization(source: SourceTokenizer, file: Tokenizer, probes: Sequence[Prompt]) -> list[Finding]:
    """Each text goes in without BOS and EOS, which one more probe covers."""
    texts = [(probe.name, probe.text, False) for probe in probes if probe.text]
    for name, text, add_special in (*texts, ("BOS and EOS", "a", True)):
        wanted, found = source.encode(text, add_special), file.encode(text, add_special)
        if wanted == found:
            continue
        position = _first_difference(wanted, found)
        found_text, wanted_text = (
            [source.vocabulary.text_of(token) for token in ids[position : position + 3]] for ids in (found, wanted)
        )
        cause, reason = _tokenization_cause(source, file, text, add_special)
        detail = f"On probe {name!r}, llama.cpp gives {found_text} where the source gives {wanted_text}.{reason}"
        return [finding("file", cause, detail, position=position)]
    return []


def _tokenization_cause(source: SourceTokenizer, file: Tokenizer, text: str, add_special: bool) -> tuple[str, str]:
    if add_special:
        same_start = source.encode("a", True)[:1] == file.encode("a", True)[:1]
        return ("eos" if same_start else "bos"), ""
    normalizer = source.library.normalizer
    if normalizer and file.encode(normalizer.normalize_str(text), False) == source.encode(text, False):
        return "normalization", " The source normalizes text first; given that text, llama.cpp agrees."
    wanted, found = source.vocabulary.pretokenizer, file.vocabulary.pretokenizer
    if wanted and wanted != found:
        return "pretokenizer", f" tokenizer.ggml.pre is {found!r}, but the source splits text as {wanted!r}."
    return "unknown", ""


def _first_difference(wanted: Sequence[object], found: Sequence[object]) -> int:
    return next(index for index, pair in enumerate(zip_longest(wanted, found)) if pair[0] != pair[1])


def _entries(wanted: Vocabulary, found: Vocabulary) -> Iterator[str]:
    for token, (text, kind) in enumerate(zip(wanted.tokens, wanted.token_types, strict=True)):
        if kind != TokenType.UNUSED and found.text_of(token) != text:
            yield f"Token {token} is {found.text_of(token)!r} in the file and {text!r} in the source."
    if wanted.merges != found.merges:
        index = _first_difference(wanted.merges, found.merges)
        yield f"The file's {len(found.merges)} merges and the source's {len(wanted.merges)} part at number {index}."


def _types(wanted: Vocabulary, found: Vocabulary) -> Iterator[str]:
    names = {int(kind): kind.name.lower() for kind in TokenType}
    for token, (kind, stored) in enumerate(zip_longest(wanted.token_types, found.token_types, fillvalue=1)):
        text = wanted.text_of(token)
        if kind in _ALLOWED_TYPES and stored not in _ALLOWED_TYPES[kind] and found.text_of(token) == text:
            yield f"Token {token}, {text!r}, is {names.get(stored, stored)} in the file, {names[kind]} in the source."


def _bos(wanted: Vocabulary, found: Vocabulary) -> Iterator[str]:
    if found.add_bos not in (None, wanted.add_bos):
        yield ("The file adds a BOS token and the source does not." if found.add_bos else "The file adds no BOS token.")
    if wanted.bos is not None and found.bos != wanted.bos:
        yield f"BOS is token {found.bos} in the file and {wanted.bos} in the source."


def _eos(source: SourceTokenizer, found: Vocabulary) -> Iterator[str]:
    wanted = source.vocabulary
    if found.add_eos not in (None, wanted.add_eos):
        yield (
            "The file adds an EOS token and the source does not." if found.add_eos else "The file adds no EOS token."
        )
    if wanted.eos is not None and (
        found.eos not in source.stop_tokens or wanted.eos not in (found.eos, found.end_of_turn)
    ):
        yield f"EOS is token {found.eos} in the file and {wanted.eos}, {wanted.text_of(wanted.eos)!r}, in the source."


def _chats(wanted: Vocabulary, found: Vocabulary, probes: Sequence[Prompt]) -> Iterator[str]:
    if wanted.chat_template in (None, found.chat_template):
        return
    if found.chat_template is None:
        yield "The source has a chat template and the file has none."
    for probe in probes:
        if not probe.messages:
            continue
        try:
            expected = render_chat(wanted, probe.messages)
        except InputError:
            # Templates may refuse a chat, such as one with a system message.
            continue
        try:
            actual = render_chat(wanted.model_copy(update={"chat_template": found.chat_template}), probe.messages)
        except InputError as error:
            yield f"On probe {probe.name!r} the source's template works, but in the file {error}."
            continue
        if actual != expected:
            at = _first_difference(expected, actual)
            around = slice(max(at - 10, 0), at + 30)
            yield f"On probe {probe.name!r} the file renders {actual[around]!r} and the source {expected[around]!r}."
