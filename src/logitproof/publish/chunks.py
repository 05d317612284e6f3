"""Cuts a long text into chunks of tokens, exactly as `llama-perplexity` does."""

import re
from collections.abc import Iterator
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
_CHARACTERS_IN_A_TOKEN = 5
_END_OF_A_WORD = re.compile(r"(?<=\S)\s")


def read_long_text(path: Path) -> str:
    # llama-perplexity drops one final newline.
    if not (text := read_text(path, _MOST_TEXT_BYTES).removesuffix("\n")).strip():
        raise InputError(f"{path}: the text is empty")
    return text


def tokenize(file: GGUFFile, text: str, most: int | None = None) -> tuple[list[int], int | None]:
    """Returns the text's ids or the `most` first of them, and the BOS token if llama.cpp puts one before a text."""
    with closing(LlamaCppTokenizer(file)) as tokenizer:
        if tokenizer.vocabulary.is_empty:
            raise InputError(f"{file.paths[0].name} has no tokenizer, so it cannot be measured on a text")
        framed, bare = (tokenizer.encode("a", add_special=each) for each in (True, False))
        bos = framed[0] if framed[:1] != bare[:1] else None
        token_ids: list[int] = []
        for opening in _openings(text, most * _CHARACTERS_IN_A_TOKEN) if most else [text]:
            shorter, token_ids = token_ids, tokenizer.encode(opening, add_special=True, parse_special=False)[:most]
            # The tokens near a cut may depend on what follows it, so they count once a longer opening has them too.
            if len(shorter) == most and shorter == token_ids:
                break
        return token_ids, bos


def _openings(text: str, length: int) -> Iterator[str]:
    """Yields openings that double in length, and last the whole text.

    Each ends with a word, because the tokens of a word or a number of any length may depend on its last character.
    """
    while found := _END_OF_A_WORD.search(text, length):
        yield text[: found.start()]
        length = 2 * found.end()
    yield text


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
