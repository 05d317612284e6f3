"""Converts a checkpoint to GGUF. The bytes depend only on the checkpoint's contents and the type."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType

from logitproof.engines.llamacpp.process import require_llamacpp
from logitproof.engines.llamacpp.quantizer import Quantizer
from logitproof.engines.llamacpp.requests import Quantization
from logitproof.errors import InputError
from logitproof.families.tensor_map import Stack
from logitproof.formats.files import replacing
from logitproof.formats.gguf_reader import ARCHITECTURE
from logitproof.formats.gguf_writer import PendingTensor, Plain, typed, write_gguf
from logitproof.formats.hashes import content_hash
from logitproof.formats.stored import ALL_ROWS, Array, Rows
from logitproof.formats.tensor_types import FILE_TYPES
from logitproof.graph.weights import ExponentiatedWeight, Weight
from logitproof.model.adapter_base import tied_merge_note
from logitproof.model.loadability import tensor_type
from logitproof.model.model import ModelFiles, NativeModel, open_model
from logitproof.model.modules import further_modules
from logitproof.model.pooling import GGUF_POOLINGS
from logitproof.model.source_tokenizer import bare_vocabulary, convertible_vocabulary, source_tokenizer
from logitproof.model.vocabulary import NAME, PHI3_NAME, Vocabulary
from logitproof.results.result import CheckResult
from logitproof.verify.file.steps import compare_steps, is_approximation, require_same_shape

_OWN_TYPES = ("F32", "F16", "BF16", "Q8_0")
_FLOAT16_MAX = float(np.finfo(np.float16).max)


def file_type(type_name: str) -> int:
    if type_name.upper() not in FILE_TYPES:
        raise InputError(f"unknown type {type_name!r}; choose one of {', '.join(FILE_TYPES).lower()}")
    return FILE_TYPES[type_name.upper()]


def convert(source: NativeModel, out: Path, type_name: str) -> CheckResult:
    if source.gguf:
        raise InputError(f"{source.path} is already a GGUF file; convert takes a checkpoint")
    kind = file_type(type_name)
    type_name = type_name.upper()
    with replacing(out, source.files) as scratch:
        if type_name in _OWN_TYPES:
            limits = _write(source, convertible_vocabulary(source), scratch, type_name, keeps_mxfp4=True)
        else:
            require_llamacpp(f"converting to {type_name}")
            exact = scratch.with_name(scratch.name + ".exact")
            limits = write_exact(source, exact)
            with Quantizer() as quantizer:
                quantizer.write(Quantization(exact, scratch, kind))
    sha256, size = content_hash(out), out.stat().st_size
    notes = [f"config.json: {key!r} was not read." for key in source.unread_keys]
    notes += [f"No GGUF can describe this model exactly. {limit}" for limit in limits]
    if caution := tied_merge_note(source.path):
        notes.append(caution)
    if source.pooling and not pooling_key(source):
        notes.append(f"GGUF cannot record the source's pooling, {source.pooling}, so the file has none.")
    if modules := ", ".join(each.path for each in further_modules(source.path)):
        notes.append(f"The file leaves out the modules {modules}, so the caller must apply them to each embedding.")
    return CheckResult(
        headline=f"wrote a GGUF: {type_name}, {size / 1e6:,.1f} MB",
        summary=[f"SHA-256 {sha256}", *notes],
        metrics={"bytes": size},
        details={"sha256": sha256},
        outputs=[out],
    )


def write_exact(source: NativeModel, path: Path) -> list[str]:
    """Writes a GGUF for llama.cpp's quantizer. Returns where it must differ from the source."""
    return _write(source, convertible_vocabulary(source), path, _usual_exact_type(source), is_exact=True)


def write_in_one_type(source: NativeModel, path: Path, type_name: str) -> None:
    """Writes every matrix in a type that the `gguf` package can encode, so no llama.cpp is needed."""
    _write(source, convertible_vocabulary(source), path, type_name.upper(), keeps_mxfp4=True)


def write_weights_alone(source: NativeModel, path: Path) -> None:
    """Writes a float32 GGUF that runs on token ids."""
    _write(source, bare_vocabulary(source), path, "F32")


def as_converted(source: NativeModel) -> NativeModel:
    """Returns the model with the tensors that llama.cpp's converter writes, and that llama.cpp needs."""
    family, settings = source.family, source.settings
    settings = settings.changed(tied_head=settings.tied_head and not family.needs_own_head)
    if family.prediction_blocks == "kept":
        return replace(source, settings=settings)
    return replace(source, settings=settings.changed(prediction_layers=0), prediction_weights={})


def name_key(source: ModelFiles, vocabulary: Vocabulary) -> dict[str, Plain]:
    """llama.cpp lets special tokens swallow the white space after them only in a file of this name."""
    tokenizer = source_tokenizer(source) if "<unk>" in vocabulary.tokens else None
    return {NAME: PHI3_NAME} if tokenizer and tokenizer.strips_like_phi3() else {}


def pooling_key(source: ModelFiles) -> dict[str, Plain]:
    return {"pooling_type": GGUF_POOLINGS[source.pooling]} if source.pooling in GGUF_POOLINGS else {}


def _exact_type(weights: Iterable[Weight]) -> str:
    """Returns the smallest type in which these weights lose nothing on the way to llama.cpp's quantizer."""
    types = {weight.stored.type for weight in weights}
    return types.pop() if types in ({"BF16"}, {"F16"}) else "F32"


def _usual_exact_type(source: NativeModel) -> str:
    """Returns the exact type that most of the source's weights have."""
    sizes: Counter[str] = Counter()
    for weight in source.weights.lazy.values():
        sizes[_exact_type([weight])] += weight.decoded_bytes
    return sizes.most_common(1)[0][0]


def _write(
    source: NativeModel,
    vocabulary: Vocabulary,
    path: Path,
    type_name: str,
    *,
    keeps_mxfp4: bool = False,
    is_exact: bool = False,
) -> list[str]:
    """Writes the file. Returns where it must differ from the source, as every GGUF of such a model does.

    If it `is_exact`, each tensor gets its own exact type, and `type_name` only labels the file.
    """
    source = as_converted(source)
    family, weights, tables = source.family, weights_to_store(source), source.settings.gguf_tables()
    metadata: dict[str, Plain] = {
        ARCHITECTURE: family.architecture,
        "general.type": "model",
        **name_key(source, vocabulary),
        "general.file_type": file_type(type_name),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
        **keys_to_store(source),
        **vocabulary.metadata(),
    }
    tensors = [PendingTensor(name, "F32", table.shape, table.copy) for name, table in tables.items()]
    for name, stack in source.gguf_map.stacks_of(weights).items():
        own_type = _exact_type(weights[each] for each in stack.members) if is_exact else type_name
        stored_type = tensor_type(source, stack, own_type)
        if keeps_mxfp4 and all(weights[each].stored.converted_from == "MXFP4" for each in stack.members):
            stored_type = "MXFP4"
        made = partial(encode_stack, stack, weights, stored_type)
        tensors.append(PendingTensor(name, stored_type, stack.shape, made))
    write_gguf(path, {key: typed(value) for key, value in metadata.items()}, tensors)
    try:
        require_same_shape(source, written := open_model(path))
    except InputError as error:
        raise InputError(
            f"{source.path}: the {family.architecture} architecture of GGUF cannot hold these layers"
        ) from error
    lost = compare_steps(source, written)
    for fault in lost:
        if not (fault.finding.cause in family.usual_limits or is_approximation(source, fault)):
            raise InputError(f"{source.path}: GGUF cannot describe this model. {fault.finding.detail}")
    return [fault.finding.detail for fault in lost]


def keys_to_store(source: NativeModel) -> dict[str, Plain]:
    """Returns the keys under the architecture's name."""
    keys = source.settings.gguf_keys() | pooling_key(source)
    return {f"{source.family.architecture}.{key}": value for key, value in keys.items()}


def weights_to_store(source: NativeModel) -> dict[str, Weight]:
    weights = source.all_weights()
    rates = {name: weight for name, weight in weights.items() if isinstance(weight, ExponentiatedWeight)}
    return weights | {name: _RoundedAsUpstream(weight.stored, weight.order) for name, weight in rates.items()}


class _RoundedAsUpstream(Weight):
    """llama.cpp's converter takes a rate of decay from PyTorch's float32 exp, whose last bit may be off."""

    def rows(self, rows: Rows = ALL_ROWS) -> Array:
        import torch

        return np.asarray(-torch.exp(torch.tensor(super().rows(rows))))


def encode_stack(stack: Stack, weights: dict[str, Weight], type_name: str) -> Array:
    return stack.join(weights, partial(encode, type_name))


def encode(type_name: str, rows: Array, weight: Weight) -> Array:
    largest, peak = {"F16": _FLOAT16_MAX, "Q8_0": 127 * _FLOAT16_MAX}.get(type_name, np.inf), np.abs(rows).max()
    if not np.isfinite(peak) or peak > largest:
        stored = weight.stored
        raise InputError(f"{stored.path}: tensor {stored.name!r} holds {peak}, which {type_name} must not store")
    if type_name == "I32":
        return rows.astype(np.int32)
    return gguf.quantize(np.ascontiguousarray(rows), GGMLQuantizationType[type_name])
