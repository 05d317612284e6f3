"""What llama.cpp does to every vocabulary, whatever the file says, and how each of these limits shows in the ids."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from logitproof.engines.llamacpp.tokenizer import LlamaCppTokenizer
from logitproof.model.tokenizer import PHI3_KEEPS_SPACE, SourceTokenizer
from logitproof.model.vocabulary import SENTENCEPIECE, WORDPIECE, Vocabulary
from logitproof.verify.file.tokenizer.vocabularies import first_mismatch

_SHOWN_TOKENS = 3


@dataclass(frozen=True)
class TokenMismatch:
    text: str
    wanted: list[int]
    found: list[int]

    @property
    def position(self) -> int:
        return first_mismatch(self.wanted, self.found)

    @property
    def tokens(self) -> set[int]:
        """Returns the tokens that one side has more often than the other."""
        return set(self._surplus)

    @property
    def distance(self) -> int:
        return self._surplus.total() + (self.wanted != self.found)

    @cached_property
    def _surplus(self) -> Counter[int]:
        wanted, found = Counter(self.wanted), Counter(self.found)
        return (wanted - found) + (found - wanted)

    def describe(self, name: str, vocabulary: Vocabulary) -> str:
        shown = slice(self.position, self.position + _SHOWN_TOKENS)
        wanted, found = ([vocabulary.text_of(token) for token in ids[shown]] for ids in (self.wanted, self.found))
        return f"On {name!r}, llama.cpp gives {found} where the source gives {wanted}."


@dataclass(frozen=True)
class Limit:
    cause: str
    reason: str
    mismatch: TokenMismatch
    disputed: bool = False
    """Whether another of the source's own files takes llama.cpp's side."""


class Limits:
    def __init__(self, source: SourceTokenizer, file: LlamaCppTokenizer) -> None:
        self._source, self._file = source, file

    def shown_by(self, mismatch: TokenMismatch) -> list[Limit]:
        """Returns the known limits that account for all of the mismatch, or none."""
        source, text = self._source, mismatch.text
        if (normalized := source.normalized(text)) != text:
            rest = TokenMismatch(normalized, mismatch.wanted, self._file.encode(normalized, add_special=False))
            if rest.distance < mismatch.distance:
                others = self._on_normal_text(rest) if rest.distance else []
                runs = "only approximates" if source.vocabulary.kind == WORDPIECE else "does not run"
                reason = f"The source normalizes text first, and llama.cpp {runs} its normalizer."
                return [Limit("normalization", reason, mismatch), *others] if others or not rest.distance else []
        return self._on_normal_text(mismatch)

    def _on_normal_text(self, mismatch: TokenMismatch) -> list[Limit]:
        source, vocabulary = self._source, self._source.vocabulary
        if mismatch.found == source.encode_as_sentencepiece(mismatch.text):
            reason = (
                "llama.cpp puts a space before every run of text as SentencePiece does, and tokenizer.json does not."
            )
            return [Limit("pretokenizer", reason, mismatch, disputed=source.has_own_scores)]
        if spelled := sorted(self._special_by_spelling.intersection(mismatch.found)):
            stops = " It also stops generating there." if spelled[0] in vocabulary.stops_by_spelling() else ""
            reason = f"llama.cpp takes {vocabulary.text_of(spelled[0])!r} for a special token by its spelling.{stops}"
            return [Limit("special_token", reason, mismatch)]
        for index in sorted({*mismatch.wanted, *mismatch.found} & source.added_tokens.keys()):
            token = source.added_tokens[index]
            gets_a_space = token.normalized and vocabulary.kind == SENTENCEPIECE
            strips_otherwise = token.rstrip != (self._file.strips_like_phi3 and token.content not in PHI3_KEEPS_SPACE)
            if token.lstrip or strips_otherwise or token.single_word or gets_a_space:
                reason = f"The source has its own rule for the text around {token.content!r}, which GGUF cannot record."
                return [Limit("special_token", reason, mismatch)]
        return []

    @cached_property
    def _special_by_spelling(self) -> set[int]:
        return self._file.roles().special - self._source.added_tokens.keys()
