"""Compares the ids that llama.cpp makes of a GGUF's tokenizer with those of the source's.

A difference is the file's if its stored vocabulary explains it, or if changing one of its keys brings llama.cpp nearer
to the source. Each such change is tried in llama.cpp itself. What remains after them, no GGUF can mend.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from gguf import TokenType

from logitproof.engines.llamacpp.loading import Overrides
from logitproof.engines.llamacpp.tokenizer import LlamaCppTokenizer
from logitproof.errors import LoadError
from logitproof.formats.prompts import Prompt
from logitproof.formats.thresholds import threshold
from logitproof.model.chat import renderable_chats
from logitproof.model.json_tokenizer import OTHER_KIND
from logitproof.model.pretokenizers import PRETOKENIZERS, split_alike, splitting_sample
from logitproof.model.tokenizer import SPACE_MARK, SourceTokenizer
from logitproof.model.vocabulary import (
    BYTE_LEVEL_BPE,
    GEMMA4_BPE,
    NAME,
    PHI3_NAME,
    PRETOKENIZER_KEY,
    SENTENCEPIECE,
    WORDPIECE,
    Vocabulary,
    key_of,
)
from logitproof.results.causes import key_remedy
from logitproof.results.findings import Blame, Differences, FileFault, finding
from logitproof.verify.file.tokenizer.limits import Limits, TokenMismatch
from logitproof.verify.file.tokenizer.vocabularies import VocabularyFault, loosely_typed

_WORDS_IN_A_TEXT = 2000
_TEXTS_FOR_A_SEARCH = 64
_RARE_LETTER = "\N{EGYPTIAN HIEROGLYPH A001}"
_SPACE_PREFIX_KEY = "tokenizer.ggml.add_space_prefix"


@dataclass(frozen=True)
class _Text:
    name: str
    text: str
    users_own: bool = False


@dataclass(frozen=True)
class KeyChange:
    cause: str
    key: str
    value: bool | int | str
    reason: str


class TokenizationComparison:
    def __init__(self, source: SourceTokenizer, file: LlamaCppTokenizer, stored: Sequence[VocabularyFault]) -> None:
        """`stored` are the faults that the vocabularies showed. They come back with a text that they affect."""
        self._source, self._file, self._stored = source, file, [each for each in stored if not each.warning]
        self._faults = {("file", each.finding.cause): FileFault(each.finding) for each in self._stored}
        self._differences = Differences([each for each in stored if each.warning])
        self._loose = loosely_typed(source.vocabulary, file.vocabulary)
        self._wanted: dict[_Text, list[int]] = {}
        self._mended: Overrides = dict(file.overrides)

    def compare(self, built_in: Sequence[Prompt], users_own: Sequence[Prompt]) -> Differences:
        """Compares the ids of each text, and leaves the file's tokenizer running with the keys that mend it."""
        texts = self._texts(built_in, users_own)
        # Each text goes in without BOS and EOS, which are compared apart.
        self._wanted = {each: self._source.encode(each.text, add_special=False) for each in texts}
        mismatches = self._mismatches()
        for change in list(key_changes(self._source, self._file)):
            mismatches = self._try(change, mismatches)
        if mismatches and self._source.vocabulary.kind == BYTE_LEVEL_BPE and not self._source.vocabulary.pretokenizer:
            mismatches = self._try_every_pretokenizer(mismatches)
        self._file.override(self._mended)
        self._explain(mismatches)
        if not self._differences.failed() and all(each.warning for each in self._faults.values()):
            agreeing = len(self._wanted) - len(mismatches)
            self._differences.summary.append(f"{agreeing} of {len(self._wanted)} texts give the same token ids.")
            if self._has_other_pretokenizer():
                name = self._file.vocabulary.pretokenizer
                self._differences.skip(f"Other texts: the pre-tokenizer {name!r} is not known to be the source's.")
        self._differences.faults += self._faults.values()
        return self._differences

    def _has_other_pretokenizer(self) -> bool:
        wanted, found = self._source.vocabulary, self._file.vocabulary
        return wanted.kind == BYTE_LEVEL_BPE and not (
            wanted.pretokenizer and split_alike(wanted.pretokenizer, found.pretokenizer)
        )

    def _texts(self, built_in: Sequence[Prompt], users_own: Sequence[Prompt]) -> Iterator[_Text]:
        source, vocabulary = self._source, self._source.vocabulary
        for prompts, own in ((users_own, True), (built_in, False)):
            yield from (_Text(each.name, each.text, own) for each in prompts if each.text)
            yield from (_Text(each.name, text, own) for each, text in renderable_chats(vocabulary, prompts))
        # An added token may swallow the white space around it. People type a space where SentencePiece stores a mark.
        added = [token.content for token in source.added_tokens.values()]
        spelled = [text.replace(SPACE_MARK, " ") for text in added] if vocabulary.kind == SENTENCEPIECE else added
        yield _Text("added tokens", "".join(f"a {text} b{text}\n" for text in spelled))
        if merged := [vocabulary.text_of(each) for each in sorted(self._loose - source.added_tokens.keys())]:
            yield _Text("tokens of another type", "".join(f"a{text} b ".replace(SPACE_MARK, " ") for text in merged))
        if vocabulary.kind == WORDPIECE:
            yield _Text("an unknown word", _RARE_LETTER)
        for each in self._stored:
            yield from (_Text("a changed token", source.decode(token)) for token in sorted(each.tokens)[:1])
        if self._file.vocabulary.pretokenizer != vocabulary.pretokenizer and vocabulary.kind == BYTE_LEVEL_BPE:
            yield _Text("mixed characters", splitting_sample())
        if self._has_other_pretokenizer():
            # Where two pre-tokenizers differ on this vocabulary at all, one of them splits one of its tokens.
            words = [
                source.decode(token) for token, kind in enumerate(vocabulary.token_types) if kind == TokenType.NORMAL
            ]
            for first in range(0, len(words), _WORDS_IN_A_TEXT):
                chosen = words[first : first + _WORDS_IN_A_TEXT]
                yield from (_Text("the vocabulary's own words", gap.join(chosen)) for gap in ("\n", "1", "a"))

    def _mismatches(self, change: Overrides | None = None, texts: Sequence[_Text] = ()) -> dict[_Text, TokenMismatch]:
        self._file.override({**self._mended, **(change or {})})
        found = {each: self._file.encode(each.text, add_special=False) for each in texts or self._wanted}
        return {
            each: TokenMismatch(each.text, self._wanted[each], ids)
            for each, ids in found.items()
            if ids != self._wanted[each]
        }

    def _try(self, change: KeyChange, before: dict[_Text, TokenMismatch]) -> dict[_Text, TokenMismatch]:
        if not before:
            return before
        try:
            after = self._mismatches({change.key: change.value})
        except LoadError:
            return before
        if _distance(after) >= _distance(before):
            return before
        text = next(each for each in before if each not in after or after[each].distance < before[each].distance)
        mismatch = before[text]
        detail = f"{mismatch.describe(text.name, self._source.vocabulary)} {change.reason}"
        found = finding("file", change.cause, detail, None, mismatch.position, key_remedy({change.key: change.value}))
        self._differences.fail(found, (mismatch.wanted, mismatch.found))
        self._mended = {**self._mended, change.key: change.value}
        return after

    def _try_every_pretokenizer(self, before: dict[_Text, TokenMismatch]) -> dict[_Text, TokenMismatch]:
        """Looks for the pre-tokenizer that best fits a source whose way of splitting we do not recognize."""
        sample = list(self._wanted)[:_TEXTS_FOR_A_SEARCH]
        names = dict.fromkeys(each.name for each in PRETOKENIZERS)
        best = min(names, key=lambda name: _distance(self._mismatches({PRETOKENIZER_KEY: name}, sample)))
        # A name that is only nearer may still be wrong, where the file's own is llama.cpp's copy of the source's rule.
        if self._file.vocabulary.pretokenizer not in (None, "default"):
            left, limits = self._mismatches({PRETOKENIZER_KEY: best}).values(), Limits(self._source, self._file)
            if not all(map(limits.shown_by, left)):
                return before
        reason = f"With {best!r} as {PRETOKENIZER_KEY}, llama.cpp follows the source better."
        return self._try(KeyChange("pretokenizer", PRETOKENIZER_KEY, best, reason), before)

    def _explain(self, mismatches: dict[_Text, TokenMismatch]) -> None:
        limits = Limits(self._source, self._file)
        for text, mismatch in mismatches.items():
            touched = next((each for each in self._stored if each.tokens & mismatch.tokens), None)
            if touched:
                self._note(text, mismatch, "file", touched.finding.cause)
            elif mistyped := self._loose & {*mismatch.tokens, *mismatch.found[max(mismatch.position - 1, 0) :][:3]}:
                reason = f"Token {min(mistyped)} is an added token on one side only."
                self._note(text, mismatch, "file", "special_token", reason)
            elif shown := limits.shown_by(mismatch):
                for limit in shown:
                    self._note(text, limit.mismatch, "engine", limit.cause, limit.reason, limit.disputed)
            elif any(each.finding.cause == "vocabulary" for each in self._stored):
                self._note(text, mismatch, "file", "vocabulary")
            else:
                mostly = len(mismatches) > threshold("file.most_texts_differing") * len(self._wanted)
                self._note_unexplained(text, mismatch, mostly=mostly)

    def _note_unexplained(self, text: _Text, mismatch: TokenMismatch, mostly: bool) -> None:
        wanted, found = self._source.vocabulary, self._file.vocabulary
        if wanted.kind == SENTENCEPIECE and not (self._source.has_own_scores or found.merges):
            self._note(text, mismatch, "file", "vocabulary", "The file's scores do not give the order of the merges.")
        elif wanted.kind == OTHER_KIND and mostly:
            self._note(text, mismatch, "file", "vocabulary", "Most texts differ.")
        elif wanted.kind == OTHER_KIND or (self._has_other_pretokenizer() and not wanted.pretokenizer):
            if self._differences.complete:
                difference = mismatch.describe(text.name, wanted)
                self._differences.inconclusive(f"Whether the file or llama.cpp is to blame for this: {difference}")
        else:
            reason = "The file's tokens and keys are right, but llama.cpp's own code splits this text otherwise."
            self._note(text, mismatch, "engine", "pretokenizer", reason)

    def _note(
        self, text: _Text, mismatch: TokenMismatch, blame: Blame, cause: str, reason: str = "", disputed: bool = False
    ) -> None:
        """Keeps one fault for each cause. The user's own texts come first, so theirs is the one that is kept."""
        detail = f"{mismatch.describe(text.name, self._source.vocabulary)} {reason}".rstrip()
        warning = blame == "engine" and (disputed or not text.users_own)
        fault = FileFault(finding(blame, cause, detail, position=mismatch.position), warning=warning)
        kept = self._faults.setdefault((blame, cause), fault)
        kept = fault if kept.warning and not warning else kept
        self._faults[blame, cause] = replace(kept, token_ids=kept.token_ids or (mismatch.wanted, mismatch.found))


def key_changes(source: SourceTokenizer, file: LlamaCppTokenizer) -> Iterator[KeyChange]:
    """Yields the keys on which llama.cpp's tokenizing depends, where they are not what the source calls for."""
    wanted, found = source.vocabulary, file.vocabulary
    if wanted.kind == BYTE_LEVEL_BPE and wanted.pretokenizer not in (None, found.pretokenizer):
        reason = f"{PRETOKENIZER_KEY} is {found.pretokenizer!r}, but the source splits text as {wanted.pretokenizer!r}."
        yield KeyChange("pretokenizer", PRETOKENIZER_KEY, str(wanted.pretokenizer), reason)
    prefixed = found.kind == SENTENCEPIECE if found.add_space_prefix is None else found.add_space_prefix
    if wanted.kind == SENTENCEPIECE and wanted.add_space_prefix != prefixed:
        reason = f"Only the {'file' if prefixed else 'source'} puts a space before a text."
        yield KeyChange("pretokenizer", _SPACE_PREFIX_KEY, not prefixed, reason)
    if source.merges and found.merges and found.kind != GEMMA4_BPE:
        reason = f"As {found.kind!r}, llama.cpp does not apply the file's merges to SentencePiece's pieces."
        yield KeyChange("vocabulary", key_of("kind"), GEMMA4_BPE, reason)
    if wanted.kind == WORDPIECE:
        for name, value in _normalizer(wanted).items():
            if _normalizer(found)[name] != value:
                reason = "The file declares another normalizer."
                yield KeyChange("normalization", key_of(name), value, reason)
        if wanted.unknown is not None and wanted.unknown != found.unknown:
            reason = "The file has another token for unknown words."
            yield KeyChange("special_token", key_of("unknown"), wanted.unknown, reason)
    if (strips := source.strips_like_phi3()) != file.strips_like_phi3:
        reason = (
            f"In the source, special tokens {'swallow' if strips else 'keep'} the white space after them. "
            f"llama.cpp lets them swallow it exactly when {NAME} contains 'phi3' or 'phi-3'."
        )
        yield KeyChange("special_token", NAME, PHI3_NAME if strips else "model", reason)


def _normalizer(vocabulary: Vocabulary) -> dict[str, bool]:
    """Returns a WordPiece's switches, with llama.cpp's defaults for those that are not stated."""
    lowercase, strips = vocabulary.lowercase is not False, vocabulary.strip_accents
    return {"lowercase": lowercase, "strip_accents": lowercase if strips is None else strips}


def _distance(mismatches: dict[_Text, TokenMismatch]) -> int:
    return sum(each.distance for each in mismatches.values())
