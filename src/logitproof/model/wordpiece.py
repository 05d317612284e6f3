"""BERT's WordPiece, as a GGUF describes it."""

from pathlib import Path
from typing import Any

import tokenizers

from logitproof.model.tokenizer import SPACE_MARK, TokenizerConfig
from logitproof.model.vocabulary import WORDPIECE

VOCAB_FILE = "vocab.txt"
CONTINUATION = "##"


def from_vocab_file(path: Path, config: TokenizerConfig, special: dict[str, str]) -> Any:
    """Builds what transformers does for a BERT with no `tokenizer.json`. `special` has keys such as `cls_token`."""
    built = tokenizers.BertWordPieceTokenizer(
        str(path),
        lowercase=config.do_lower_case is not False,
        strip_accents=config.strip_accents,
        handle_chinese_chars=config.tokenize_chinese_chars is not False,
        **special,
    )
    return tokenizers.Tokenizer.from_str(built.to_str())


def marked(piece: str) -> str:
    """GGUF marks the pieces that start a word, where WordPiece marks those that continue one."""
    return piece.removeprefix(CONTINUATION) if piece.startswith(CONTINUATION) else SPACE_MARK + piece


def wordpiece_facts(library: Any, last: int | None) -> dict[str, Any]:
    """Returns the fields of its `Vocabulary`. `last` is the token that the tokenizer puts after a text."""
    normalize = library.normalizer.normalize_str if library.normalizer else str
    lowercase, strips = normalize("A") == "a", normalize("é") == "e"
    return {
        "kind": WORDPIECE,
        # llama.cpp has only one way to split for WordPiece, whatever this key says.
        "pretokenizer": "default",
        "unknown": library.token_to_id(library.model.unk_token),
        "lowercase": lowercase,
        # Without this key, llama.cpp strips accents exactly when it lowercases.
        "strip_accents": None if strips == lowercase else strips,
        # Between the texts of a pair, llama.cpp would otherwise put both EOS and the separator.
        **({} if last is None else {"separator": last, "eos": last, "add_sep": False}),
    }
