"""Pairs a GGUF's tensors by name with those of the GGUF it was made from, with no knowledge of the family."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate

import numpy as np

from logitproof.errors import InputError
from logitproof.formats.stored import StoredTensor, TensorView, is_decodable
from logitproof.formats.thresholds import threshold
from logitproof.graph.weights import Weight
from logitproof.model.model import ModelFiles
from logitproof.results.findings import finding
from logitproof.verify.file.weights.pairing import Pairing, compare_pairs, other_head
from logitproof.verify.file.weights.rounding import WeightPair
from logitproof.verify.file.weights.suspects import LOST, Suspect
from logitproof.verify.legs import LegReport

_FUSED = {"attn_qkv": ("attn_q", "attn_k", "attn_v"), "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps")}
_EMBEDDING, _HEAD = "token_embd.weight", "output.weight"


def compare_tensors(parent: ModelFiles, file: ModelFiles) -> LegReport:
    wanted, found = dict(parent.header.tensors), dict(file.header.tensors)
    head = other_head(_HEAD not in wanted, _HEAD not in found)
    for tensors in (wanted, found) if head else ():
        # llama.cpp takes the embedding for a head that is absent.
        if _EMBEDDING in tensors:
            tensors.setdefault(_HEAD, tensors[_EMBEDDING])
    alike = [name for name in wanted if name in found and _shape(wanted[name]) == _shape(found[name])]
    if threshold("weights.alike_one_in") * len(alike) < max(len(wanted), len(found)):
        counts = f"only {len(alike)} of its {len(wanted)} tensors have the same name and shape there"
        raise InputError(f"{parent.path} is another model than {file.path}: {counts}")
    return _compare(wanted, found, parent, file, head)


def compare_media_tensors(parent: ModelFiles, file: ModelFiles) -> LegReport:
    """Compares the tensors of an image or sound encoder that are stored beside the text model."""
    wanted, found = parent.header.media_tensors, file.header.media_tensors
    if wanted and found:
        report = _compare(wanted, found, parent, file, None)
        report.summary = [f"Of the image or sound encoder, {line}" for line in report.summary]
        return report
    report = LegReport()
    if wanted:
        detail = f"The file leaves out the source's {len(wanted)} image or sound tensors, so it takes only text."
        remedy = "To use images or sound, quantize again and keep those tensors, or load the model's projector file."
        report.warn(finding("file", "tensor_missing", detail, remedy=remedy))
    elif found:
        report.skip(f"The file's {len(found)} image or sound tensors: the source has none.")
    return report


def _compare(
    wanted: Mapping[str, StoredTensor],
    found: Mapping[str, StoredTensor],
    parent: ModelFiles,
    file: ModelFiles,
    head: str | None,
) -> LegReport:
    pairs, unpaired, undecoded = [], [], []
    theirs, ours = _unfused(wanted, found), _unfused(found, wanted)
    for name in theirs | ours:
        source, stored = (side[name].stored if name in side else None for side in (theirs, ours))
        if stored is None:
            unpaired.append(Suspect.by_name(name, "tensor_missing", LOST))
        elif source is None:
            unpaired.append(Suspect.by_name(name, "unknown", "The file has this tensor and the source does not."))
        elif _shape(source) != _shape(stored):
            cause = "transposed" if _shape(source) == _shape(stored)[::-1] else "metadata"
            evidence = f"Its shape is {stored.shape}, and the source's {source.shape}."
            unpaired.append(Suspect.by_name(name, cause, evidence))
        elif is_decodable(source.type) and is_decodable(stored.type):
            reshaped = replace(theirs[name], stored=replace(source, shape=stored.shape))
            pairs.append(WeightPair(name, reshaped, ours[name]))
        elif source.type != stored.type or not np.array_equal(source.raw(), stored.raw()):
            undecoded.append(name)
    pairing = Pairing(pairs, {pair.name: pair.source for pair in pairs}, Suspect.by_name, unpaired, other_head=head)
    report = compare_pairs(pairing, parent, file)
    if undecoded:
        report.inconclusive(f"{len(undecoded)} tensors, such as {undecoded[0]}, whose type cannot be decoded.")
    return report


def _unfused(tensors: Mapping[str, StoredTensor], others: Mapping[str, StoredTensor]) -> dict[str, Weight]:
    """Splits each tensor that fuses several which the other file keeps apart."""
    weights: dict[str, Weight] = {}
    for name, tensor in tensors.items():
        fused = next((stem for stem in _FUSED if f".{stem}." in name and name not in others), "")
        parts = [others[each] for stem in _FUSED.get(fused, ()) if (each := name.replace(fused, stem)) in others]
        axis = max(len(tensor.shape) - 2, 0)
        sizes = [part.shape[axis] for part in parts if len(part.shape) == len(tensor.shape)]
        if sum(sizes) != tensor.shape[axis] or len(sizes) != len(parts):
            weights[name] = Weight(tensor)
            continue
        for part, size, end in zip(parts, sizes, accumulate(sizes), strict=True):
            if axis:
                rows = np.arange(tensor.row_count).reshape(tensor.shape[:-1])[..., end - size : end]
                view = TensorView.of(tensor, rows.ravel())
                weights[part.name] = Weight(replace(view, shape=(*rows.shape, tensor.shape[-1])))
            else:
                weights[part.name] = Weight(tensor.part(end - size, size))
    return weights


def _shape(tensor: StoredTensor) -> tuple[int, ...]:
    """Returns the shape without outer axes of length 1, which llama.cpp's quantizer drops."""
    first = next((axis for axis, size in enumerate(tensor.shape) if size > 1), len(tensor.shape))
    return tensor.shape[first:]
