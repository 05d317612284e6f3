"""Makes the pairs of weights that are judged: one for each tensor, or for each of its experts."""

from logitproof.formats.stored import StoredTensor
from logitproof.graph.taps import expert_of, tap_of
from logitproof.graph.weights import Weight
from logitproof.verify.file.weights.learned.rebuilt import part_of
from logitproof.verify.file.weights.learned.search import is_experts
from logitproof.verify.file.weights.rounding import WeightPair


def weight_pairs(expected: Weight, tensor: StoredTensor) -> list[WeightPair]:
    found, shape = Weight(tensor), tensor.shape
    if len(shape) != 3 or shape[0] == 1 or not (is_experts(tensor.name) and tensor.name.endswith(".weight")):
        return [WeightPair(tensor.name, expected, found)]
    pairs = []
    for expert in range(shape[0]):
        sides = [part_of(each, expert * shape[1], shape[1:]) for each in (expected, found)]
        pairs.append(WeightPair(f"{tap_of(tensor.name)}.{expert}", sides[0], sides[1]))
    return pairs


def tensor_of(pair: str) -> str:
    """Returns the file's name for the tensor that holds a pair's weight."""
    return pair if expert_of(pair) is None else f"{tap_of(pair)}.weight"
