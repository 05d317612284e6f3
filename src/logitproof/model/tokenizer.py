"""A checkpoint's tokenizer, with the special tokens and the chat template that its configs name."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar, Protocol

from gguf import TokenType
from pydantic import BaseModel

from logitproof.errors import InputError
from logitproof.formats.adapter_config import base_folder
from logitproof.formats.files import read_json_object
from logitproof.formats.validation import validated
from logitproof.model.vocabulary import DEFAULT_TEMPLATE, SENTENCEPIECE, STOP_KEYS, Vocabulary

SPACE_MARK = "▁"
ADDED_SCORE = -1000.0
PHI3_KEEPS_SPACE = ("<unk>", "<s>", "<|endoftext|>")
_PLACEHOLDER = re.compile("reserved|unused|placeholder", re.IGNORECASE)
NAMED_TEMPLATES_FOLDER = "additional_chat_templates"
TEKKEN_FILE, TIKTOKEN_FILE, TOKENIZER_CODE = "tekken.json", "tiktoken.model", "tokenization_*.py"


class Tokenizer(Protocol):
    vocabulary: Vocabulary

    def encode(self, text: str, add_special: bool) -> list[int]:
        """Text that spells a special token becomes that token. `add_special` adds the model's BOS or EOS."""
        ...


class AddedToken(BaseModel):
    content: str
    special: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False
    normalized: bool = False

    def pattern(self) -> str:
        """Returns a regular expression for the token and the white space that it swallows."""
        before, after = (r"\s*" if strips else "" for strips in (self.lstrip, self.rstrip))
        return f"{before}({re.escape(self.content)}){after}"


class _NamedTemplate(BaseModel):
    name: str
    template: str


class TokenizerConfig(BaseModel):
    added_tokens_decoder: dict[int, AddedToken] | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool | None = None
    chat_template: str | list[_NamedTemplate] | None = None
    do_lower_case: bool | None = None
    strip_accents: bool | None = None
    tokenize_chinese_chars: bool | None = None


class SourceTokenizer(ABC):
    file_name: ClassVar[str]
    """A checkpoint keeps this kind of tokenizer in this file."""
    added_tokens: dict[int, AddedToken]
    vocabulary: Vocabulary
    stop_tokens: list[int]
    """Lists the tokenizer's own EOS, and then the tokens at which transformers ends generation."""
    stale_stop_tokens: list[int]
    """Only `config.json` lists these stop tokens. `generation_config.json` overrides them, or they are placeholders."""
    merges: Sequence[str] = ()
    """A BPE over SentencePiece's pieces has these. Most GGUF files hold scores instead, but Gemma 4's hold merges."""
    has_own_scores = False
    """Whether the scores are SentencePiece's, rather than made up from the order of the merges."""

    def __init__(self, folder: Path, vocab_size: int) -> None:
        self.path, self._folder, self._vocab_size = folder / self.file_name, folder, vocab_size
        names = ("chat_template.json", "special_tokens_map.json", "tokenizer_config.json")
        self._named = {
            key: value for name in names for key, value in optional_json(folder / name).items() if value is not None
        }
        self.config = validated(TokenizerConfig, self._named, folder / "tokenizer_config.json")

    @abstractmethod
    def encode(self, text: str, add_special: bool) -> list[int]: ...

    @abstractmethod
    def decode(self, token: int) -> str: ...

    @abstractmethod
    def normalized(self, text: str) -> str:
        """Returns the text as the tokenizer changes it before splitting, but with its spaces unmarked."""

    def encode_as_sentencepiece(self, text: str) -> list[int]:
        """SentencePiece puts a space before every run of text, where `tokenizer.json` may have a rule of its own."""
        return self.encode(text, add_special=False)

    def merges_alike(self, merges: Sequence[str]) -> bool:
        """Says whether a GGUF's list of merges joins text as this tokenizer does."""
        return list(merges) == (list(self.merges) or self.vocabulary.merges)

    def strips_like_phi3(self) -> bool:
        """Tells whether most added tokens swallow the white space after them. In llama.cpp, all do or none does."""
        others = [token.rstrip for token in self.added_tokens.values() if token.content not in PHI3_KEEPS_SPACE]
        has_its_tokens = {"</s>", *PHI3_KEEPS_SPACE} <= set(self.vocabulary.tokens)
        return has_its_tokens and 2 * sum(others) > len(others)

    @property
    def model_type(self) -> str:
        """Returns the text model's type, which a multimodal checkpoint keeps in `text_config`."""
        config = model_json(self._folder, "config.json")
        return str(text_config(config).get("model_type") or config.get("model_type"))

    def _around_added_tokens(self, text: str, encode_run: Callable[[str], list[int]]) -> list[int]:
        ids = {token.content: index for index, token in self.added_tokens.items() if token.content}
        longest_first = sorted(ids, key=len, reverse=True)
        spellings = [self.added_tokens[ids[each]].pattern() for each in longest_first if each in text]
        encoded, done = [], 0
        for match in re.finditer("|".join(spellings), text) if spellings else ():
            encoded += [*encode_run(text[done : match.start()]), ids[match[match.lastindex or 0]]]
            done = match.end()
        return encoded + encode_run(text[done:])

    def _describe(self, pieces: dict[int, tuple[str, TokenType, float]], **facts: Any) -> None:
        """Sets the vocabulary, from the text, type and score of each token that was not added."""
        if (last := max(pieces, default=0)) >= self._vocab_size:
            raise InputError(f"{self.path}: token {last} is beyond the model's {self._vocab_size} embeddings")
        marks_spaces = facts["kind"] == SENTENCEPIECE
        entries = {
            index: (f"[PAD{index}]", TokenType.UNUSED, ADDED_SCORE) for index in range(self._vocab_size)
        } | pieces
        for index, added in self.added_tokens.items():
            if added.special and entries[index][1] != TokenType.UNKNOWN:
                entries[index] = added.content, TokenType.CONTROL, ADDED_SCORE
            elif not added.special:
                # llama.cpp looks for these in the text before it marks the spaces.
                text = added.content.replace(SPACE_MARK, " ") if marks_spaces else added.content
                entries[index] = text, TokenType.USER_DEFINED, ADDED_SCORE
        tokens, types, scores = (list(column) for column in zip(*entries.values(), strict=True))
        ids = {text: index for index, (text, kind, _) in entries.items() if kind != TokenType.UNUSED}
        named = {kind: self._special_ids(kind, ids) for kind in ("bos", "eos", "unk", "pad", "mask")}
        first = {kind: next(iter(own + config + generation), None) for kind, (own, config, generation) in named.items()}
        own, config, generation = named["eos"]
        templates = self._chat_templates()
        written = "".join(templates.values())
        spare = {each for each in config[1:] if _PLACEHOLDER.search(tokens[each]) and tokens[each] not in written}
        self.stop_tokens = list(dict.fromkeys(own + (generation or [each for each in config if each not in spare])))
        self.stale_stop_tokens = [token for token in config if token not in self.stop_tokens]
        special = {"bos": first["bos"], "unknown": first["unk"], "padding": first["pad"], "mask": first["mask"]}
        facts = special | {key: value for key, value in facts.items() if value is not None}
        self.vocabulary = Vocabulary.model_construct(
            **facts,
            tokens=tokens,
            token_types=[int(kind) for kind in types],
            scores=scores if marks_spaces else [],
            segment_types=segment_types(self._folder),
            suppressed=self._suppressed_tokens(),
            chat_template=templates.pop(DEFAULT_TEMPLATE, None),
            named_templates=templates,
        )
        # A BERT's EOS is the token that ends a text, whatever its config names.
        keys = self.vocabulary.keys_to_stop_at([facts["eos"]] if "eos" in facts else self.stop_tokens)
        self.vocabulary.eos, self.vocabulary.end_of_turn, self.vocabulary.end_of_message = map(keys.get, STOP_KEYS)

    def _spelling(self, kind: str) -> str | None:
        named = self._named.get(f"{kind}_token")
        text = named.get("content") if isinstance(named, dict) else named
        return text if isinstance(text, str) else None

    def _special_ids(self, kind: str, ids: dict[str, int]) -> list[list[int]]:
        """Returns three lists of ids: from the tokenizer, from `config.json` and from `generation_config.json`."""
        text = self._spelling(kind)
        found: list[list[Any]] = [[] if text is None else [ids.get(text)]]
        for name in ("config.json", "generation_config.json"):
            config = model_json(self._folder, name)
            value = config.get(key := f"{kind}_token_id")
            value = text_config(config).get(key) if value is None else value
            found.append(value if isinstance(value, list) else [value])
        known = set(ids.values())
        return [[token for token in listed if type(token) is int and token in known] for listed in found]

    def _suppressed_tokens(self) -> list[int]:
        listed = model_json(self._folder, "generation_config.json").get("suppress_tokens")
        tokens = listed if isinstance(listed, list) else []
        return [token for token in tokens if type(token) is int and 0 <= token < self._vocab_size]

    def _chat_templates(self) -> dict[str, str]:
        """Returns the templates by their GGUF names. As in transformers, template files replace those in the config."""
        paths = {path.stem: path for path in (self._folder / NAMED_TEMPLATES_FOLDER).glob("*.jinja")}
        paths[DEFAULT_TEMPLATE] = self._folder / "chat_template.jinja"
        templates = {name: _read_template(path) for name, path in paths.items() if path.is_file()}
        configured = self.config.chat_template
        if not templates and isinstance(configured, list):
            templates = {entry.name: entry.template for entry in configured}
        elif not templates and isinstance(configured, str):
            templates = {DEFAULT_TEMPLATE: configured}
        return {re.sub(r"[^A-Za-z0-9]", "_", name): text for name, text in sorted(templates.items()) if name and text}


def segment_types(folder: Path) -> int | None:
    """GGUF keeps this setting of a BERT among the tokenizer's keys."""
    config = model_json(folder, "config.json")
    count = config.get("type_vocab_size", 2) if config.get("model_type") in ("bert", "nomic_bert") else None
    return count if type(count) is int and count > 0 else None


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the text model's part of a multimodal checkpoint's config, or else the whole config."""
    return config["text_config"] if isinstance(config.get("text_config"), dict) else config


def _read_template(path: Path) -> str:
    try:
        # A BOM stays, because transformers renders it too.
        return path.read_text(encoding="utf-8")
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 at byte {error.start}") from error


def model_json(folder: Path, name: str) -> dict[str, Any]:
    """Reads one of the model's optional configs, which an adapter takes from its base."""
    return optional_json(base_folder(folder) / name)


def optional_json(path: Path) -> dict[str, Any]:
    return read_json_object(path) if path.is_file() else {}
