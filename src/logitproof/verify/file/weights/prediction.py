"""Pairs the blocks that predict further tokens (MTP) with the source's. No prompt runs them."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

from logitproof.formats.stored import StoredTensor, is_decodable
from logitproof.graph.taps import layer_of, role_of
from logitproof.graph.weights import Weight
from logitproof.model.model import ModelFiles, NativeModel
from logitproof.results.findings import Differences
from logitproof.verify.file.weights.rounding import WeightPair, compare_weight
from logitproof.verify.file.weights.suspects import LOST, Suspect

# Where a block has no such weight, llama.cpp takes the model's own.
_STAND_INS = {"next_embed": "embed", "next_final_norm": "final_norm", "next_logits": "logits"}


@dataclass
class PredictionPairs:
    pairs: list[WeightPair] = field(default_factory=list)
    tensors: dict[str, str] = field(default_factory=dict)
    """The file's tensor for each pair."""
    unpaired: list[Suspect] = field(default_factory=list)


def pair_prediction_blocks(source: NativeModel, file: NativeModel) -> PredictionPairs:
    """Goes by the source's weights, so that a tensor which the file lost does not hide the others."""
    found = PredictionPairs()
    if not file.gguf:
        for name, weight in file.prediction_weights.items():
            if original := source.prediction_weights.get(name):
                found.pairs.append(WeightPair(name, original, weight))
                found.tensors[name] = weight.stored.name
        return found
    blocks = range(file.settings.layers, file.settings.layers + file.settings.prediction_layers)
    stored, wanted = _prediction_tensors(file), source.prediction_weights
    stacks = file.gguf_map.stacks_of({name: weight for name, weight in wanted.items() if layer_of(name) in blocks})
    for name, stack in stacks.items():
        first = next(iter(stack.members))
        if name not in stored:
            if not _has_stand_in(first, wanted[first], file):
                found.unpaired.append(Suspect(first, name, "tensor_missing", LOST))
        elif not stack.fits(stored[name]):
            evidence = f"Its shape is {stored[name].shape}, and the source's {stack.shape}."
            found.unpaired.append(Suspect(first, name, "metadata", evidence))
        else:
            found.pairs += [WeightPair(key, wanted[key], weight) for key, weight in stack.split(stored[name]).items()]
            found.tensors |= dict.fromkeys(stack.members, name)
    # A GGUF as the source may hold tensors that the family does not know. Their names pair them.
    known = source.gguf_map.stacks_of(wanted)
    for name, tensor in _prediction_tensors(source).items() if source.gguf else ():
        if name in known or name in stacks or layer_of(name) not in blocks:
            continue
        if name not in stored:
            found.unpaired.append(Suspect.by_name(name, "tensor_missing", LOST))
        elif _size(tensor) == _size(stored[name]) and is_decodable(tensor.type):
            reshaped = Weight(replace(tensor, shape=stored[name].shape))
            found.pairs.append(WeightPair(name, reshaped, Weight(stored[name])))
            found.tensors[name] = name
    return found


def uncompared_prediction(file: ModelFiles, compared: Collection[str]) -> Differences:
    """Reports the tensors of these blocks that are not among those `compared`, which prevent a pass."""
    differences = Differences()
    if left := [name for name in _prediction_tensors(file) if name not in compared]:
        note = (
            f"{len(left)} tensors of the blocks that predict further tokens, such as {left[0]}: nothing in the source "
            "was found to compare them with. Give a source that has them, or convert without them."
        )
        differences.inconclusive(note)
    return differences


def _prediction_tensors(model: ModelFiles) -> dict[str, StoredTensor]:
    if not model.gguf:
        weights = model.prediction_weights.values() if isinstance(model, NativeModel) else ()
        return {each.stored.name: each.stored for each in weights}
    return {
        name: each for name, each in model.gguf.tensors.items() if (layer_of(name) or 0) >= max(model.extent.layers, 1)
    }


def _has_stand_in(name: str, wanted: Weight, file: NativeModel) -> bool:
    """Says whether the weight only repeats the model's own embedding, norm or head, so that a file may leave it out."""
    own = file.weights.lazy.get(_STAND_INS.get(role_of(name), ""))
    return bool(
        own and own.shape == wanted.shape and compare_weight(WeightPair(name, wanted, own)).comparison.within_limit
    )


def _size(tensor: StoredTensor) -> tuple[int, int]:
    return tensor.row_count, tensor.shape[-1]
