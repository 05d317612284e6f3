"""A vocabulary as GGUF describes one."""

import re
from collections.abc import Sequence

from gguf import TokenType
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from logitproof.formats.gguf_reader import GGUFFile
from logitproof.formats.gguf_writer import Plain

BYTE_LEVEL_BPE = "gpt2"
SENTENCEPIECE = "llama"
NO_VOCABULARY = "none"
# Byte-level BPE spells a printable byte as itself, and each other as the next letter from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + number): byte for number, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Vocabulary(BaseModel):
    model_config = ConfigDict(strict=True, validate_by_name=True)

    kind: str = Field(NO_VOCABULARY, alias="tokenizer.ggml.model")
    pretokenizer: str | None = Field(None, alias="tokenizer.ggml.pre")
    tokens: list[str] = Field([], alias="tokenizer.ggml.tokens")
    token_types: list[int] = Field([], alias="tokenizer.ggml.token_type")
    scores: list[float] = Field([], alias="tokenizer.ggml.scores")
    merges: list[str] = Field([], alias="tokenizer.ggml.merges")
    bos: int | None = Field(None, alias="tokenizer.ggml.bos_token_id")
    eos: int | None = Field(None, alias="tokenizer.ggml.eos_token_id")
    end_of_turn: int | None = Field(None, alias="tokenizer.ggml.eot_token_id")
    end_of_message: int | None = Field(None, alias="tokenizer.ggml.eom_token_id")
    unknown: int | None = Field(None, alias="tokenizer.ggml.unknown_token_id")
    padding: int | None = Field(None, alias="tokenizer.ggml.padding_token_id")
    add_bos: bool | None = Field(None, alias="tokenizer.ggml.add_bos_token")
    add_eos: bool | None = Field(None, alias="tokenizer.ggml.add_eos_token")
    add_space_prefix: bool | None = Field(None, alias="tokenizer.ggml.add_space_prefix")
    chat_template: str | None = Field(None, alias="tokenizer.chat_template")

    @property
    def stop_tokens(self) -> list[int]:
        return [token for token in (self.eos, self.end_of_turn, self.end_of_message) if token is not None]

    def type_of(self, token: int) -> int:
        return self.token_types[token] if 0 <= token < len(self.token_types) else TokenType.NORMAL

    def text_of(self, token: int | None) -> str:
        return self.tokens[token] if token is not None and 0 <= token < len(self.tokens) else ""

    def spell(self, token_ids: Sequence[int]) -> str:
        def spelling(token: int) -> bytes:
            text, kind = self.text_of(token), self.type_of(token)
            if kind == TokenType.BYTE and re.fullmatch(r"<0x[0-9A-Fa-f]{2}>", text):
                return bytes.fromhex(text[3:5])
            if self.kind == BYTE_LEVEL_BPE and kind == TokenType.NORMAL and _BYTES.keys() >= set(text):
                return bytes(map(_BYTES.__getitem__, text))
            return text.replace("▁", " ").encode()

        return b"".join(map(spelling, token_ids)).decode(errors="replace")

    def metadata(self) -> dict[str, Plain]:
        return {key: value for key, value in self.model_dump(by_alias=True).items() if value not in (None, [])}


def read_vocabulary(file: GGUFFile) -> Vocabulary:
    keys = {key: value for key, value in file.metadata.items() if key.startswith("tokenizer.")}
    try:
        vocabulary = Vocabulary.model_validate(keys)
    except ValidationError as error:
        problem = error.errors()[0]
        raise file.key_error(str(problem["loc"][0]), problem["msg"]) from error
    if vocabulary.token_types and len(vocabulary.token_types) != len(vocabulary.tokens):
        problem_text = f"{len(vocabulary.token_types)} types for {len(vocabulary.tokens)} tokens"
        raise file.key_error("tokenizer.ggml.token_type", problem_text)
    return vocabulary
