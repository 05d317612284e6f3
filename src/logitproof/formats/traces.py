"""Trace files: `token_ids` and taps, as safetensors or npz."""

import difflib
import math
import os
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import safetensors.numpy
from pydantic import BaseModel, BeforeValidator, PositiveInt

from logitproof.errors import InputError
from logitproof.formats.gguf_reader import read_shard
from logitproof.formats.safetensors_reader import read_safetensors
from logitproof.formats.stored import Array
from logitproof.formats.validation import validated

SUFFIXES = (".safetensors", ".npz")
CacheType = Literal["f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"]
MAX_TRACE_BYTES, MAX_ENTRIES, MAX_TOKENS = 2**36, 2**16, 2**20
FLOAT_TYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def _cache_type(name: str) -> str:
    name = str(name).strip().lower()
    return {spelled: short.lower() for short, spelled in FLOAT_TYPES.items()}.get(name, name)


def _sizes(text: str) -> list[str]:
    return re.split(r"[,\s]+", str(text).strip("[]() \n,"))


class Declarations(BaseModel):
    row_order: Literal["source", "gguf"] = "source"
    precision: Literal["float32", "float16", "bfloat16", "ggml"] = "float32"
    cache_type: Annotated[CacheType | None, BeforeValidator(_cache_type)] = None
    chunks: Annotated[tuple[PositiveInt, ...], BeforeValidator(_sizes)] = ()


@dataclass(frozen=True)
class Entry:
    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], Array]


@dataclass(frozen=True)
class Trace:
    token_ids: list[int]
    entries: dict[str, Entry]
    declared: Declarations
    positions: Array | None = None
    top_ids: Array | None = None
    """The token of each value in `logits`, if that entry has only the likeliest."""


def require_trace_suffix(path: Path) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"{path}: a trace file ends in .safetensors or .npz")


def write_trace(
    path: Path, token_ids: Sequence[int], taps: Mapping[str, Array], precision: str = "float32", **more: str
) -> None:
    """Writes a trace in the format of the path's suffix. `more` holds further declarations."""
    arrays: dict[str, Any] = {"token_ids": np.asarray(token_ids, np.int64)}
    # safetensors writes an array's memory as it lies, whatever its strides.
    arrays |= {name: np.ascontiguousarray(value) for name, value in taps.items()}
    declared: dict[str, Any] = Declarations.model_validate({"precision": precision}).model_dump(exclude_defaults=True)
    declared |= more
    if path.suffix.lower() == ".npz":
        with path.open("wb") as file:
            np.savez(file, **arrays, **declared)
    else:
        try:
            safetensors.numpy.save_file(arrays, path, declared or None)
        except safetensors.SafetensorError as error:
            # The library gives the system's error only as text.
            if number := re.search(r"os error (\d+)", str(error)):
                raise OSError(int(number[1]), os.strerror(int(number[1]))) from error
            raise


def read_trace(path: Path) -> Trace:
    """Reads the token ids and the shapes. The taps stay on disk."""
    if path.suffix.lower() != ".gguf":
        require_trace_suffix(path)
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    if path.stat().st_size > MAX_TRACE_BYTES:
        raise InputError(f"{path}: over the limit of {MAX_TRACE_BYTES >> 30} GiB for a trace; keep fewer taps")
    readers = {".npz": _npz_entries, ".safetensors": _safetensors_entries, ".gguf": _results_entries}
    entries, texts = readers[path.suffix.lower()](path)
    ids = entries.pop("token_ids", None)
    if ids is None:
        raise InputError(f"{path}: a trace needs token_ids")
    if not ids.dtype.lower().startswith(("i", "u")) or ids.shape[:-1] not in ((), (1,)):
        raise InputError(f"{path}: token_ids must be one row of integers, but it is {ids.dtype} of shape {ids.shape}")
    if math.prod(ids.shape) > MAX_TOKENS:
        raise InputError(f"{path}: {math.prod(ids.shape):,} token ids is over the limit of {MAX_TOKENS:,}")
    # Other keys are the engine's own, but a slip in one of ours would have the trace judged by the default.
    ours = [*Declarations.model_fields, "positions"]
    for key in (texts.keys() | entries.keys()).difference(ours):
        for close in difflib.get_close_matches(key.lower()[:100], ours, 1, 0.85):
            raise InputError(f"{path}: unknown key {key!r}; did you mean {close!r}?")
    if misplaced := {"positions"} & texts.keys() | Declarations.model_fields.keys() & entries.keys():
        raise InputError(f"{path}: positions is a tensor, and the declarations are text; {min(misplaced)} is not")
    token_ids, declared = ids.read().ravel().tolist(), validated(Declarations, texts, path)
    if declared.chunks and sum(declared.chunks) != len(token_ids):
        raise InputError(f"{path}: its chunks add up to {sum(declared.chunks):,} tokens, but it has {len(token_ids):,}")
    positions = entries.pop("positions", None)
    return Trace(token_ids, entries, declared, _positions(path, positions, len(token_ids)) if positions else None)


def _positions(path: Path, entry: Entry, tokens: int) -> Array:
    if not entry.dtype.lower().startswith(("i", "u")) or entry.shape not in ((tokens,), (1, tokens)):
        raise InputError(f"{path}: positions must be an integer for each of the {tokens:,} tokens")
    positions = entry.read().ravel().astype(np.int64)
    if (positions < 0).any() or (np.diff(positions) < 1).any():
        raise InputError(f"{path}: each position must be later than the one before, and none can be negative")
    return positions


def _results_entries(path: Path) -> tuple[dict[str, Entry], dict[str, str]]:
    """Reads what `llama-results` writes. Each token's logits lie together, whatever shape the file declares."""
    tensors = read_shard(path).tensors
    ids, logits = tensors.get("tokens"), tensors.get("logits")
    if not (ids and logits and (ids.type, logits.type) == ("I32", "F32")) or math.prod(logits.shape) % ids.shape[-1]:
        raise InputError(f"{path}: a GGUF can be a trace only if `llama-results` wrote it, with tokens and logits")
    shape = ids.shape[-1], math.prod(logits.shape) // ids.shape[-1]
    entries = {
        "token_ids": Entry(ids.shape, "int32", lambda: ids.raw().view("<i4")),
        "logits": Entry(shape, "float32", logits.rows),
    }
    return entries, {"precision": "ggml"}


def _safetensors_entries(path: Path) -> tuple[dict[str, Entry], dict[str, str]]:
    tensors = read_safetensors(path)
    _require_few(path, len(tensors))
    file: Any = safetensors.safe_open(path, framework="numpy")
    entries = {
        tensor.name: Entry(
            tensor.shape,
            FLOAT_TYPES.get(tensor.type, tensor.type),
            tensor.rows if tensor.type in FLOAT_TYPES else partial(file.get_tensor, tensor.name),
        )
        for tensor in tensors
    }
    return entries, file.metadata() or {}


def _npz_entries(path: Path) -> tuple[dict[str, Entry], dict[str, str]]:
    def read(member: str) -> Array:
        with _archive(path) as archive, archive.open(member) as file:
            return np.lib.format.read_array(file, allow_pickle=False)

    entries, texts = {}, {}
    with _archive(path) as archive:
        _require_few(path, len(archive.namelist()))
        for member in archive.namelist():
            with archive.open(member) as file:
                older = np.lib.format.read_magic(file) == (1, 0)
                read_header = np.lib.format.read_array_header_1_0 if older else np.lib.format.read_array_header_2_0
                shape, _, dtype = read_header(file)
            name = member.removesuffix(".npy")
            if name in Declarations.model_fields:
                texts[name] = ",".join(read(member).astype(str).ravel())
            else:
                entries[name] = Entry(shape, dtype.name, partial(read, member))
    return entries, texts


def _require_few(path: Path, entries: int) -> None:
    if entries > MAX_ENTRIES:
        raise InputError(f"{path}: {entries:,} entries is over the limit of {MAX_ENTRIES:,}")


@contextmanager
def _archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (InputError, MemoryError, PermissionError):
        raise
    except (
        Exception
    ) as error:  # Damage reaches zipfile, its decompressors and NumPy's parser, each with its own errors.
        raise InputError(f"{path}: not a whole npz file of plain arrays: {error}") from error
