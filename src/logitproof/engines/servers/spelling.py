"""Turns ids into text for a server that takes no ids, and the text of its answers back into ids."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import groupby

from gguf import TokenType

from logitproof.model.tokenizer import Tokenizer

_BROKEN = "\N{REPLACEMENT CHARACTER}"
_LETTER = "a"


class Spelling:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._vocabulary = tokenizer, tokenizer.vocabulary
        framed, bare = tokenizer.encode(_LETTER, True), tokenizer.encode(_LETTER, False)
        self._start = framed[: framed.index(bare[0])] if bare and bare[0] in framed else []
        """The tokens that the server puts before every text."""
        self._bare_letter, self._is_prefixed = bare, self._vocabulary.spell(bare).startswith(" ")
        self._has_seen_a_space = False

    def follow(self, count_tokens: Callable[[str], int]) -> None:
        """Adds or drops BOS as a server does, so that such a fault does not keep its predictions from being judged."""
        added, bos = count_tokens(_LETTER) - len(self._bare_letter), self._vocabulary.bos
        if bos is not None and added in (0, 1):
            self._start = [bos] * added

    def text_of(self, token_ids: Sequence[int]) -> str | None:
        """Returns the text that becomes exactly these ids, if there is one."""
        return next((text for text in self._spellings(token_ids) if text and self._encode(text) == token_ids), None)

    def respelled(self, token_ids: Sequence[int]) -> list[int]:
        """Returns these ids if a text has them, and otherwise the ids of what they spell."""
        return list(token_ids) if self.text_of(token_ids) else self._encode(self._spellings(token_ids)[-1])

    def id_of(self, text: str) -> int | None:
        """Returns the token that a server means by this text, unless that could be any of several."""
        self._has_seen_a_space |= text.startswith(" ") and not text.isspace()
        # Some servers decode each token as a text of its own, from which SentencePiece removes the first space.
        if self._is_prefixed and not self._has_seen_a_space and f" {text}" in self._ids:
            return None
        return self._ids.get(text)

    def _encode(self, text: str) -> list[int]:
        return self._start + self._tokenizer.encode(text, False)

    def _spellings(self, token_ids: Sequence[int]) -> list[str]:
        """SentencePiece puts a space at the start of a text, and some tokenizers also after each special token."""
        vocabulary, plain = self._vocabulary, (TokenType.NORMAL, TokenType.BYTE)
        start = len(self._start) if list(token_ids[: len(self._start)]) == self._start else 0
        groups = groupby(token_ids[start:], lambda token: vocabulary.type_of(token) in plain)
        whole = "".join(runs := [vocabulary.spell(list(run)) for _, run in groups])
        if not self._is_prefixed:
            return [whole]
        return [whole.removeprefix(" "), "".join(run.removeprefix(" ") for run in runs)]

    @cached_property
    def _ids(self) -> dict[str, int]:
        """A token that is part of a character comes with a mark in place of its broken bytes, or without them."""
        texts = [self._vocabulary.spell([token]) for token in range(len(self._vocabulary.tokens))]
        counts = Counter(text.replace(_BROKEN, "") for text in texts)
        return {text: token for token, text in enumerate(texts) if text and counts[text] == 1 and _BROKEN not in text}
