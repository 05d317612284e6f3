"""A GGUF's tokenizer, as llama.cpp runs it."""

import os

from logitproof.backends.llamacpp.process import Worker, require_llamacpp
from logitproof.formats.gguf_reader import GGUFFile
from logitproof.model.vocabulary import read_vocabulary


class LlamaCppTokenizer:
    def __init__(self, file: GGUFFile) -> None:
        self.vocabulary = read_vocabulary(file)
        self._path = os.fsencode(file.paths[0])
        self._worker: Worker | None = None

    def encode(self, text: str, add_special: bool, parse_special: bool = True) -> list[int]:
        ids: list[int] = []
        self.start().call("tokenize", text.encode(), add_special, parse_special, on_item=ids.extend)
        return ids

    def pieces(self, token_ids: list[int]) -> list[bytes]:
        pieces: list[bytes] = []
        self.start().call("pieces", token_ids, on_item=pieces.append)
        return pieces

    def close(self) -> None:
        if self._worker:
            self._worker.close()

    def start(self) -> Worker:
        if self._worker is None or self._worker.closed:
            require_llamacpp("tokenizing a GGUF without a source or token_ids")
            self._worker = Worker()
            self._worker.call("load", self._path, True)
        return self._worker
