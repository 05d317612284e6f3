"""Hashing files, reading JSON objects, and writing files whole or not at all."""

import codecs
import hashlib
import json
import math
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pydantic_core

from logitproof.errors import InputError


def sha256_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sha256_text(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        # Unlike the standard parser, this one refuses half a surrogate pair, which no library could take.
        value = pydantic_core.from_json(path.read_bytes().removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        raise InputError(f"{path}: not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise InputError(f"{path}: expected a JSON object")
    return value


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, in which a number that is not finite becomes null."""
    return json.dumps(_finite(value), indent=indent, allow_nan=False)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_json(target: Path, value: Any) -> None:
    with replacing(target) as scratch:
        scratch.write_text(to_json(value, indent=2) + "\n", encoding="utf-8")


@contextmanager
def replacing(target: Path, inputs: Iterable[Path] = ()) -> Iterator[Path]:
    """A scratch path that becomes `target` if the block ends well. Files made beside it are removed."""
    if target.is_dir():
        raise InputError(f"{target} is a folder; name a file to write")
    if target.exists() and any(target.samefile(path) for path in inputs):
        raise InputError(f"{target} is an input of this run and will not be overwritten")
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".logitproof-") as folder:
        scratch = Path(folder) / target.name
        yield scratch
        scratch.replace(target)
