"""Opens a model whose family has no native reference, as far as that can be done with no knowledge of the family."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from logitproof.errors import UnsupportedError
from logitproof.families.gguf_keys import ArchitectureKeys
from logitproof.families.limits import Count, Size
from logitproof.formats.adapter_config import base_folder
from logitproof.formats.gguf_reader import GGUFFile, read_gguf
from logitproof.formats.safetensors_reader import config_changes, read_checkpoint_tensors
from logitproof.graph.graph import Extent
from logitproof.model.checkpoint import checkpoint_files, read_checkpoint_config
from logitproof.model.dialects import as_text_model
from logitproof.model.model import ModelFiles, require_model
from logitproof.model.pooling import checkpoint_pooling, gguf_pooling
from logitproof.model.tokenizer import text_config
from logitproof.model.vocabulary import read_vocabulary

NO_EXTENT = Extent(vocab_size=0, width=0, layers=0, context_length=0)
"""A file has this extent if it is no language model, or if it contradicts itself."""
UNLIMITED_CONTEXT = 2**32


def open_generic(path: Path) -> ModelFiles:
    return _open_checkpoint(path) if path.is_dir() else _open_gguf(path)


def open_config(folder: Path) -> ModelFiles:
    """Opens a checkpoint's folder that has no weights."""
    return _open_checkpoint(folder, with_weights=False)


def without_extent(file: GGUFFile) -> ModelFiles:
    return ModelFiles(path=file.paths[0], extent=NO_EXTENT, files=file.paths, gguf=file)


def _open_gguf(path: Path) -> ModelFiles:
    file = as_text_model(read_gguf(path))
    require_model(file)
    architecture, keys = file.architecture, ArchitectureKeys(file)
    if not {f"{architecture}.block_count", f"{architecture}.context_length"} & file.fields.keys():
        return without_extent(file)
    if not (vocab_size := len(read_vocabulary(file).tokens) or keys.get("vocab_size", Size, zero=0)):
        return without_extent(file)
    extent = Extent(
        vocab_size=vocab_size,
        width=keys.get("embedding_length", Size),
        # Blocks that predict further tokens are stored after the others, and do not run.
        layers=keys.get("block_count", Count) - keys.get("nextn_predict_layers", Size, zero=0),
        context_length=keys.get("context_length", Size),
    )
    return ModelFiles(path=path, extent=extent, files=file.paths, gguf=file, pooling=gguf_pooling(file))


def _open_checkpoint(folder: Path, *, with_weights: bool = True) -> ModelFiles:
    values = read_checkpoint_config(folder)
    config = _transformers_config(base_folder(folder), values.get("model_type"))
    changes = config_changes(folder)

    def size(name: str, default: int | None = None) -> int:
        value = changes.get(name) or getattr(config, name, None) or text_config(values).get(name) or default
        if type(value) is not int or value < 1:
            raise UnsupportedError(f"{folder}: config.json describes no language model: it gives no {name}")
        return value

    extent = Extent(
        vocab_size=size("vocab_size"),
        width=size("hidden_size"),
        layers=size("num_hidden_layers"),
        context_length=size("max_position_embeddings", UNLIMITED_CONTEXT),
    )
    files = checkpoint_files(folder, read_checkpoint_tensors(folder) if with_weights else {})
    return ModelFiles(path=folder, extent=extent, files=files, pooling=checkpoint_pooling(folder))


def _transformers_config(folder: Path, model_type: object) -> Any:
    """Has transformers parse the config, with the family's defaults. Returns None for a family that it lacks."""
    import transformers

    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    if isinstance(model_type, str) and model_type in transformers.CONFIG_MAPPING:
        # Its validators raise several unrelated types. Loading the weights reports the same error later.
        with suppress(Exception):
            return transformers.AutoConfig.from_pretrained(
                base_folder(folder), trust_remote_code=False
            ).get_text_config()
    return None
