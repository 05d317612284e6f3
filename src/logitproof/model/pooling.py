"""How an embedding model turns its tokens' vectors into one."""

from pathlib import Path
from typing import get_args

from gguf import PoolingType

from logitproof.formats.gguf_reader import GGUFFile
from logitproof.graph.operators import Pooling
from logitproof.model.modules import MODULE_CONFIG, modules_folder, read_modules
from logitproof.model.tokenizer import optional_json

GGUF_POOLINGS = {kind.name.lower(): int(kind) for kind in PoolingType if kind}
_FLAG = "pooling_mode_"
_GGUF_NAMES = {"mean_tokens": "mean", "cls_token": "cls", "lasttoken": "last"}


def checkpoint_pooling(folder: Path) -> str | None:
    """Returns one of `GGUF_POOLINGS`, or the checkpoint's own name for a pooling that GGUF lacks."""
    folder = modules_folder(folder)
    paths = (folder / each.path / MODULE_CONFIG for each in read_modules(folder) if each.kind == "Pooling")
    config = next(map(optional_json, paths), {})
    modes = [key.removeprefix(_FLAG) for key, value in config.items() if key.startswith(_FLAG) and value is True]
    named = config.get("pooling_mode") or modes
    chosen = [str(mode) for mode in (named if isinstance(named, list) else [named])]
    return " and ".join(_GGUF_NAMES.get(mode, mode) for mode in chosen) or None


def gguf_pooling(file: GGUFFile) -> str | None:
    number = file.metadata.get(f"{file.architecture}.pooling_type")
    known = (name for name, value in GGUF_POOLINGS.items() if value == number)
    return next(known, f"type {number}") if number else None


def known_pooling(name: str | None) -> Pooling | None:
    """Returns None for a pooling that the reference does not compute, such as a reranker's."""
    return next((kind for kind in get_args(Pooling) if kind == name), None)
