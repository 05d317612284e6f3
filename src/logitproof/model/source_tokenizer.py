"""Chooses among a checkpoint's tokenizer files, and says which vocabulary a GGUF is to hold for them."""

import re
from pathlib import Path

from gguf import TokenType

from logitproof.errors import InputError, UnsupportedError
from logitproof.formats.adapter_config import base_folder, is_adapter
from logitproof.model.json_tokenizer import OTHER_KIND, JsonTokenizer, VocabFileTokenizer
from logitproof.model.model import ModelFiles
from logitproof.model.ranked_tokenizer import TekkenTokenizer, TiktokenTokenizer
from logitproof.model.sentencepiece_tokenizer import SentencePieceTokenizer
from logitproof.model.sharing import shared, state_of
from logitproof.model.tokenizer import ADDED_SCORE, SourceTokenizer, model_json, optional_json, segment_types
from logitproof.model.vocabulary import GEMMA4_BPE, GEMMA4_VISIBLE, Vocabulary

_VOCABULARY_FILES = ("tokenizer.json", "tekken.json", "*.model", "*.tiktoken", "vocab.*")
_TOKENIZER_SIDE_FILES = ("tokenizer_config.json", "*chat_template*", "added_tokens.json", "special_tokens_map.json")


def source_tokenizer(checkpoint: ModelFiles) -> SourceTokenizer | None:
    """Returns None for a checkpoint that has no tokenizer at all."""
    folder, size = _tokenizer_folder(checkpoint.path), checkpoint.extent.vocab_size
    return shared((SourceTokenizer, state_of(checkpoint), size), lambda: _open_tokenizer(folder, size))


def _open_tokenizer(folder: Path, vocab_size: int) -> SourceTokenizer | None:
    for kind in (JsonTokenizer, TekkenTokenizer, SentencePieceTokenizer, TiktokenTokenizer):
        if (folder / kind.file_name).is_file():
            return kind(folder, vocab_size)
    if _has_plain_vocab_file(folder):
        return VocabFileTokenizer(folder, vocab_size)
    if tiktoken := next(folder.glob("*.tiktoken"), None):
        raise UnsupportedError(
            f"{folder}: its tokenizer is {tiktoken.name}, which only the model's own code can run; "
            "put a tokenizer.json beside it, such as transformers' convert_tiktoken_to_fast writes"
        )
    for name in ("vocab.json", "tokenizer_config.json"):
        if (folder / name).is_file():
            raise UnsupportedError(f"{folder}: has {name} but neither tokenizer.json nor tokenizer.model")
    return None


def _tokenizer_folder(folder: Path) -> Path:
    """An adapter that was saved with a tokenizer has that one, and any other has its base's."""
    if not is_adapter(folder) or any(next(folder.glob(pattern), None) for pattern in _VOCABULARY_FILES):
        return folder
    if stray := next((path for pattern in _TOKENIZER_SIDE_FILES for path in folder.glob(pattern)), None):
        raise InputError(f"{folder}: has {stray.name} but no tokenizer; save the whole tokenizer beside the adapter")
    return base_folder(folder)


def _has_plain_vocab_file(folder: Path) -> bool:
    """Other tokenizers have a file of this name too, and split text in ways of their own."""
    if not (folder / VocabFileTokenizer.file_name).is_file():
        return False
    config = optional_json(folder / "tokenizer_config.json")
    if optional_json(folder / "added_tokens.json") and not config.get("added_tokens_decoder"):
        return False
    named = config.get("tokenizer_class") or model_json(folder, "config.json").get("model_type")
    return bool(re.fullmatch("(nomic_)?bert|BertTokenizer(Fast)?", str(named)))


def bare_vocabulary(source: ModelFiles) -> Vocabulary:
    """Returns the keys of a GGUF with no tokenizer. llama.cpp loads no BERT without its count of segment types."""
    return Vocabulary.model_construct(segment_types=segment_types(source.path))


def convertible_vocabulary(source: ModelFiles) -> Vocabulary:
    tokenizer = source_tokenizer(source)
    if tokenizer is None:
        return bare_vocabulary(source)
    vocabulary = tokenizer.vocabulary
    if vocabulary.kind == OTHER_KIND:
        kinds = "byte-level BPE, SentencePiece and WordPiece"
        raise InputError(f"{tokenizer.path}: only {kinds} vocabularies are converted")
    if vocabulary.pretokenizer is None:
        raise InputError(f"{tokenizer.path}: its pre-tokenizer is none that we know llama.cpp's name for")
    # With merges, llama.cpp never puts a space before a text.
    if tokenizer.model_type.startswith("gemma4") and tokenizer.merges and not vocabulary.add_space_prefix:
        return _with_merges(vocabulary, list(tokenizer.merges))
    return vocabulary


def _with_merges(vocabulary: Vocabulary, merges: list[str]) -> Vocabulary:
    def gemma4_type(text: str, kind: int) -> int:
        if kind not in (TokenType.CONTROL, TokenType.UNKNOWN):
            return kind
        return int(TokenType.USER_DEFINED if text in GEMMA4_VISIBLE else TokenType.CONTROL)

    types = list(map(gemma4_type, vocabulary.tokens, vocabulary.token_types))
    changes = {"kind": GEMMA4_BPE, "pretokenizer": None, "merges": merges, "token_types": types, "add_bos": True}
    return vocabulary.model_copy(update=changes | {"scores": [ADDED_SCORE] * len(types)})
