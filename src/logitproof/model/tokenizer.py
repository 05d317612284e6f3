"""A checkpoint's tokenizer: its `tokenizer.json`, with the special tokens that its configs name."""

import json
from pathlib import Path
from typing import Any, Protocol

import tokenizers
from gguf import TokenType

from logitproof.errors import InputError
from logitproof.formats.files import read_json_object
from logitproof.model.model import Model
from logitproof.model.pretokenizers import is_byte_level_bpe, pretokenizer_name
from logitproof.model.vocabulary import BYTE_LEVEL_BPE, Vocabulary


class Tokenizer(Protocol):
    vocabulary: Vocabulary

    def encode(self, text: str, add_special: bool) -> list[int]:
        """Text that spells a special token becomes that token. `add_special` adds BOS or EOS if the model does."""
        ...


class SourceTokenizer:
    """Not AutoTokenizer, which replaces the file's pre-tokenizer for some model types."""

    def __init__(self, folder: Path, vocab_size: int) -> None:
        self.path = folder / "tokenizer.json"
        try:
            self.library = tokenizers.Tokenizer.from_file(str(self.path))
        except Exception as error:  # The library raises nothing narrower.
            raise InputError(f"{self.path}: {error}") from error
        self.library.no_truncation()
        self.library.no_padding()
        self._named = _optional(folder / "special_tokens_map.json") | _optional(folder / "tokenizer_config.json")
        self._configs = [_optional(folder / name) for name in ("config.json", "generation_config.json")]
        self.stop_tokens = self._special_ids("eos")
        """Every token that any of the checkpoint's files calls EOS, the tokenizer's own first."""
        self.vocabulary = self._describe(vocab_size, _chat_template(folder, self._named))

    def encode(self, text: str, add_special: bool) -> list[int]:
        return list(self.library.encode(text, add_special_tokens=add_special).ids)

    def _special_ids(self, kind: str) -> list[int]:
        named = self._named.get(f"{kind}_token")
        text = named.get("content") if isinstance(named, dict) else named
        ids = [self.library.token_to_id(text)] if isinstance(text, str) else []
        for config in self._configs:
            value = config.get(f"{kind}_token_id")
            ids += value if isinstance(value, list) else [value]
        known = range(self.library.get_vocab_size())
        return [token for token in ids if isinstance(token, int) and token in known]

    def _describe(self, vocab_size: int, chat_template: str | None) -> Vocabulary:
        description = json.loads(self.library.to_str())
        tokens = [f"[PAD{index}]" for index in range(vocab_size)]
        types = [int(TokenType.UNUSED)] * vocab_size
        for text, index in self.library.get_vocab().items():
            if index >= vocab_size:
                raise InputError(f"{self.path}: token {index} is beyond the model's {vocab_size} embeddings")
            tokens[index], types[index] = text, int(TokenType.NORMAL)
        for index, added in self.library.get_added_tokens_decoder().items():
            types[index] = int(TokenType.CONTROL if added.special else TokenType.USER_DEFINED)
        sample = self.library.encode("a")
        adds_first, adds_last = (sample.special_tokens_mask[end] == 1 if sample.ids else False for end in (0, -1))
        first = {kind: next(iter(self._special_ids(kind)), None) for kind in ("bos", "eos", "unk", "pad")}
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
            raise InputError(f"{checkpoint.path}: has {name} but no tokenizer.json, which is the one that is read")
    return None


def _optional(path: Path) -> dict[str, Any]:
    return read_json_object(path) if path.is_file() else {}


def _chat_template(folder: Path, named: dict[str, Any]) -> str | None:
    if (path := folder / "chat_template.jinja").is_file():
        try:
            return path.read_text(encoding="utf-8")
        except UnicodeDecodeError as error:
            raise InputError(f"{path}: not UTF-8 at byte {error.start}") from error
    template = named.get("chat_template") or _optional(folder / "chat_template.json").get("chat_template")
    if isinstance(template, list):
        template = next((entry.get("template") for entry in template if entry.get("name") == "default"), None)
    return template if isinstance(template, str) else None
