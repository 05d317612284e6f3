"""A checkpoint's tokenizer: its `tokenizer.json`, with the special tokens that its configs name."""

import json
from pathlib import Path
from typing import Any, Protocol

import tokenizers
from gguf import TokenType
from pydantic import BaseModel

from logitproof.errors import InputError, UnsupportedError
from logitproof.formats.files import read_json_object
from logitproof.formats.validation import validated
from logitproof.model.model import Model
from logitproof.model.pretokenizers import is_byte_level_bpe, pretokenizer_name
from logitproof.model.vocabulary import BYTE_LEVEL_BPE, Vocabulary


class Tokenizer(Protocol):
    vocabulary: Vocabulary

    def encode(self, text: str, add_special: bool) -> list[int]:
        """Text that spells a special token becomes that token. `add_special` adds the model's BOS or EOS."""
        ...


class _AddedToken(BaseModel):
    content: str
    special: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False
    normalized: bool = False


class _NamedTemplate(BaseModel):
    name: str
    template: str


class _TokenizerConfig(BaseModel):
    added_tokens_decoder: dict[int, _AddedToken] | None = None
    add_bos_token: bool | None = None
    chat_template: str | list[_NamedTemplate] | None = None


class SourceTokenizer:
    """Not AutoTokenizer, which replaces the file's pre-tokenizer for some model types."""

    def __init__(self, folder: Path, vocab_size: int) -> None:
        self.path = folder / "tokenizer.json"
        try:
            self.library = tokenizers.Tokenizer.from_file(str(self.path))
            self.library.no_truncation()
            self.library.no_padding()
            sample = self.library.encode("a")
        except Exception as error:  # The library raises nothing narrower.
            raise InputError(f"{self.path}: {error}") from error
        names = ("chat_template.json", "special_tokens_map.json", "tokenizer_config.json")
        self._named = {
            key: value for name in names for key, value in _optional(folder / name).items() if value is not None
        }
        self._configs = [_optional(folder / name) for name in ("config.json", "generation_config.json")]
        config = validated(_TokenizerConfig, self._named, folder / "tokenizer_config.json")
        self._add_configured_tokens(config)
        # A fine-tune may add a padding token without an embedding; it can never be run, and no GGUF holds it.
        added = self.library.get_added_tokens_decoder()
        self.added_tokens: dict[int, Any] = {index: token for index, token in added.items() if index < vocab_size}
        self.configured_add_bos = config.add_bos_token
        self.has_named_templates = (
            isinstance(config.chat_template, list) or (folder / "additional_chat_templates").is_dir()
        )
        self.stop_tokens = self._special_ids("eos", vocab_size)
        """Every token that any of the checkpoint's files calls EOS, the tokenizer's own first."""
        self.vocabulary = self._describe(vocab_size, sample, _chat_template(folder, config))

    def encode(self, text: str, add_special: bool) -> list[int]:
        return list(self.library.encode(text, add_special_tokens=add_special).ids)

    def _add_configured_tokens(self, config: _TokenizerConfig) -> None:
        """transformers also adds the tokens that only `tokenizer_config.json` lists."""
        for index, token in sorted((config.added_tokens_decoder or {}).items()):
            if self.library.id_to_token(index % 2**32) is None:
                self.library.add_tokens([tokenizers.AddedToken(**token.model_dump())])
                if self.library.token_to_id(token.content) != index:
                    raise InputError(f"{self.path}: has no place for token {index} of tokenizer_config.json")

    def _special_ids(self, kind: str, vocab_size: int) -> list[int]:
        named = self._named.get(f"{kind}_token")
        text = named.get("content") if isinstance(named, dict) else named
        ids = [self.library.token_to_id(text)] if isinstance(text, str) else []
        for config in self._configs:
            value = config.get(f"{kind}_token_id")
            ids += value if isinstance(value, list) else [value]
        known = range(min(self.library.get_vocab_size(), vocab_size))
        return [token for token in ids if type(token) is int and token in known]

    def _describe(self, vocab_size: int, sample: Any, chat_template: str | None) -> Vocabulary:
        description = json.loads(self.library.to_str())
        tokens = [f"[PAD{index}]" for index in range(vocab_size)]
        types = [int(TokenType.UNUSED)] * vocab_size
        for text, index in self.library.get_vocab(with_added_tokens=False).items():
            if index >= vocab_size:
                raise InputError(f"{self.path}: token {index} is beyond the model's {vocab_size} embeddings")
            tokens[index], types[index] = text, int(TokenType.NORMAL)
        for index, added in self.added_tokens.items():
            tokens[index], types[index] = (
                added.content,
                int(TokenType.CONTROL if added.special else TokenType.USER_DEFINED),
            )
        adds_first, adds_last = (sample.special_tokens_mask[end] == 1 if sample.ids else False for end in (0, -1))
        first = {kind: next(iter(self._special_ids(kind, vocab_size)), None) for kind in ("bos", "eos", "unk", "pad")}
        return Vocabulary.model_construct(
            kind=BYTE_LEVEL_BPE if is_byte_level_bpe(description) else "other",
            pretokenizer=pretokenizer_name(description),
            tokens=tokens,
            token_types=types,
            merges=[" ".join(pair) for pair in description["model"].get("merges", [])],
            bos=sample.ids[0] if adds_first else first["bos"],
            eos=first["eos"],
            unknown=first["unk"],
            padding=first["pad"],
            add_bos=adds_first,
            add_eos=adds_last,
            chat_template=chat_template,
        )


def source_tokenizer(checkpoint: Model) -> SourceTokenizer | None:
    """None for a checkpoint that has no tokenizer at all."""
    if (checkpoint.path / "tokenizer.json").is_file():
        return SourceTokenizer(checkpoint.path, checkpoint.spec.vocab_size)
    for name in ("tokenizer.model", "vocab.json", "tokenizer_config.json"):
        if (checkpoint.path / name).is_file():
            raise UnsupportedError(
                f"{checkpoint.path}: has {name} but no tokenizer.json, which is the one that is read"
            )
    return None


def _optional(path: Path) -> dict[str, Any]:
    return read_json_object(path) if path.is_file() else {}


def _chat_template(folder: Path, config: _TokenizerConfig) -> str | None:
    if (path := folder / "chat_template.jinja").is_file():
        try:
            return path.read_text(encoding="utf-8")
        except UnicodeDecodeError as error:
            raise InputError(f"{path}: not UTF-8 at byte {error.start}") from error
    if isinstance(config.chat_template, list):
        return next((entry.template for entry in config.chat_template if entry.name == "default"), None)
    return config.chat_template or None
