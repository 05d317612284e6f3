"""The tokenizer of a checkpoint that has only SentencePiece's `tokenizer.model`."""

from pathlib import Path
from typing import Any

import sentencepiece
from gguf import TokenType

from logitproof.errors import InputError
from logitproof.model.tokenizer import SPACE_MARK, AddedToken, SourceTokenizer, optional_json
from logitproof.model.vocabulary import SENTENCEPIECE


class SentencePieceTokenizer(SourceTokenizer):
    file_name = "tokenizer.model"
    has_own_scores = True

    def __init__(self, folder: Path, vocab_size: int) -> None:
        super().__init__(folder, vocab_size)
        self._library = load_model(self.path)
        pieces = pieces_of(self._library)
        added = {
            index: AddedToken(content=text, special=True)
            for index, (text, kind, _) in pieces.items()
            if kind in (TokenType.CONTROL, TokenType.UNKNOWN)
        }
        listed = optional_json(folder / "added_tokens.json")
        added |= {index: AddedToken(content=text) for text, index in listed.items() if type(index) is int}
        added |= self.config.added_tokens_decoder or {}
        self.added_tokens = {index: token for index, token in added.items() if 0 <= index < vocab_size}
        self._describe(
            pieces,
            kind=SENTENCEPIECE,
            pretokenizer="default",
            add_bos=self.config.add_bos_token is not False,
            add_eos=bool(self.config.add_eos_token),
            add_space_prefix=self._library.normalize("a").startswith(SPACE_MARK),
        )

    def encode(self, text: str, add_special: bool) -> list[int]:
        vocabulary, ids = self.vocabulary, self._around_added_tokens(text, self._library.encode)
        first = [vocabulary.bos] if add_special and vocabulary.add_bos and vocabulary.bos is not None else []
        last = [vocabulary.eos] if add_special and vocabulary.add_eos and vocabulary.eos is not None else []
        return first + ids + last

    def decode(self, token: int) -> str:
        return self.vocabulary.text_of(token).replace(SPACE_MARK, " ")

    def normalized(self, text: str) -> str:
        plain = str(self._library.normalize(text)).replace(SPACE_MARK, " ")
        return plain.removeprefix(" ") if self.vocabulary.add_space_prefix else plain


def load_model(path: Path) -> Any:
    try:
        return sentencepiece.SentencePieceProcessor(model_proto=path.read_bytes() or b"empty")
    except RuntimeError as error:
        raise InputError(f"{path}: not a SentencePiece model") from error


def pieces_of(library: Any) -> dict[int, tuple[str, TokenType, float]]:
    tests = {
        TokenType.UNKNOWN: library.is_unknown,
        TokenType.CONTROL: library.is_control,
        TokenType.UNUSED: library.is_unused,
        TokenType.BYTE: library.is_byte,
    }
    return {
        index: (
            library.id_to_piece(index),
            next((kind for kind, test in tests.items() if test(index)), TokenType.NORMAL),
            library.get_score(index),
        )
        for index in range(library.vocab_size())
    }
