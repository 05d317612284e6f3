"""What can be read of a checkpoint folder of any family: its config, its files and its text model's tensors."""

import re
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from logitproof.errors import InputError
from logitproof.formats.adapter_config import ADAPTER_CONFIG, base_folder, is_adapter
from logitproof.formats.files import read_json_object
from logitproof.formats.safetensors_reader import config_changes, weight_files
from logitproof.formats.stored import JoinedTensor, StoredTensor
from logitproof.model.modules import MODULES_FILE, module_files
from logitproof.model.tokenizer import NAMED_TEMPLATES_FOLDER, TEKKEN_FILE, TIKTOKEN_FILE, TOKENIZER_CODE, text_config

CHECKPOINT_SIDE_FILES = (
    "config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "tokenizer.json",
    "tokenizer.model",
    TEKKEN_FILE,
    TIKTOKEN_FILE,
    "vocab.txt",
    "tokenizer_config.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    MODULES_FILE,
)
NAMED_TEMPLATES = f"{NAMED_TEMPLATES_FOLDER}/*.jinja"
BASE_PREFIX = "(base)/"
MAX_CONFIG_BYTES = 2**24
_MODEL_FILES = ("*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt", "vocab.txt", "model*.safetensors")


def read_checkpoint_config(folder: Path) -> dict[str, Any]:
    if is_adapter(folder):
        config, changes = read_checkpoint_config(base_folder(folder)), config_changes(folder)
        text_config(config).update(changes)
        return config | changes
    if not (folder / "config.json").is_file():
        hint = "; name one of its GGUF files" if any(folder.glob("*.gguf")) else ""
        raise InputError(f"{folder}: not a checkpoint folder: it has no config.json{hint}")
    return read_json_object(folder / "config.json", MAX_CONFIG_BYTES)


def checkpoint_files(folder: Path, tensors: dict[str, StoredTensor]) -> tuple[Path, ...]:
    """An adapter's own files come before its base's."""
    of_base = checkpoint_files(base_folder(folder), tensors) if is_adapter(folder) else ()
    files = {*(weight_files(folder) if tensors else ()), *(folder / name for name in CHECKPOINT_SIDE_FILES)}
    files.add(folder / ADAPTER_CONFIG)
    files |= {*folder.glob(NAMED_TEMPLATES), *(folder / name for name in module_files(folder))}
    if (folder / TIKTOKEN_FILE).is_file():
        files |= set(folder.glob(TOKENIZER_CODE))
    return (*sorted(path for path in files.difference(of_base) if path.is_file()), *of_base)


def readable_files(folder: Path) -> set[Path]:
    """Returns every file that we or transformers might read or look for. It errs on the side of too many."""
    config = read_checkpoint_config(folder)
    # These keys send transformers to files of any name, in any subfolder.
    redirected = config.keys() & {"transformers_weights", "configuration_files"}
    patterns = [*_MODEL_FILES, *(("**/*.json", "**/*.safetensors") if redirected else ())]
    folders = {folder, base_folder(folder)}
    return {path for each in folders for pattern in patterns for path in each.glob(pattern) if path.is_file()}


def name_within(folder: Path, path: Path) -> str:
    """Names one of a checkpoint's files in a way that does not depend on where the checkpoint or its base lies."""
    if (base := base_folder(folder)) != folder and path.is_relative_to(base) and path.parent != folder:
        return f"{BASE_PREFIX}{path.relative_to(base).as_posix()}"
    return path.relative_to(folder).as_posix()


def with_shards_joined(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Joins `X.shard_0.weight`, `X.shard_1.weight` and so on into `X.weight`, as transformers does."""
    tensors = dict(tensors)
    for stem in [name.removesuffix(".shard_0.weight") for name in tensors if name.endswith(".shard_0.weight")]:
        names = list(takewhile(tensors.__contains__, (f"{stem}.shard_{number}.weight" for number in count())))
        tensors[f"{stem}.weight"] = JoinedTensor.of(f"{stem}.weight", list(map(tensors.pop, names)))
    return tensors


def text_model_name(name: str) -> str:
    """Turns a multimodal checkpoint's name for a tensor into the name that the text model alone gives it."""
    for wrapped in ("model.language_model.", "model.text_model."):
        name = name.replace(wrapped, "model.", 1)
    return name.removeprefix("language_model.")


def is_of_media_encoder(name: str) -> bool:
    """Says whether a tensor serves only images or sound. mlx-lm leaves those out, and no text reads them."""
    return bool(re.search(r"(^|\.)(visual|(vision|audio)_\w+|embed_(vision|audio)|multi_modal_projector)\.", name))
