"""A vocabulary as GGUF describes one."""

import re
from collections.abc import Sequence

from gguf import TokenType
from gguf.vocab import bytes_to_unicode
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from logitproof.formats.gguf_reader import GGUFFile
from logitproof.formats.gguf_writer import Plain

BYTE_LEVEL_BPE = "gpt2"
SENTENCEPIECE = "llama"
WORDPIECE = "bert"
GEMMA4_BPE = "gemma4"
"""SentencePiece's pieces, joined by a list of merges instead of by scores."""
NO_VOCABULARY = "none"
DEFAULT_TEMPLATE = "default"
TEMPLATE_KEY = "tokenizer.chat_template"
NAME, PHI3_NAME = "general.name", "phi3"
PRETOKENIZER_KEY = "tokenizer.ggml.pre"
STOP_KEYS = tuple(f"tokenizer.ggml.{name}_token_id" for name in ("eos", "eot", "eom"))
FIM_STOP_KEYS = tuple(f"tokenizer.ggml.fim_{name}_token_id" for name in ("pad", "rep", "sep"))
"""llama.cpp also stops at these marks of fill-in-the-middle prompts."""
# What llama.cpp takes for EOS where a file names none, by the kind of tokenizer.
_DEFAULT_EOS = {BYTE_LEVEL_BPE: 11, SENTENCEPIECE: 2, "t5": 1}
# llama.cpp ends generation at a token that is spelled so, whatever the file's keys say.
STOP_SPELLINGS = frozenset(
    {
        *("</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>", "[e~["),
        *("<|im_end|>", "<|eot_id|>", "<|end|>", "<end_of_turn>", "<turn|>", "<end_of_utterance>"),
        *("<EOT>", "_<EOT>", "[EOT]", "<|eom_id|>", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>"),
        "<|tool_response>",
    }
)
GEMMA4_VISIBLE = frozenset(
    {"<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>'}
)
"""llama.cpp parses Gemma 4's replies by these special tokens, so they must not have the type that it hides."""
BYTES_BY_LETTER = {letter: byte for byte, letter in bytes_to_unicode().items()}
"""Byte-level BPE spells each byte as one printable letter."""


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
    fim_padding: int | None = Field(None, alias="tokenizer.ggml.fim_pad_token_id")
    fim_repository: int | None = Field(None, alias="tokenizer.ggml.fim_rep_token_id")
    fim_separator: int | None = Field(None, alias="tokenizer.ggml.fim_sep_token_id")
    suppressed: list[int] = Field([], alias="tokenizer.ggml.suppress_tokens")
    """Tokens that are never generated."""
    unknown: int | None = Field(None, alias="tokenizer.ggml.unknown_token_id")
    padding: int | None = Field(None, alias="tokenizer.ggml.padding_token_id")
    separator: int | None = Field(None, alias="tokenizer.ggml.seperator_token_id")
    mask: int | None = Field(None, alias="tokenizer.ggml.mask_token_id")
    segment_types: int | None = Field(None, alias="tokenizer.ggml.token_type_count")
    """This counts the rows of BERT's segment embedding."""
    add_bos: bool | None = Field(None, alias="tokenizer.ggml.add_bos_token")
    add_eos: bool | None = Field(None, alias="tokenizer.ggml.add_eos_token")
    add_sep: bool | None = Field(None, alias="tokenizer.ggml.add_sep_token")
    lowercase: bool | None = Field(None, alias="tokenizer.ggml.normalizer.lowercase")
    strip_accents: bool | None = Field(None, alias="tokenizer.ggml.normalizer.strip_accents")
    add_space_prefix: bool | None = Field(None, alias="tokenizer.ggml.add_space_prefix")
    chat_template: str | None = Field(None, alias="tokenizer.chat_template")
    named_templates: dict[str, str] = Field({}, exclude=True)

    @property
    def templates(self) -> dict[str, str]:
        return ({DEFAULT_TEMPLATE: self.chat_template} if self.chat_template else {}) | self.named_templates

    @property
    def is_empty(self) -> bool:
        return self.kind in (NO_VOCABULARY, "no_vocab")

    @property
    def forced_ends(self) -> tuple[str, ...]:
        """Names the tokens that llama.cpp adds around a text, whatever the keys say."""
        if self.kind == WORDPIECE:
            return "bos", "eos"
        return ("bos",) if GEMMA4_BPE in (self.kind, self.pretokenizer) and self.kind != SENTENCEPIECE else ()

    @property
    def stop_keys(self) -> dict[str, int | None]:
        """Returns the token that each of `STOP_KEYS` names."""
        return dict(zip(STOP_KEYS, (self.eos, self.end_of_turn, self.end_of_message), strict=True))

    @property
    def stop_tokens(self) -> list[int]:
        return [token for token in self.stop_keys.values() if token is not None]

    def stops_by_spelling(self) -> set[int]:
        found = {text: token for token, text in enumerate(self.tokens) if text in STOP_SPELLINGS}
        # In gpt-oss's and Solar's chats this ends a message, and the reply goes on.
        if found.keys() & {"<|call|>", "<|calls|>"} and found.keys() & {"<|return|>", "<|flush|>"}:
            found.pop("<|end|>", None)
        # Gemma 4 has this as a piece of HTML.
        if "<|tool_response>" in found:
            found.pop("</s>", None)
        return set(found.values())

    def stops_by_key(self) -> dict[str, int]:
        """llama.cpp passes over an id that is outside the vocabulary, and has its own default for EOS."""
        marks = zip(FIM_STOP_KEYS, (self.fim_padding, self.fim_repository, self.fim_separator), strict=True)
        keyed = [(STOP_KEYS[0], _DEFAULT_EOS.get(self.kind)), *self.stop_keys.items(), *marks]
        return {key: token for key, token in keyed if token is not None and 0 <= token < len(self.tokens)}

    def stops(self) -> set[int]:
        """Returns llama.cpp's stop tokens, except the fill-in-the-middle tokens that it knows by spelling."""
        return {*self.stops_by_key().values(), *self.stops_by_spelling()}

    def keys_to_stop_at(self, tokens: Sequence[int]) -> dict[str, int]:
        """The first token is EOS. GGUF has two more keys, for those that llama.cpp does not know by spelling."""
        known = self.stops_by_spelling()
        others = [token for token in tokens[1:] if token not in known]
        # EOS gives up its key where that makes room for all, unless a template writes it.
        needs_room = len(others) == len(STOP_KEYS) and tokens[0] in known
        first = () if needs_room and "eos_token" not in "".join(self.templates.values()) else tokens[:1]
        return dict(zip(STOP_KEYS, [*first, *others], strict=False))

    def type_of(self, token: int) -> int:
        return self.token_types[token] if 0 <= token < len(self.token_types) else TokenType.NORMAL

    def text_of(self, token: int | None) -> str:
        return self.tokens[token] if token is not None and 0 <= token < len(self.tokens) else ""

    def spell(self, token_ids: Sequence[int]) -> str:
        def spelling(token: int) -> bytes:
            text, kind = self.text_of(token), self.type_of(token)
            if kind == TokenType.BYTE and re.fullmatch(r"<0x[0-9A-Fa-f]{2}>", text):
                return bytes.fromhex(text[3:5])
            if self.kind == BYTE_LEVEL_BPE and kind == TokenType.NORMAL and BYTES_BY_LETTER.keys() >= set(text):
                return bytes(map(BYTES_BY_LETTER.__getitem__, text))
            return text.replace("▁", " ").encode()

        return b"".join(map(spelling, token_ids)).decode(errors="replace")

    def metadata(self) -> dict[str, Plain]:
        keys = self.model_dump(by_alias=True) | {f"{TEMPLATE_KEY}s": sorted(self.named_templates)}
        keys |= {template_key(name): template for name, template in sorted(self.named_templates.items())}
        return {key: value for key, value in keys.items() if value not in (None, [])}


def key_of(field: str) -> str:
    return str(Vocabulary.model_fields[field].alias)


def template_key(name: str) -> str:
    return TEMPLATE_KEY if name == DEFAULT_TEMPLATE else f"{TEMPLATE_KEY}.{name}"


def read_vocabulary(file: GGUFFile) -> Vocabulary:
    keys = {key: value for key, value in file.metadata.items() if key.startswith("tokenizer.")}
    prefix = f"{TEMPLATE_KEY}."
    named = {key.removeprefix(prefix): text for key, text in keys.items() if key.startswith(prefix)}
    try:
        vocabulary = Vocabulary.model_validate(keys | {"named_templates": named})
    except ValidationError as error:
        problem = error.errors()[0]
        key, *inner = problem["loc"]
        raise file.key_error(f"{prefix}{inner[0]}" if key == "named_templates" else str(key), problem["msg"]) from error
    if vocabulary.token_types and len(vocabulary.token_types) != len(vocabulary.tokens):
        problem_text = f"{len(vocabulary.token_types)} types for {len(vocabulary.tokens)} tokens"
        raise file.key_error("tokenizer.ggml.token_type", problem_text)
    return vocabulary
