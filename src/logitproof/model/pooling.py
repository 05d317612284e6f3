"""How an embedding model turns its tokens' vectors into one."""

from pathlib import Path
from typing import get_args

import pydantic_core
from gguf import PoolingType
from pydantic import BaseModel, RootModel

from logitproof.errors import InputError
from logitproof.formats.files import read_json_object, read_text
from logitproof.formats.gguf_reader import ARCHITECTURE, GGUFFile
from logitproof.formats.validation import validated
from logitproof.graph.operators import Pooling

MODULES_FILE = "modules.json"
GGUF_POOLINGS = {kind.name.lower(): int(kind) for kind in PoolingType if kind}
_FLAG = "pooling_mode_"
_GGUF_NAMES = {"mean_tokens": "mean", "cls_token": "cls", "lasttoken": "last"}


class _Module(BaseModel):
    type: str
    path: str


def pooling_file(folder: Path) -> Path | None:
    """sentence-transformers keeps it in a folder of its own, which `modules.json` names."""
    if not (path := folder / MODULES_FILE).is_file():
        return None
    try:
        listed = pydantic_core.from_json(read_text(path, 2**20))
    except ValueError as error:
        raise InputError(f"{path}: not valid JSON: {error}") from error
    for module in validated(RootModel[list[_Module]], listed, path).root:
        if module.type.endswith("Pooling"):
            if Path(module.path).name != module.path or module.path in ("", ".."):
                raise InputError(f"{path}: the pooling module's path must name a folder beside it, not {module.path!r}")
            return folder / module.path / "config.json"
    return None


def checkpoint_pooling(folder: Path) -> str | None:
    """One of `GGUF_POOLINGS`, or else the checkpoint's own words for a pooling that GGUF lacks."""
    if (path := pooling_file(folder)) is None or not path.is_file():
        return None
    config = read_json_object(path)
    modes = [key.removeprefix(_FLAG) for key, value in config.items() if key.startswith(_FLAG) and value is True]
    named = config.get("pooling_mode") or modes
    chosen = [str(mode) for mode in (named if isinstance(named, list) else [named])]
    return " and ".join(_GGUF_NAMES.get(mode, mode) for mode in chosen) or None


def gguf_pooling(file: GGUFFile) -> str | None:
    number = file.metadata.get(f"{file.metadata[ARCHITECTURE]}.pooling_type")
    known = (name for name, value in GGUF_POOLINGS.items() if value == number)
    return next(known, f"type {number}") if number else None


def known_pooling(name: str | None) -> Pooling | None:
    """None for one that the reference does not compute, such as a reranker's."""
    return next((kind for kind in get_args(Pooling) if kind == name), None)
