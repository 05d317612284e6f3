"""What a GGUF should hold, according to the checkpoint or the GGUF that it was made from."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from gguf import GGUFValue

from logitproof.errors import InputError
from logitproof.families.gguf_keys import PREDICTION_LAYERS
from logitproof.families.limits import MAX_COUNT
from logitproof.formats.gguf_reader import GGUFFile
from logitproof.formats.gguf_writer import Plain, typed
from logitproof.formats.stored import Array, StoredTensor
from logitproof.graph.step import Shape
from logitproof.graph.taps import layer_of
from logitproof.graph.weights import Weight
from logitproof.model.json_tokenizer import OTHER_KIND
from logitproof.model.loadability import tensor_type
from logitproof.model.model import ModelFiles, NativeModel
from logitproof.model.source_tokenizer import convertible_vocabulary, source_tokenizer
from logitproof.publish import convert
from logitproof.results.findings import FileFault
from logitproof.verify.file.weights.learned import learn_map
from logitproof.verify.file.weights.learned.rebuilt import part_of

Piece = tuple[Array, Weight]
"""Some rows of a tensor by their numbers, and what they should hold. An expert's matrix is one."""


@dataclass(frozen=True)
class OriginalTensor:
    shape: Shape
    float_type: str | None
    """The type that it must have, if it is never quantized."""
    as_floats: Callable[[str], Array]
    """Returns its bytes in a type without blocks."""
    pieces: Callable[[], Iterable[Piece]]
    holds_vectors: bool = False


@dataclass(frozen=True)
class Original:
    fields: dict[str, GGUFValue]
    tensors: dict[str, OriginalTensor] = field(default_factory=dict)
    tables: tuple[str, ...] = ()
    """The names of the tensors that hold settings in this architecture."""
    is_complete: bool = True
    """It is False for a checkpoint of no native family. Only some keys, and the learned tensors, are known then."""


def original_of(source: ModelFiles, file: GGUFFile) -> Original:
    """Returns what the file should hold. Where GGUF has several layouts for a model, the file's is kept."""
    architecture = file.architecture
    if source.gguf:
        fields = source.gguf.fields
        tensors = {name: _from_stored(each) for name, each in source.gguf.tensors.items()}
        # A file that leaves out the whole image or sound encoder stays without it.
        media = {name: _from_stored(each) for name, each in source.gguf.media_tensors.items() if file.media_tensors}
        if not isinstance(source, NativeModel):
            return Original(fields, tensors | media)
        tables = {name: each for name, each in tensors.items() if name in source.family.rope_tables}
        return Original(fields, tables | _from_weights(source, file) | media, source.family.rope_tables)
    keys = _tokenizer_keys(source)
    if isinstance(source, NativeModel) and source.family.architecture == architecture:
        # The file keeps the blocks that predict further tokens, or stays without them.
        source = replace(convert.as_converted(source), prediction_weights=source.prediction_weights)
        has_them = any((layer_of(name) or 0) >= source.extent.layers for name in file.tensors)
        counted = prediction_blocks_of(file) or (source.settings.prediction_layers if has_them else 0)
        predicting = counted if has_them or source.prediction_weights else 0
        source = replace(source, settings=source.settings.changed(prediction_layers=predicting))
        tables = {name: _from_table(table) for name, table in source.settings.gguf_tables().items()}
        keys |= convert.keys_to_store(source)
        return Original(_typed(keys), tables | _from_weights(source, file), source.family.rope_tables)
    declared = {"context_length": source.extent.context_length, **convert.pooling_key(source)}
    return Original(
        _typed(keys | {f"{architecture}.{key}": value for key, value in declared.items()}), is_complete=False
    )


def learned_tensors(
    source: ModelFiles, file: ModelFiles, faults: Sequence[FileFault]
) -> tuple[dict[str, OriginalTensor], list[str]]:
    """Returns what the file's tensors should hold by the learned map, and the biases that are to be tried."""
    learned = learn_map(source, file)
    # The prompts show that a bias was lost in every block, but the file then has no name for it.
    has_lost = any(
        each.finding.cause in ("tensor_missing", "router") and not (each.tensors or each.keys) for each in faults
    )
    biases = [name for name, x in learned.guessed.items() if has_lost and name.endswith(".bias") and x.rows().any()]
    mended = {name: weight for fault in faults for name, weight in fault.mended.items()}
    weights = learned.guessed | learned.in_file_layout | learned.lacking | mended
    return {name: _from_weight(weight) for name, weight in weights.items()}, biases


def prediction_blocks_of(file: GGUFFile) -> int:
    """Returns how many blocks that predict further tokens the file counts."""
    count = file.metadata.get(f"{file.architecture}.{PREDICTION_LAYERS}")
    return count if type(count) is int and 0 <= count <= MAX_COUNT else 0


def _typed(keys: dict[str, Plain]) -> dict[str, GGUFValue]:
    return {key: typed(value) for key, value in keys.items()}


def _tokenizer_keys(source: ModelFiles) -> dict[str, Plain]:
    with suppress(InputError):
        return (vocabulary := convertible_vocabulary(source)).metadata() | convert.name_key(source, vocabulary)
    # A tokenizer that we cannot convert still has its stop tokens and its templates.
    with suppress(InputError):
        if tokenizer := source_tokenizer(source):
            keys = tokenizer.vocabulary.metadata()
            if tokenizer.vocabulary.kind != OTHER_KIND:
                return keys
            return {key: value for key, value in keys.items() if "token_id" in key or "chat_template" in key}
    return {}


def _from_weights(source: NativeModel, file: GGUFFile) -> dict[str, OriginalTensor]:
    weights = convert.weights_to_store(source)
    if not source.settings.prediction_layers:
        weights = {name: weight for name, weight in weights.items() if name not in source.prediction_weights}
    tensor_map = source.settings.tensor_map(in_gguf=True, present=file.tensors)
    tensors = {}
    for name, stack in tensor_map.stacks_of(weights).items():
        fixed = kind if (kind := tensor_type(source, stack, "BF16")) != "BF16" else None
        as_floats, pieces = partial(convert.encode_stack, stack, weights), partial(stack.stored, weights)
        tensors[name] = OriginalTensor(stack.shape, fixed, as_floats, pieces, stack.holds_vectors)
    return tensors


def _from_stored(tensor: StoredTensor) -> OriginalTensor:
    decoded = _from_weight(Weight(tensor))

    def as_floats(type_name: str) -> Array:
        return tensor.raw() if type_name == tensor.type else decoded.as_floats(type_name)

    return replace(decoded, float_type=decoded.float_type and tensor.type, as_floats=as_floats)


def _from_weight(weight: Weight) -> OriginalTensor:
    def as_floats(type_name: str) -> Array:
        return np.concatenate([convert.encode(type_name, rows, weight) for rows in weight.chunks()])

    def pieces() -> Iterable[Piece]:
        height, width = (1, *weight.shape)[-2:]
        for first in range(0, weight.stored.row_count, height):
            yield np.arange(first, first + height), part_of(weight, first, (height, width))

    return OriginalTensor(weight.shape, "F32" if weight.stored.row_count == 1 else None, as_floats, pieces)


def _from_table(table: Array) -> OriginalTensor:
    return OriginalTensor(table.shape, "F32", lambda _: table, tuple, holds_vectors=True)
