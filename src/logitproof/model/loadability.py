"""Compares a GGUF's keys and the types of its tensors with what our converter writes for the same model.

Whether a file loads is found by loading it. This stands in where no llama.cpp is at hand, and it tells what to change
in a file that llama.cpp refuses.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import prod

from gguf import GGUFValue, GGUFValueType

from logitproof.families.gguf_keys import PATTERN, PER_BLOCK_KEYS, PREDICTION_LAYERS
from logitproof.families.tensor_map import Stack
from logitproof.formats.gguf_reader import ALIGNMENT, GGUFFile
from logitproof.formats.gguf_writer import Plain, typed
from logitproof.formats.tensor_types import block_size, is_quantized
from logitproof.graph.operators import CausalConvolution, Lookup
from logitproof.model.model import ModelFiles, NativeModel
from logitproof.model.vocabulary import NAME, key_of, read_vocabulary
from logitproof.results.causes import key_remedy

_GENERAL_TYPES = {NAME: typed(""), "general.file_type": typed(0)}
# llama.cpp takes any of these for an array that has a value for each block.
_WHOLE_NUMBERS = {GGUFValueType.INT32, GGUFValueType.UINT32, GGUFValueType.BOOL}
_FLOATS = ("F32", "F16", "BF16")
_SEGMENT_EMBEDDING = "token_types.weight"
_AGAIN = "Convert again, or mend this file with `logitproof repair`."


@dataclass(frozen=True)
class Departure:
    """A key or a tensor that is not as our converter writes it."""

    name: str
    problem: str
    remedy: str
    is_fatal: bool = True
    """This is false where llama.cpp may load the file all the same."""


@dataclass(frozen=True, kw_only=True)
class KeyDeparture(Departure):
    value: GGUFValue | None
    """The key should have this value. None means that it should be removed."""


class TensorDeparture(Departure):
    """The tensor should be made again from the source, or removed if the source does not have it."""


def departures(model: ModelFiles, parent: GGUFFile | None = None) -> list[Departure]:
    """`parent` is the GGUF that the file was made from. It stands in for the converter where the family is unknown."""
    written = _written_keys(model)
    found = [*_wrong_types(model.header, written, parent), *_wrong_layout(model.header), *_wrong_tensors(model)]
    if isinstance(model, NativeModel):
        found += _wrong_keys(model, written)
    return list({each.name: each for each in reversed(found)}.values())[::-1]


def tensor_type(source: NativeModel, stack: Stack, type_name: str) -> str:
    """llama.cpp keeps vectors in float32, and falls back to float16 for rows that are not whole blocks."""
    if stack.members.keys() & source.graph.ops(Lookup).keys():
        return "I32"
    if stack.holds_vectors or stack.place.float32:
        return "F32"
    return "F16" if stack.shape[-1] % block_size(type_name) else type_name


def _written_keys(model: ModelFiles) -> dict[str, GGUFValue]:
    """Returns the keys that our converter would write for the file's own settings and vocabulary."""
    keys: dict[str, Plain] = read_vocabulary(model.header).metadata()
    if isinstance(model, NativeModel):
        keys |= {f"{model.family.architecture}.{key}": value for key, value in model.settings.gguf_keys().items()}
        if segments := model.header.tensors.get(_SEGMENT_EMBEDDING):
            keys[key_of("segment_types")] = prod(segments.shape[:-1])
    return {key: typed(value) for key, value in keys.items()}


def _wrong_types(file: GGUFFile, written: Mapping[str, GGUFValue], parent: GGUFFile | None) -> Iterator[Departure]:
    prefix = f"{file.architecture}."
    for key, field in file.fields.items():
        if field.sub_type == GGUFValueType.ARRAY:
            yield Departure(key, f"{key} is an array of arrays, which llama.cpp does not read.", f"Remove {key}.")
        elif field.value != [] and (key in _GENERAL_TYPES or key.startswith((prefix, "tokenizer."))):
            known = written.get(key) or _GENERAL_TYPES.get(key)
            inherited = parent.fields.get(key) if parent else None
            usual = known or typed(inherited.value if inherited and inherited.value != [] else field.value)
            if key.removeprefix(prefix) in (*PER_BLOCK_KEYS, PATTERN) and _holds_whole_numbers(field):
                usual = typed(field.value)
            if not _is_same_type(field, usual, is_setting=key.startswith(prefix)):
                yield _retyped(key, field, usual, written.get(key), is_fatal=known is not None)


def _holds_whole_numbers(field: GGUFValue) -> bool:
    return isinstance(field.value[0] if isinstance(field.value, list) else field.value, int)


def _is_same_type(found: GGUFValue, usual: GGUFValue, *, is_setting: bool) -> bool:
    if found.type != usual.type:
        return False
    return found.sub_type == usual.sub_type or (is_setting and {found.sub_type, usual.sub_type} <= _WHOLE_NUMBERS)


def _retyped(key: str, found: GGUFValue, usual: GGUFValue, written: GGUFValue | None, *, is_fatal: bool) -> Departure:
    def in_words(field: GGUFValue) -> str:
        return f"an array of {field.sub_type.name.lower()}" if field.sub_type else field.type.name.lower()

    own = typed(found.value)
    value = own if (own.type, own.sub_type) == (usual.type, usual.sub_type) else written
    if value and value.type == GGUFValueType.UINT32 and value.value not in range(2**32):
        value = None
    problem = f"{key} is stored as {in_words(found)}, and converters write it as {in_words(usual)}."
    remedy = f"Store {key} as {in_words(usual)}, or convert again." if value else f"Remove {key}, or convert again."
    return KeyDeparture(key, problem, remedy, is_fatal, value=value)


def _wrong_layout(file: GGUFFile) -> Iterator[Departure]:
    metadata, prefix = file.metadata, f"{file.architecture}."
    if (alignment := metadata.get(ALIGNMENT, 1)).bit_count() != 1:
        yield KeyDeparture(ALIGNMENT, f"{ALIGNMENT} is {alignment}, which is no power of two.", _AGAIN, value=None)
    blocks = metadata.get(prefix + "block_count")
    for key in (prefix + name for name in PER_BLOCK_KEYS):
        if isinstance(values := metadata.get(key), list) and len(values) != blocks:
            problem = f"{key} has {len(values)} values, but the file has {blocks} blocks."
            yield Departure(key, problem, f"Give {key} one value for each block, or convert again.")


def _wrong_keys(model: NativeModel, written: Mapping[str, GGUFValue]) -> Iterator[Departure]:
    prefix, fields = f"{model.family.architecture}.", model.header.fields
    needed = {prefix + key for key in model.family.needed_keys()} | {key_of("kind"), key_of("segment_types")}
    for key, field in written.items():
        if key not in fields and key in needed:
            problem = f"The file lacks {key}, which llama.cpp needs."
            yield KeyDeparture(key, problem, key_remedy({key: field.value}), value=field)
        elif key in fields and key in (*model.unread_keys, key_of("segment_types")) and fields[key] != field:
            problem = f"{key} is {fields[key].value}, but the file's tensors and other keys make it {field.value}."
            yield KeyDeparture(key, problem, key_remedy({key: field.value}), key in needed, value=field)
    if model.settings.prediction_layers and not model.prediction_weights:
        key = prefix + PREDICTION_LAYERS
        yield Departure(key, f"{key} counts a block whose tensors are absent or have other shapes.", _AGAIN)


def _wrong_tensors(model: ModelFiles) -> Iterator[Departure]:
    file = model.header
    if retired := next((tensor for tensor in file.tensors.values() if tensor.converted_from), None):
        yield Departure(
            retired.name,
            f"{retired.name} has the type {retired.converted_from}, which llama.cpp no longer loads.",
            f"Quantize again as {retired.type}. llama.cpp now rearranges that type for the processor as it loads.",
        )
    for name in () if file.adaptation else file.media_tensors:
        yield TensorDeparture(name, f"{name} is no tensor of the text model.", _AGAIN)
    if isinstance(model, NativeModel):
        yield from _wrong_native_tensors(model)
        return
    for name, tensor in file.tensors.items():
        if len(tensor.shape) == 1 and tensor.type != "F32":
            problem = f"{name} is a vector of {tensor.type}, and converters write vectors as F32."
            yield TensorDeparture(name, problem, _AGAIN, is_fatal=False)


def _wrong_native_tensors(model: NativeModel) -> Iterator[Departure]:
    stacks = model.gguf_map.stacks_of(model.all_weights())
    for name, tensor in model.header.tensors.items():
        if re.fullmatch(model.family.buffers, name):
            yield TensorDeparture(name, f"{name} is no tensor of this architecture.", _AGAIN)
        elif name in stacks or name in model.family.rope_tables:
            wanted = _needed_type(model, name, stacks[name]) if name in stacks else "F32"
            is_usable = tensor.type == wanted if wanted else tensor.type in _FLOATS or is_quantized(tensor.type)
            if not is_usable:
                problem = f"{name} is stored as {tensor.type}, and converters write it as {wanted or 'floats'}."
                yield TensorDeparture(name, problem, _AGAIN)
    if model.family.needs_own_head and model.settings.tied_head:
        name = model.gguf_map.name("logits")
        yield TensorDeparture(name, f"The file lacks {name}, which llama.cpp needs even where it is tied.", _AGAIN)


def _needed_type(model: NativeModel, name: str, stack: Stack) -> str | None:
    """Returns the one type in which llama.cpp can use a tensor, or None if any float or quantized type will do."""
    written = tensor_type(model, stack, "BF16")
    # Other matrices that converters keep in float32, such as a router, run in any type.
    # So does a dilated kernel, which llama.cpp casts first.
    is_kernel = any(op.dilation == 1 and tap in stack.members for tap, op in model.graph.ops(CausalConvolution).items())
    return written if written == "I32" or stack.holds_vectors or is_kernel or name == _SEGMENT_EMBEDDING else None
