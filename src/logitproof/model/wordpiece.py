"""BERT's WordPiece, as a GGUF describes it."""

from typing import Any

from logitproof.model.tokenizer import SPACE_MARK
from logitproof.model.vocabulary import WORDPIECE

CONTINUATION = "##"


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
