"""Opens a model whose family has no native reference, as far as that can be done with no knowledge of the family."""

from pathlib import Path

from logitproof.errors import UnsupportedError
from logitproof.formats.gguf_reader import ARCHITECTURE, read_gguf
from logitproof.formats.safetensors_reader import read_checkpoint_tensors
from logitproof.model.gguf_keys import ArchitectureKeys
from logitproof.model.model import ModelFiles, checkpoint_files, read_checkpoint_config, require_model
from logitproof.model.spec import Extent
from logitproof.model.vocabulary import read_vocabulary


def open_foreign(path: Path) -> ModelFiles:
    return _open_checkpoint(path) if path.is_dir() else _open_gguf(path)


def _open_gguf(path: Path) -> ModelFiles:
    file = read_gguf(path)
    require_model(file)
    architecture, keys = file.metadata[ARCHITECTURE], ArchitectureKeys(file, {})
    if f"{architecture}.block_count" not in file.fields or not read_vocabulary(file).tokens:
        raise file.unsupported(f"unsupported architecture {architecture!r}: the file describes no language model of it")
    extent = Extent(
        vocab_size=keys.vocab_size(),
        width=keys.size("embedding_length"),
        # Blocks that predict further tokens are stored after the others, and do not run.
        layers=keys.count("block_count") - (keys.optional_size("nextn_predict_layers") or 0),
        context_length=keys.size("context_length"),
    )
    return ModelFiles(path=path, spec=extent, files=file.paths, gguf=file)


def _open_checkpoint(folder: Path) -> ModelFiles:
    import transformers

    kind = read_checkpoint_config(folder).get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise UnsupportedError(
            f"{folder}: unsupported architecture {kind!r}: transformers lacks it, and remote code is never run"
        )
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False).get_text_config()
        extent = Extent(
            vocab_size=config.vocab_size,
            width=config.hidden_size,
            layers=config.num_hidden_layers,
            context_length=getattr(config, "max_position_embeddings", None) or 2**32,
        )
    except Exception as error:  # Its validators raise several unrelated types.
        raise UnsupportedError(f"{folder}: transformers reads no language model in config.json: {error}") from error
    return ModelFiles(path=folder, spec=extent, files=checkpoint_files(folder, read_checkpoint_tensors(folder)))
