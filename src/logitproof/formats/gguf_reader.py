"""Opens a GGUF file, and its other shards, only if the whole layout is sound."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from gguf import GGUFValue, GGUFValueType

from logitproof.errors import InputError, UnsupportedError
from logitproof.formats.gguf_cursor import Cursor, MalformedGGUF
from logitproof.formats.remote import open_header
from logitproof.formats.stored import InterleavedTensor, StoredTensor
from logitproof.formats.tensor_types import FILE_TYPE_NAMES, RETIRED_TYPES, TYPE_BY_NUMBER, TYPES_BEFORE_GGUF

MAX_KEYS = 2**16
MAX_TENSORS = 2**18
MAX_NAME_BYTES = 2**16 - 1
MAX_DIMENSIONS = 4
DEFAULT_ALIGNMENT = 32
ARCHITECTURE, ALIGNMENT = "general.architecture", "general.alignment"

_SHARD_NAME = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})\.gguf")
_KEY_COUNT_OFFSET = 16
_Error = TypeVar("_Error", bound=MalformedGGUF)


class MissingShard(InputError):
    def __init__(self, path: Path, number: int, count: int) -> None:
        super().__init__(f"{path}: shard {number} of {count} is missing")
        self.path = path


@dataclass(frozen=True)
class GGUFFile:
    paths: tuple[Path, ...]
    version: int
    fields: dict[str, GGUFValue]
    tensors: dict[str, StoredTensor]
    key_offsets: dict[str, int]
    tensor_offsets: dict[str, int]
    """Each tensor is described at this offset in its own shard."""
    adaptation: str | None = None
    """For a dialect that llama.cpp does not read, this says how the keys and tensors differ from those on disk."""
    media_tensors: dict[str, StoredTensor] = field(default_factory=dict)
    """These belong to an image or sound encoder, and were set apart from the text model's."""

    @property
    def metadata(self) -> dict[str, Any]:
        return {key: field.value for key, field in self.fields.items()}

    @property
    def architecture(self) -> str:
        return str(self.fields[ARCHITECTURE].value)

    @property
    def has_importance_matrix(self) -> bool:
        return any(key.startswith("quantize.imatrix.") for key in self.fields)

    @property
    def file_type(self) -> str | None:
        """Names the quantization that the file declares, such as Q4_K_M. Its tensors are of several types."""
        number = self.metadata.get("general.file_type")
        return FILE_TYPE_NAMES.get(number) if type(number) is int else None

    def edited(self, changes: Mapping[str, GGUFValue | None]) -> "GGUFFile":
        """Returns the header with other values for some keys. A value of None removes its key."""
        fields = {**self.fields, **changes}
        return replace(self, fields={key: value for key, value in fields.items() if value is not None})

    def key_error(self, key: str, problem: str, kind: type[_Error] = MalformedGGUF) -> _Error:  # type: ignore[assignment]
        """Makes an error at a key's offset. A key that is absent is reported at the count of keys."""
        return kind(self.paths[0], f"key {key!r}", self.key_offsets.get(key, _KEY_COUNT_OFFSET), problem)

    def unsupported(self, what: str) -> UnsupportedError:
        return UnsupportedError(f"{self.paths[0]}: {what}")

    def tensor_error(self, name: str, problem: str) -> MalformedGGUF:
        return MalformedGGUF(self.tensors[name].path, f"tensor {name!r}", self.tensor_offsets[name], problem)


def read_gguf(path: Path) -> GGUFFile:
    file = read_shard(path)
    if file.metadata.get("split.no", 0) != 0:
        raise file.key_error("split.no", "this is not the first shard; name the one numbered 00001")
    if not isinstance(file.metadata.get(ARCHITECTURE), str):
        raise file.key_error(ARCHITECTURE, "missing, or not a string")
    return file if file.metadata.get("split.count", 1) in (0, 1) else _with_other_shards(file)


def first_shard(path: Path) -> Path:
    """Finds the first shard by the file's name. It returns the file itself if there is none."""
    name = _SHARD_NAME.fullmatch(path.name)
    first = path.with_name(f"{name['stem']}-00001-of-{name['count']}.gguf") if name else path
    return first if first.is_file() else path


def _with_other_shards(file: GGUFFile) -> GGUFFile:
    first = file.paths[0]
    count = file.metadata["split.count"]
    name = _SHARD_NAME.fullmatch(first.name)
    if not name or (int(name["number"]), int(name["count"])) != (1, count):
        raise file.key_error("split.count", f"the file's name does not end as the first of {count!r} shards")
    for index in range(1, int(count)):
        path = first.with_name(f"{name['stem']}-{index + 1:05d}-of-{name['count']}.gguf")
        if not path.is_file():
            raise MissingShard(path, index + 1, count)
        shard = read_shard(path)
        if shard.metadata.get("split.no") != index:
            raise shard.key_error("split.no", f"expected {index}, by the file's name")
        if repeated := shard.tensors.keys() & file.tensors.keys():
            raise shard.tensor_error(min(repeated), "an earlier shard has a tensor of this name")
        file = replace(
            file,
            paths=(*file.paths, path),
            tensors=file.tensors | shard.tensors,
            tensor_offsets=file.tensor_offsets | shard.tensor_offsets,
        )
    if file.metadata.get("split.tensors.count") != len(file.tensors):
        raise file.key_error("split.tensors.count", f"the shards hold {len(file.tensors)} tensors")
    return file


def read_shard(path: Path) -> GGUFFile:
    """Reads the header of one file, which need not be a model."""
    with open_header(path) as stream:
        _require_magic(path, stream.read(512))
        stream.seek(0)
        cursor = Cursor(path, stream)
        cursor.read("magic", 4)
        file = GGUFFile((path,), _version(cursor), {}, {}, {}, {})
        tensor_count = cursor.count("tensor count", MAX_TENSORS)
        for index in range(cursor.count("key count", MAX_KEYS)):
            key = _new_name(cursor, "key", index, file.key_offsets)
            file.fields[key] = cursor.value(f"key {key!r}")
        for index in range(tensor_count):
            name = _new_name(cursor, "tensor", index, file.tensor_offsets)
            file.tensors[name] = _tensor(cursor, name)
        return _placed(file, header_end=cursor.offset, size=cursor.size)


def _require_magic(path: Path, opening: bytes) -> None:
    if b"GGUF".startswith(opening[:4]):
        return
    if opening.startswith(b"version https://git-lfs"):
        problem = "this is a Git LFS pointer, not the model; run `git lfs pull`"
    elif re.search(rb"(?i)<!doctype html|<html", opening[:512]):
        problem = "this is an HTML page, not the model; download it again"
    else:
        problem = f"not a GGUF file: it starts with {opening[:4]!r}"
    raise MalformedGGUF(path, "magic", 0, problem)


def _version(cursor: Cursor) -> int:
    data = cursor.read("version", 4)
    if int.from_bytes(data, "big") in (2, 3):
        raise cursor.error("version", 4, "this file is big-endian; only little-endian files are read")
    version = int.from_bytes(data, "little")
    if version not in (2, 3):
        raise cursor.error("version", 4, f"version {version} is not read; 2 and 3 are")
    return version


def _new_name(cursor: Cursor, kind: str, index: int, offsets: dict[str, int]) -> str:
    offset = cursor.offset
    name = cursor.string(f"name of {kind} {index}", MAX_NAME_BYTES)
    if not name:
        raise cursor.error(f"name of {kind} {index}", offset, "empty")
    if name in offsets:
        raise cursor.error(f"{kind} {name!r}", offset, f"a duplicate of the one at byte {offsets[name]}")
    offsets[name] = offset
    return name


def _tensor(cursor: Cursor, name: str) -> StoredTensor:
    field = f"dimensions of tensor {name!r}"
    start = cursor.offset
    dimensions = [cursor.unsigned(field, 8) for _ in range(cursor.count(field, MAX_DIMENSIONS, width=4))] or [1]
    if 0 in dimensions:
        raise cursor.error(field, start, f"{dimensions} has a zero")
    if math.prod(dimensions) >= 2**63:
        raise cursor.error(field, start, f"the product of {dimensions} overflows 64 bits")
    type_field = f"type of tensor {name!r}"
    number = cursor.unsigned(type_field, 4)
    if number in TYPES_BEFORE_GGUF:
        problem = f"{number} is not a GGUF type; llama.cpp dropped {TYPES_BEFORE_GGUF[number]} before GGUF existed"
        raise cursor.error(type_field, cursor.offset - 4, problem)
    if number not in TYPE_BY_NUMBER:
        raise cursor.error(type_field, cursor.offset - 4, f"{number} is not a known tensor type")
    kind = TYPE_BY_NUMBER[number]
    if dimensions[0] % kind.block:
        raise cursor.error(field, start, f"a row of {dimensions[0]} is not whole {kind.name} blocks of {kind.block}")
    offset = cursor.unsigned(f"offset of tensor {name!r}", 8)
    place = tuple(reversed(dimensions)), cursor.path, offset, math.prod(dimensions) // kind.block * kind.block_bytes
    if weave := RETIRED_TYPES.get(kind.name):
        if math.prod(dimensions[1:2]) % weave.rows:
            raise cursor.error(field, start, f"{kind.name} needs a multiple of {weave.rows} rows")
        return InterleavedTensor(name, weave.plain_type, *place, converted_from=kind.name)
    return StoredTensor(name, kind.name, *place)


def _placed(file: GGUFFile, header_end: int, size: int) -> GGUFFile:
    """Checks the tensors' extents, and makes their offsets count from the start of the file."""
    field = file.fields.get(ALIGNMENT, GGUFValue(DEFAULT_ALIGNMENT, GGUFValueType.UINT32))
    alignment = field.value
    # The specification allows multiples of 8 and ggml powers of two; either is legal here.
    if field.type != GGUFValueType.UINT32 or alignment == 0 or (alignment % 8 and alignment not in (1, 2, 4)):
        raise file.key_error(ALIGNMENT, "must be a uint32, and a multiple of 8 or a power of two")
    data_start = header_end + -header_end % alignment
    previous = None
    for tensor in sorted(file.tensors.values(), key=lambda tensor: tensor.offset):
        if tensor.offset % alignment:
            raise file.tensor_error(tensor.name, f"offset {tensor.offset} is not aligned to {alignment}")
        if previous and tensor.offset < previous.offset + previous.nbytes:
            raise file.tensor_error(tensor.name, f"its data overlaps that of {previous.name!r}")
        if (end := data_start + tensor.offset + tensor.nbytes) > size:
            problem = f"its data ends at byte {end}, past the file's {size}; is this a cut download?"
            raise file.tensor_error(tensor.name, problem)
        previous = tensor
    tensors = {name: replace(tensor, offset=data_start + tensor.offset) for name, tensor in file.tensors.items()}
    return replace(file, tensors=tensors)
