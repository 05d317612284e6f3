"""Chooses among a checkpoint's tokenizer files."""

from logitproof.errors import UnsupportedError
from logitproof.model.json_tokenizer import JsonTokenizer
from logitproof.model.model import ModelFiles
from logitproof.model.sentencepiece_tokenizer import SentencePieceTokenizer
from logitproof.model.tokenizer import SourceTokenizer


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
