"""Malformed GGUF files, each one change to a valid control. The bytes are packed here, apart from reader and writer."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from logitproof.model.model import NativeModel

_UINT32, _INT32, _FLOAT32, _BOOL, _STRING, _ARRAY = 4, 5, 6, 7, 8, 9
_Q8_0 = 8
_ALIGNMENT = 32
_HUGE = 2**62

Stage = Literal["reader", "model"]
"""The reader refuses what is no GGUF; the model, a GGUF whose keys and tensors contradict each other."""


@dataclass(frozen=True)
class MalformedCase:
    name: str
    data: bytes
    stage: Stage
    message: str
    """This pattern must match the error's field and problem."""


@dataclass(frozen=True)
class _Tensor:
    name: bytes
    dimensions: tuple[int, ...]
    type: int
    offset: int

    def packed(self) -> bytes:
        count = len(self.dimensions)
        return _string(self.name) + struct.pack(f"<I{count}QIQ", count, *self.dimensions, self.type, self.offset)


@dataclass(frozen=True)
class PackedFile:
    keys: tuple[tuple[bytes, bytes], ...]
    tensors: tuple[_Tensor, ...]
    data: bytes
    magic: bytes = b"GGUF"
    version: int = 3
    tensor_count: int | None = None
    key_count: int | None = None

    def sections(self) -> dict[str, bytes]:
        parts = {
            "magic": self.magic,
            "version": struct.pack("<I", self.version),
            "tensor count": struct.pack("<Q", self.tensor_count or len(self.tensors)),
            "key count": struct.pack("<Q", self.key_count or len(self.keys)),
            "keys": b"".join(_string(key) + value for key, value in self.keys),
            "tensor table": b"".join(tensor.packed() for tensor in self.tensors),
        }
        return parts | {"padding": bytes(-sum(map(len, parts.values())) % _ALIGNMENT), "data": self.data}

    def packed(self) -> bytes:
        return b"".join(self.sections().values())

    def with_key(self, key: bytes, value: bytes | None) -> bytes:
        others = tuple(pair for pair in self.keys if pair[0] != key)
        return replace(self, keys=others if value is None else (*others, (key, value))).packed()

    def with_tensor(self, index: int, **changes: Any) -> bytes:
        tensors = list(self.tensors)
        tensors[index] = replace(tensors[index], **changes)
        return replace(self, tensors=tuple(tensors)).packed()


def _string(text: bytes) -> bytes:
    return struct.pack("<Q", len(text)) + text


def _typed(kind: int, payload: bytes) -> bytes:
    return struct.pack("<I", kind) + payload


def _number(value: object) -> bytes:
    return struct.pack("<If", _FLOAT32, value) if isinstance(value, float) else struct.pack("<II", _UINT32, value)


def _array(kind: int, length: int, payload: bytes = b"") -> bytes:
    return _typed(_ARRAY, struct.pack("<IQ", kind, length) + payload)


def control(model: NativeModel) -> PackedFile:
    size = model.extent.vocab_size
    keys = [(b"general.architecture", _typed(_STRING, _string(b"llama")))]
    keys += [(f"llama.{key}".encode(), _number(value)) for key, value in model.settings.gguf_keys().items()]
    keys.append((b"tokenizer.ggml.tokens", _array(_STRING, size, b"".join(_string(b"t%d" % n) for n in range(size)))))
    tensors, data = [], b""
    for name, weight in model.stored_weights().items():
        data += bytes(-len(data) % _ALIGNMENT)
        tensors.append(_Tensor(model.gguf_map.name(name).encode(), weight.shape[::-1], 0, len(data)))
        data += weight.values().tobytes()
    return PackedFile(tuple(keys), tuple(tensors), data)


def cases(valid: PackedFile) -> Iterator[MalformedCase]:
    yield from _headers(valid)
    yield from _truncations(valid)
    yield from _keys(valid)
    yield from _tensors(valid)
    yield from _contradictions(valid)


def _headers(valid: PackedFile) -> Iterator[MalformedCase]:
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"5e" * 32 + b"\nsize 24768\n"
    yield MalformedCase("git-lfs-pointer", pointer, "reader", "magic.*Git LFS pointer")
    yield MalformedCase(
        "html-page", b"\n<!DOCTYPE html>\n<html><body>401</body></html>\n", "reader", "magic.*HTML page"
    )
    changes: dict[str, tuple[dict[str, Any], str]] = {
        "bad-magic": ({"magic": b"GGML"}, "magic.*not a GGUF"),
        "version-1": ({"version": 1}, "version 1 is not read"),
        "version-4": ({"version": 4}, "version 4 is not read"),
        "big-endian": ({"version": 3 << 24}, "version.*big-endian"),
        "huge-tensor-count": ({"tensor_count": _HUGE}, "tensor count.*over the limit"),
        "huge-key-count": ({"key_count": _HUGE}, "key count.*over the limit"),
        "tensor-count-past-the-end": ({"tensor_count": 200_000}, "tensor count.*bytes follow"),
        "duplicate-key": ({"keys": (*valid.keys, valid.keys[1])}, "key .*duplicate"),
    }
    for name, (change, message) in changes.items():
        yield MalformedCase(name, replace(valid, **change).packed(), "reader", message)


def _truncations(valid: PackedFile) -> Iterator[MalformedCase]:
    whole, start = valid.packed(), 0
    for section, content in valid.sections().items():
        cuts = {"before": start, "inside": start + len(content) // 2} if len(content) > 1 else {}
        for place, length in cuts.items():
            yield MalformedCase(f"cut-{place}-{section.replace(' ', '-')}", whole[:length], "reader", "cut download")
        start += len(content)
    yield MalformedCase("cut-last-byte", whole[:-1], "reader", "tensor .*cut download")


def _keys(valid: PackedFile) -> Iterator[MalformedCase]:
    nested = _array(_ARRAY, 1, struct.pack("<IQ", _ARRAY, 1) * 2000)
    changes = {
        "huge-string": (b"x", _typed(_STRING, struct.pack("<Q", _HUGE)), "key 'x'.*over the limit"),
        "huge-array": (b"x", _array(_INT32, _HUGE), "key 'x'.*over the limit"),
        "array-past-the-end": (b"x", _array(_STRING, 1_000_000), "key 'x'.*bytes follow"),
        "deep-arrays": (b"x", nested, "key 'x'.*nest deeper"),
        "bad-value-type": (b"x", _typed(99, b""), "key 'x'.*99 is not a value type"),
        "bad-item-type": (b"x", _array(99, 1), "key 'x'.*99 is not a value type"),
        "bad-bool": (b"x", _typed(_BOOL, b"\2"), "key 'x'.*0 or 1"),
        "bad-utf8-value": (b"x", _typed(_STRING, _string(b"a\xff")), "key 'x'.*UTF-8"),
        "bad-utf8-key": (b"\xc3(", _number(1), "name of key.*UTF-8"),
        "empty-key": (b"", _number(1), "name of key.*empty"),
        "alignment-zero": (b"general.alignment", _number(0), "alignment'.*must be"),
        "alignment-odd": (b"general.alignment", _number(7), "alignment'.*must be"),
        "missing-architecture": (b"general.architecture", None, "architecture'.*missing"),
        "architecture-not-text": (b"general.architecture", _number(1), "architecture'.*not a string"),
    }
    for name, (key, value, message) in changes.items():
        yield MalformedCase(name, valid.with_key(key, value), "reader", message)


def _tensors(valid: PackedFile) -> Iterator[MalformedCase]:
    last = valid.tensors[-1]
    changes: dict[str, tuple[dict[str, Any], str]] = {
        "bad-tensor-type": ({"type": 999}, "type of tensor.*999"),
        "retired-tensor-type": ({"type": 4}, "type of tensor.*4 is not"),
        "bad-utf8-tensor-name": ({"name": b"\xed\xa0\x80"}, "name of tensor.*UTF-8"),
        "duplicate-tensor": ({"name": valid.tensors[0].name}, "tensor .*duplicate"),
        "zero-dimension": ({"dimensions": (16, 0)}, "dimensions.*has a zero"),
        "five-dimensions": ({"dimensions": (16, 1, 1, 1, 1)}, "dimensions.*over the limit"),
        "size-overflow": ({"dimensions": (2**32, 2**32)}, "dimensions.*overflows"),
        "partial-block": ({"type": _Q8_0}, "dimensions.*not whole Q8_0 blocks"),
        "misaligned": ({"offset": last.offset - 4}, "tensor .*not aligned"),
        "overlap": ({"offset": last.offset - _ALIGNMENT}, "tensor .*overlaps"),
        "data-past-the-end": ({"offset": last.offset + _ALIGNMENT}, "tensor .*past the file"),
        "offset-overflow": ({"offset": 2**64 - _ALIGNMENT}, "tensor .*past the file"),
    }
    for name, (change, message) in changes.items():
        yield MalformedCase(name, valid.with_tensor(-1, **change), "reader", message)


def _contradictions(valid: PackedFile) -> Iterator[MalformedCase]:
    changes = {
        "width-contradicts-shapes": (b"llama.embedding_length", _number(24), "token_embd.*its shape is"),
        "ffn-contradicts-shapes": (b"llama.feed_forward_length", _number(48), "ffn_gate.*its shape is"),
        "kv-heads-contradict-shapes": (b"llama.attention.head_count_kv", _number(4), "attn_k.*its shape is"),
        "heads-do-not-divide": (b"llama.attention.head_count_kv", _number(3), "head_count'.*do not divide"),
        "more-blocks-than-tensors": (b"llama.block_count", _number(3), "block_count'.*is missing"),
        "fewer-blocks-than-tensors": (b"llama.block_count", _number(1), "tensor 'blk.1.*no use"),
        "huge-block-count": (b"llama.block_count", _number(2**31), "block_count'.*not between"),
        "vocabulary-contradicts-size": (b"llama.vocab_size", _number(33), "vocab_size'.*contradicts"),
        "types-contradict-tokens": (b"tokenizer.ggml.token_type", _array(_INT32, 1, bytes(4)), "1 types for"),
        "epsilon-not-finite": (b"llama.attention.layer_norm_rms_epsilon", _number(float("nan")), "epsilon'.*finite"),
        "missing-block-count": (b"llama.block_count", None, "block_count'.*missing"),
    }
    for name, (key, value, message) in changes.items():
        yield MalformedCase(name, valid.with_key(key, value), "model", message)
    yield MalformedCase(
        "swapped-dimensions", valid.with_tensor(0, dimensions=valid.tensors[0].dimensions[::-1]), "model", "shape is"
    )
