"""A GGUF's tokenizer, as llama.cpp runs it."""

import re
from dataclasses import dataclass

from logitproof.engines.llamacpp.loading import Overrides, load
from logitproof.engines.llamacpp.process import Worker, require_llamacpp
from logitproof.formats.gguf_reader import GGUFFile
from logitproof.model.vocabulary import NAME, read_vocabulary


@dataclass(frozen=True)
class TokenRoles:
    """Lists the tokens that llama.cpp treats specially, which it decides by their spelling as well as by the file."""

    stops: set[int]
    special: set[int]


class LlamaCppTokenizer:
    def __init__(self, file: GGUFFile) -> None:
        self.file, self.vocabulary = file, read_vocabulary(file)
        self._worker: Worker | None = None
        self.overrides: Overrides = {}
        self._loaded: Overrides | None = None

    def override(self, keys: Overrides) -> None:
        """Makes it act as if the file had these keys, which is how a remedy is tried."""
        self.overrides = dict(keys)

    @property
    def strips_like_phi3(self) -> bool:
        """Says whether the file's name makes llama.cpp let special tokens swallow the white space after them."""
        name = self.overrides.get(NAME, self.file.metadata.get(NAME, ""))
        return bool(re.search("phi-?3", str(name).lower()))

    def encode(self, text: str, add_special: bool, parse_special: bool = True) -> list[int]:
        return self.start().tokenize(text, add_special=add_special, parse_special=parse_special)

    def pieces(self, token_ids: list[int]) -> list[bytes]:
        return [bytes(piece) for piece in self.start().ask("spell", *token_ids)]

    def roles(self) -> TokenRoles:
        marks = self.start().ask("token_roles")
        return TokenRoles(*({token for token, is_marked in enumerate(each) if is_marked} for each in marks))

    def close(self) -> None:
        if self._worker:
            self._worker.close()

    def start(self) -> Worker:
        if self._worker is None or self._worker.closed:
            require_llamacpp("tokenizing a GGUF without a source or token_ids")
            self._worker, self._loaded = Worker(), None
        if self._loaded != self.overrides:
            self._loaded = None
            load(self._worker, self.file, vocabulary_only=True, overrides=self.overrides)
            self._loaded = self.overrides
        return self._worker
