"""The inputs that several checks share. Each check converts afresh, so none can pass on a stale file."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from logitproof.engines.probes import spread_ids
from logitproof.errors import InputError
from logitproof.formats.gguf_reader import ARCHITECTURE, GGUFFile, read_gguf
from logitproof.formats.gguf_writer import Plain, typed, write_gguf
from logitproof.formats.stored import Array
from logitproof.model.json_tokenizer import JsonTokenizer
from logitproof.model.model import NativeModel, open_model
from logitproof.model.source_tokenizer import convertible_vocabulary, source_tokenizer
from logitproof.model.synthetic import write_weights
from logitproof.publish.convert import convert

SYNTHETIC = "synthetic"
REAL = "smollm2-135m"


def full_prompt(model: NativeModel) -> list[int]:
    return spread_ids(model.extent.vocab_size, model.extent.context_length)


def converted(source: NativeModel, path: Path, type_name: str = "f32") -> NativeModel:
    convert(source, path, type_name)
    return open_model(path)


def variant(model: NativeModel, folder: Path, changes: Mapping[str, Array]) -> NativeModel:
    """Copies a checkpoint, with some weights replaced or added."""
    write_weights(
        {name: model.weights[name] for name in model.stored_weights()} | dict(changes), model.settings, folder
    )
    shutil.copy(model.path / "config.json", folder)
    return open_model(folder)


def tokenizer_of(source: NativeModel) -> JsonTokenizer:
    if isinstance(tokenizer := source_tokenizer(source), JsonTokenizer):
        return tokenizer
    raise InputError("this check needs a model with a tokenizer.json")


def vocabulary_file(source: NativeModel, path: Path, **changes: Plain) -> GGUFFile:
    """Writes a GGUF with the keys that `convert` would write for the tokenizer, and no weights."""
    metadata = convertible_vocabulary(source).model_copy(update=changes).metadata()
    metadata[ARCHITECTURE] = source.family.architecture
    write_gguf(path, {key: typed(value) for key, value in metadata.items()}, [])
    return read_gguf(path)
