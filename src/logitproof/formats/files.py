"""Hashing files, reading text and JSON objects, and writing files whole or not at all."""

import gc
import hashlib
import io
import json
import math
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import pydantic_core

from logitproof.errors import EngineError, InputError
from logitproof.formats.scratch import scratch_folder

_FULL_BELOW_BYTES = 2**20
# After each piece the hashing waits for the interpreter's lock, which another thread may hold for milliseconds.
_BYTES_HASHED_AT_ONCE = 2**23


def sha256_file(path: Path) -> str:
    digest, buffer = hashlib.sha256(), memoryview(bytearray(min(path.stat().st_size + 2**12, _BYTES_HASHED_AT_ONCE)))
    with path.open("rb") as file:
        while count := file.readinto(buffer):
            digest.update(buffer[:count])
    return digest.hexdigest()


def sha256_text(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()


def read_text(path: Path, max_bytes: int) -> str:
    """Reads UTF-8, UTF-16 or UTF-32, and turns every kind of line ending into a newline."""
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    if path.stat().st_size > max_bytes:
        limit = f"{max_bytes >> 20} MiB" if max_bytes >> 20 else f"{max_bytes >> 10} KiB"
        raise InputError(f"{path}: over the limit of {limit} for such a file")
    raw = path.read_bytes()
    try:
        text = io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw)).read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not valid {error.encoding.upper()}; save it as UTF-8") from error
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{path}, line {line}: holds a NUL byte, so it is not text; save it as UTF-8")
    return text


def read_json_object(path: Path, max_bytes: int = 2**28) -> dict[str, Any]:
    try:
        # Unlike the standard parser, this one refuses half a surrogate pair, which no library could take.
        value = pydantic_core.from_json(read_text(path, max_bytes))
    except ValueError as error:
        raise InputError(f"{path}: not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise InputError(f"{path}: expected a JSON object")
    return value


def to_json(value: Any, indent: int | None = None) -> str:
    """Returns strict JSON, in which a number that is not finite becomes null."""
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


def resolved(path: Path) -> Path:
    """Returns where a path leads once its missing folders are made, so `absent/../x` is `x`."""
    # Path.resolve() raises on a loop of links.
    return Path(os.path.realpath(path))


def is_same_file(first: Path, second: Path) -> bool:
    """Says whether two paths lead to one file, which need not exist yet. Hard links count as one file."""
    first, second = resolved(first), resolved(second)
    return first == second or (first.exists() and second.exists() and first.samefile(second))


def require_replaceable(target: Path, inputs: Iterable[Path]) -> None:
    place = resolved(target)
    if place.is_dir():
        raise InputError(f"{target} is a folder; name a file to write")
    if place.exists() and not place.is_file():
        raise InputError(f"{target} is a device or a pipe; name a file to write")
    if any(is_same_file(place, path) for path in inputs):
        raise InputError(f"{target} is an input of this run and will not be overwritten")


def require_writable(target: Path) -> None:
    with _scratch_beside(target):
        pass


@contextmanager
def replacing(target: Path, inputs: Iterable[Path] = ()) -> Iterator[Path]:
    """Yields a scratch path that becomes `target` if the block ends well. Files made beside it are removed."""
    require_replaceable(target, inputs)
    with _scratch_beside(target) as folder:
        try:
            yield (scratch := folder / target.name)
        except (OSError, EngineError) as error:
            # NumPy and llama.cpp do not say why a write was cut short.
            if shutil.disk_usage(folder).free < _FULL_BELOW_BYTES:
                raise InputError(f"{target}: its disk is full; free some space, or write it elsewhere") from error
            if isinstance(error, OSError) and not error.filename:
                raise InputError(f"{target} was not written: {error.strerror or 'a write was cut short'}") from error
            raise
        _move_over(scratch, target)


def _move_over(made: Path, target: Path) -> None:
    """Windows neither moves nor replaces a file that is open or mapped. What was made is then kept beside it."""
    with suppress(PermissionError):
        made.replace(target)
        return
    # An array that only a cycle of references holds may still map one of the two.
    gc.collect()
    try:
        made.replace(target)
    except PermissionError as error:
        kept = made.replace(target.with_stem(f"{target.stem}-{uuid.uuid4().hex[:8]}"))
        raise OSError(error.errno, f"it is in use or protected; the new file is {kept.name}", str(target)) from error


@contextmanager
def _scratch_beside(target: Path) -> Iterator[Path]:
    with ExitStack() as stack:
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            folder = stack.enter_context(scratch_folder(target.parent))
        except OSError as error:
            # The system would name the scratch folder, which the user never asked for.
            raise OSError(error.errno, f"cannot write in its folder: {error.strerror}", str(target)) from error
        yield folder
