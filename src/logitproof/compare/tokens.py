"""Compares the ids that llama.cpp makes of a GGUF's tokenizer with those of the source's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from gguf import TokenType

from logitproof.compare.findings import FileFault, finding
from logitproof.compare.vocabularies import VocabularyFault, first_mismatch
from logitproof.formats.prompts import Prompt
from logitproof.model.chat import renderable_chats
from logitproof.model.tokenizer import SourceTokenizer, Tokenizer
from logitproof.model.vocabulary import BYTE_LEVEL_BPE, SENTENCEPIECE

_WORDS_IN_A_TEXT = 2000


@dataclass
class TokensReport:
    faults: list[FileFault]
    texts: int
    spaced_otherwise: list[str] = field(default_factory=list)
    """The probes on which llama.cpp follows SentencePiece's rule for the space before a run of text."""


def compare_tokenization(
    source: SourceTokenizer, file: Tokenizer, probes: Sequence[Prompt], stored: Sequence[VocabularyFault]
) -> TokensReport:
    """`stored` are the faults that the vocabularies showed. They come back with a text that they affect."""
    faults = {each.finding.cause: FileFault(each.finding) for each in stored}
    for each in stored:
        if each.texts:
            ids = source.encode(each.texts[0], False), source.encode(each.texts[1], False)
            faults[each.finding.cause] = FileFault(each.finding, token_ids=ids)
    # Each text goes in without BOS and EOS, which one more probe covers.
    cases = [(name, text, False) for name, text in _texts(source, file, probes, stored)]
    report = TokensReport([], len(cases))
    for name, text, add_special in cases if bos_is_disputed(source, file) else [*cases, ("BOS and EOS", "a", True)]:
        wanted, found = source.encode(text, add_special), file.encode(text, add_special)
        if wanted == found or (add_special and source.encode(text, False) != file.encode(text, False)):
            continue
        if not add_special and found == source.encode_as_sentencepiece(text):
            report.spaced_otherwise.append(name)
            continue
        position = first_mismatch(wanted, found)
        near = [ids[position : position + 3] for ids in (wanted, found)]
        cause, reason = _ends(wanted, found) if add_special else _cause(source, file, text, near, stored)
        wanted_text, found_text = ([source.vocabulary.text_of(token) for token in ids] for ids in near)
        detail = f"On probe {name!r}, llama.cpp gives {found_text} where the source gives {wanted_text}.{reason}"
        fault = faults.setdefault(cause, FileFault(finding("file", cause, detail, position=position)))
        faults[cause] = replace(fault, token_ids=fault.token_ids or (wanted, found))
    report.faults = list(faults.values())
    return report


def bos_is_disputed(source: SourceTokenizer, file: Tokenizer) -> bool:
    """Whether the source's two files disagree on adding BOS, and the GGUF follows `tokenizer_config.json`."""
    configured = source.config.add_bos_token
    return configured not in (None, source.vocabulary.add_bos) and file.vocabulary.add_bos == configured


def other_pretokenizer(source: SourceTokenizer, file: Tokenizer) -> bool:
    wanted = source.vocabulary
    return wanted.kind == BYTE_LEVEL_BPE and wanted.pretokenizer not in (None, file.vocabulary.pretokenizer)


def _texts(
    source: SourceTokenizer, file: Tokenizer, probes: Sequence[Prompt], stored: Sequence[VocabularyFault]
) -> Iterator[tuple[str, str]]:
    yield from ((probe.name, probe.text) for probe in probes if probe.text)
    yield from ((probe.name, text) for probe, text in renderable_chats(source.vocabulary, probes))
    # An added token may swallow the white space around it, which GGUF cannot record.
    added = [token.content for token in source.added_tokens.values()]
    yield "added tokens", "".join(f"a {text} b{text}\n" for text in added)
    for each in stored:
        yield from (("a changed token", source.decode(token)) for token in sorted(each.tokens)[:1])
    if other_pretokenizer(source, file):
        # Where two pre-tokenizers differ on this vocabulary at all, one of them splits one of its tokens.
        words = [
            source.decode(token) for token, kind in enumerate(source.vocabulary.token_types) if kind == TokenType.NORMAL
        ]
        for first in range(0, len(words), _WORDS_IN_A_TEXT):
            chosen = words[first : first + _WORDS_IN_A_TEXT]
            yield from (("the vocabulary's own words", gap.join(chosen)) for gap in ("\n", "1", "a"))


def _ends(wanted: list[int], found: list[int]) -> tuple[str, str]:
    return ("eos" if wanted[:1] == found[:1] and wanted[-1:] != found[-1:] else "bos"), ""


def _cause(
    source: SourceTokenizer, file: Tokenizer, text: str, near: list[list[int]], stored: Sequence[VocabularyFault]
) -> tuple[str, str]:
    wanted, found = source.vocabulary, file.vocabulary
    if touched := next((each for each in stored if each.tokens.intersection(near[0] + near[1])), None):
        return touched.finding.cause, ""
    normalized = source.normalized(text)
    if normalized != text and file.encode(normalized, False) != file.encode(text, False):
        agrees = file.encode(normalized, False) == source.encode(text, False)
        if agrees or not other_pretokenizer(source, file):
            return (
                "normalization",
                " The source normalizes text first." + " Given that text, llama.cpp agrees." * agrees,
            )
    if other_pretokenizer(source, file):
        names = f"tokenizer.ggml.pre is {found.pretokenizer!r}, but the source splits text as {wanted.pretokenizer!r}"
        return "pretokenizer", f" {names}."
    if any(each.finding.cause == "vocabulary" for each in stored):
        return "vocabulary", ""
    if wanted.kind == SENTENCEPIECE and wanted.add_space_prefix != (found.add_space_prefix is not False):
        return "pretokenizer", f" tokenizer.ggml.add_space_prefix should be {str(wanted.add_space_prefix).lower()}."
    if any(token.content in text for token in source.added_tokens.values()):
        return "special_token", " They treat an added token, or the white space around it, differently."
    if wanted.kind == SENTENCEPIECE and len(set(found.scores)) < len(set(wanted.scores)) / 2:
        return "vocabulary", " The file lacks the scores that give the order of the merges."
    if wanted.kind == BYTE_LEVEL_BPE and wanted.pretokenizer is None:
        return "pretokenizer", f" The tokens and merges are the same, so {found.pretokenizer!r} splits text otherwise."
    return "unknown", ""
