"""Prices each type for each tensor, by rounding the sampled rows with llama.cpp's own quantizer."""

import math
from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import torch

from logitproof.engines.llamacpp.quantizer import Quantizer
from logitproof.formats.blocks import unpack
from logitproof.formats.importance import SquaredInputs
from logitproof.formats.stored import Array
from logitproof.formats.tensor_types import block_size
from logitproof.graph.taps import layer_of
from logitproof.model.model import NativeModel
from logitproof.publish.quantize.allocation import Offer
from logitproof.publish.quantize.options import bits, stored_bytes
from logitproof.publish.quantize.sensitivity import Sensitivity

# A column that a few tokens left at zero may still be used by others, so each gets this many tokens of the mean.
_PRIOR_TOKENS = 4
# The quantizer sums products of these in float32.
_NO_LOSS_OF_RANGE = 1e-30


class Prices:
    """`model` is the GGUF that will be quantized. Without `importance`, each tensor's is made from its inputs."""

    def __init__(
        self,
        model: NativeModel,
        options: Mapping[str, list[str]],
        quantizer: Quantizer,
        importance: Mapping[str, Array] | None,
        positions: int,
    ) -> None:
        self._model, self._tensors, self._options = model, model.header.tensors, options
        self._quantizer, self._given, self._positions = quantizer, importance, positions
        self._costs: dict[str, Array] = {}
        self.inputs: dict[str, SquaredInputs] = {}
        self.unreached_experts = 0
        """An expert counts once for each of its tensors."""

    @property
    def importance(self) -> Mapping[str, Array]:
        return {name: each.means() for name, each in self.inputs.items()} if self._given is None else self._given

    def add(self, by_weight: Mapping[str, Sensitivity]) -> None:
        """Prices the weights of one sublayer. A tied embedding comes twice, and first as the head."""
        by_tensor: dict[str, dict[str, Sensitivity]] = defaultdict(dict)
        for weight, seen in by_weight.items():
            by_tensor[self._model.weights.lazy[weight].stored.name][weight] = seen
        for name, members in by_tensor.items():
            if len(self._options[name]) == 1:
                continue
            share = self._add_inputs(name, members)
            importance = self._importance_of(name)
            cost = sum(
                self._cost(name, weight, seen, None if importance is None else importance[self._matrix_of(weight)])
                for weight, seen in members.items()
            )
            self._costs[name] = self._costs.get(name, 0) + np.asarray(cost) * share / self._positions

    def offers(self) -> dict[str, list[Offer]]:
        """A tensor that no gradient reached gets an assumed cost, which `is_measured` tells from a measured one."""
        measured = [name for name in self._tensors if self.is_measured(name)]
        # Each further bit halves the rounding step.
        scales = {name: self._costs[name][0] * 4 ** bits(self._options[name][0]) for name in measured}
        per_weight = [scale / math.prod(self._tensors[name].shape) for name, scale in scales.items()] or [1.0]
        offers = {}
        for name, tensor in self._tensors.items():
            # A block that predicts further tokens is taken as a usual one. Anything else selects keys, and is spared.
            is_extra = (layer_of(name) or 0) >= self._model.graph.layers
            scale = math.prod(tensor.shape) * float(np.median(per_weight) if is_extra else max(per_weight))
            assumed = [0.0 if each == tensor.type else scale / 4 ** bits(each) for each in self._options[name]]
            costs = self._costs[name].tolist() if name in measured else assumed
            offers[name] = [
                Offer(each, stored_bytes(tensor, each), cost)
                for each, cost in zip(self._options[name], costs, strict=True)
            ]
        return offers

    def is_measured(self, name: str) -> bool:
        return name in self._costs and bool(self._costs[name].any())

    def _add_inputs(self, name: str, members: Mapping[str, Sensitivity]) -> float:
        """Returns the factor on the tensor's cost that counts each expert which no token reached as used once."""
        shape = self._tensors[name].shape
        sums, counts = np.zeros((math.prod(shape[:-2]), shape[-1])), np.zeros(math.prod(shape[:-2]), np.float32)
        for weight, seen in members.items():
            if seen.squared_inputs is not None:
                sums[self._matrix_of(weight)] += seen.squared_inputs
                counts[self._matrix_of(weight)] += seen.tokens
        if not counts.any():
            return 1
        sums += _PRIOR_TOKENS * sums.mean(axis=1, keepdims=True) / np.maximum(counts, 1)[:, None]
        counts[sums.max(axis=1) < _NO_LOSS_OF_RANGE] = 0
        self.inputs[name] = SquaredInputs(sums.astype(np.float32), counts)
        self.unreached_experts += (unreached := int((counts == 0).sum()))
        return 1 + unreached / max(float(counts.sum()), 1)

    def _importance_of(self, name: str) -> Array | None:
        if self._given is not None:
            return self._given.get(name)
        return self.inputs[name].means() if name in self.inputs else None

    def _matrix_of(self, weight: str) -> int:
        """Returns the weight's index among the matrices that are stacked in its tensor."""
        stored = self._model.weights.lazy[weight].stored
        tensor = self._tensors[stored.name]
        return (stored.offset - tensor.offset) * math.prod(tensor.shape[:-2]) // tensor.nbytes

    def _cost(self, name: str, weight: str, seen: Sensitivity, importance: Array | None) -> Array:
        """Returns the weight's cost in each of its tensor's types. The last is the tensor's own type."""
        *types, _ = self._options[name]
        costs = np.array([*(seen.input_rounding.get(block_size(each), 0.0) for each in types), 0.0])
        if seen.rows:
            rows, prices = self._model.weights.lazy[weight].rows(np.array(list(seen.rows))), list(seen.rows.values())
            exact, price = torch.tensor(rows), torch.from_numpy(np.stack(prices))
            for number, packed in enumerate(self._quantizer.packed(rows, types, importance)):
                rounded = unpack(torch.from_numpy(packed), types[number])
                costs[number] += float(rounded.sub_(exact).square_().mul_(price).sum())
        # A type whose range does not hold the weights is taken only where nothing else fits.
        return np.where(np.isfinite(costs), costs, 1e30)
