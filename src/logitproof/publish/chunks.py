"""Cuts a long text into chunks of tokens, exactly as `llama-perplexity` does."""

from contextlib import closing
from pathlib import Path

import numpy as np

from logitproof.engines.llamacpp.tokenizer import LlamaCppTokenizer
from logitproof.errors import InputError
from logitproof.formats.files import read_text
from logitproof.formats.gguf_reader import GGUFFile
from logitproof.formats.stored import Array

USUAL_CONTEXT = 512
_MOST_TEXT_BYTES = 2**24


def read_long_text(path: Path) -> str:
    # llama-perplexity drops one final newline.
    if not (text := read_text(path, _MOST_TEXT_BYTES).removesuffix("\n")).strip():
        raise InputError(f"{path}: the text is empty")
    return text


def tokenize(file: GGUFFile, text: str) -> tuple[list[int], int | None]:
    """Returns the text's ids, and the BOS token if llama.cpp puts one before a text."""
    with closing(LlamaCppTokenizer(file)) as tokenizer:
        if tokenizer.vocabulary.is_empty:
            raise InputError(f"{file.paths[0].name} has no tokenizer, so it cannot be measured on a text")
        framed, bare = (tokenizer.encode("a", add_special=each) for each in (True, False))
        bos = framed[0] if framed[:1] != bare[:1] else None
        return tokenizer.encode(text, add_special=True, parse_special=False), bos


def cut(token_ids: list[int], bos: int | None, context: int, origin: Path, least: int = 1) -> Array:
    """Returns `[chunks, context]` ids. What is left over is dropped, and BOS replaces each chunk's first token."""
    if (count := len(token_ids) // context) < least:
        need = f"{least} {'chunks' if least > 1 else 'chunk'} of {context} tokens"
        raise InputError(f"{origin} has {len(token_ids):,} tokens, too few for {need}; give a longer text")
    chunks = np.reshape(token_ids[: count * context], (count, context))
    if bos is not None:
        chunks[:, 0] = bos
    return chunks


def counted_positions(context: int) -> slice:
    """Returns the positions that have at least half a chunk before them, and a next token to predict."""
    return slice(context // 2, context - 1)
