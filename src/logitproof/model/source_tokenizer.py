"""Chooses among a checkpoint's tokenizer files."""

from logitproof.errors import InputError, UnsupportedError
from logitproof.model.json_tokenizer import JsonTokenizer
from logitproof.model.model import ModelFiles
from logitproof.model.sentencepiece_tokenizer import SentencePieceTokenizer
from logitproof.model.tokenizer import SourceTokenizer
from logitproof.model.vocabulary import BYTE_LEVEL_BPE, SENTENCEPIECE, Vocabulary


def source_tokenizer(checkpoint: ModelFiles) -> SourceTokenizer | None:
    """None for a checkpoint that has no tokenizer at all."""
    folder, vocab_size = checkpoint.path, checkpoint.extent.vocab_size
    if (folder / "tokenizer.json").is_file():
        return JsonTokenizer(folder, vocab_size)
    if (folder / "tokenizer.model").is_file():
        return SentencePieceTokenizer(folder, vocab_size)
    for name in ("vocab.json", "tokenizer_config.json"):
        if (folder / name).is_file():
            raise UnsupportedError(f"{folder}: has {name} but neither tokenizer.json nor tokenizer.model")
    return None


def convertible_vocabulary(source: ModelFiles) -> Vocabulary:
    tokenizer = source_tokenizer(source)
    if tokenizer is None:
        return Vocabulary.model_construct()
    if tokenizer.vocabulary.kind not in (BYTE_LEVEL_BPE, SENTENCEPIECE):
        raise InputError(f"{tokenizer.path}: only byte-level BPE and SentencePiece vocabularies are converted")
    if tokenizer.vocabulary.pretokenizer is None:
        raise InputError(f"{tokenizer.path}: its pre-tokenizer is none that we know llama.cpp's name for")
    return tokenizer.vocabulary
