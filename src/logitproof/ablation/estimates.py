"""Estimates what ablating each component would cost, for all of them at once, from a few gradients."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from logitproof.ablation.components import Component, Site
from logitproof.engines.streamed.device import Device
from logitproof.engines.streamed.passes import streamed_pass
from logitproof.formats.stored import Array
from logitproof.graph import torch_ops
from logitproof.graph.graph import Graph
from logitproof.graph.operators import Routed
from logitproof.model.model import NativeModel

# Beyond so many gradients of single tokens, an estimate's error comes from the model's nonlinearity, not from chance.
_ENOUGH_GRADIENTS, _LEAST_DRAWS, _MOST_DRAWS = 512, 2, 16
_TOKENS_IN_A_BATCH = 512


@dataclass(frozen=True)
class Estimates:
    """Of the mean KL, or of an encoder's cosine distance."""

    components: Array
    neurons: dict[str, Array]
    """By the tap that holds them."""


def estimate(
    model: NativeModel,
    prompts: Sequence[Sequence[int]],
    components: Sequence[Component],
    neuron_taps: Collection[str],
    device: Device,
    *,
    by_mean: bool = False,
    budget: int | None = None,
) -> Estimates:
    graph, batches = model.graph, list[Array]()
    for length, alike in groupby(sorted(prompts, key=len), len):
        rows = np.array(list(alike))
        batches += np.array_split(rows, -(-len(rows) // max(1, _TOKENS_IN_A_BATCH // length)))
    outputs = sum(map(len, prompts)) if "logits" in graph else len(prompts)
    draws = min(max(_ENOUGH_GRADIENTS // outputs, _LEAST_DRAWS), _MOST_DRAWS)
    estimator = _Estimator(graph, components, neuron_taps)
    with streamed_pass(model, batches, device, budget) as passing:
        passing.forward(keep=True, observer=estimator if by_mean else None)
        passing.backward(tap_observer=estimator, draws=draws)
    scale = 2 * draws * outputs
    by_tap = {tap: sums.cpu().numpy() / scale for tap, sums in estimator.sums.items()}
    found = [
        estimator.joint_sum(each) / scale if each.sites[1:] else by_tap[each.sites[0].tap][each.sites[0].index]
        for each in components
    ]
    return Estimates(np.array(found), {tap: by_tap[tap] for tap in neuron_taps})


class _Estimator:
    """Sums the square of g · d, token by token, where d is the change that an ablation makes to its tap."""

    def __init__(self, graph: Graph, components: Sequence[Component], neuron_taps: Collection[str]) -> None:
        self._graph, parts = graph, {part.tap: part.count or 1 for part in graph.parts}
        sites = [site for each in components for site in each.sites]
        self._counts = {tap: parts.get(tap, graph.widths[tap]) for tap in {*neuron_taps, *(x.tap for x in sites)}}
        self.taps: Collection[str] = self._counts.keys()
        self.sums = {tap: torch.zeros(count, dtype=torch.float64) for tap, count in self._counts.items()}
        self._totals: dict[str, Tensor] = {}
        self._uses: dict[str, Tensor] = {}
        # The sites of one component add up before the square is taken, so their products are kept until the end.
        self._kept: dict[str, dict[Site, dict[tuple[int, int], Tensor]]] = defaultdict(dict)
        for site in (site for each in components if each.sites[1:] for site in each.sites):
            self._kept[site.tap][site] = {}

    def value(self, tap: str, values: Mapping[str, Tensor]) -> None:
        """Gathers the means: over all tokens, or for each expert over those routed to it."""
        rows, owners = self._uses_of(tap, values)
        if tap not in self._totals:
            self._totals[tap] = rows.new_zeros((self._counts[tap], rows.shape[1]), dtype=torch.float64)
            self._uses[tap] = owners.new_zeros(self._counts[tap])
        self._totals[tap].index_add_(0, owners, rows.double())
        self._uses[tap] += owners.bincount(minlength=self._counts[tap])

    def gradient(self, tap: str, gradient: Tensor, values: Mapping[str, Tensor], run: tuple[int, int]) -> None:
        if self._is_routed(tap) or tap in self._totals:
            rows, owners = self._uses_of(tap, values)
            if tap in self._totals:
                rows = rows - (self._totals[tap] / self._uses[tap].clamp(min=1)[:, None]).float()[owners]
            shape = (*gradient.shape[:-1], -1)
            by_use = (rows * gradient.reshape(rows.shape)).sum(dim=1).view(shape)
            products = by_use.new_zeros((*shape[:-1], self._counts[tap])).scatter_add_(-1, owners.view(shape), by_use)
        else:
            products = (values[tap] * gradient).unflatten(-1, (self._counts[tap], -1)).sum(dim=-1)
        # All tokens of a prompt move its one vector.
        products = (products.flatten(0, -2) if "logits" in self._graph else products.sum(dim=-2)).cpu()
        self.sums[tap] += products.double().square().sum(dim=0)
        for site, by_run in self._kept.get(tap, {}).items():
            by_run[run] = products[:, site.index].clone()

    def joint_sum(self, component: Component) -> float:
        kept = [self._kept[site.tap][site] for site in component.sites]
        runs = {run for each in kept for run in each}
        return sum(float(torch.stack([x[run] for x in kept if run in x]).sum(dim=0).square().sum()) for run in runs)

    def _is_routed(self, tap: str) -> bool:
        return isinstance(self._graph.readers[tap][0].op, Routed)

    def _uses_of(self, tap: str, values: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """A row for each token's use of a head, an expert or a neuron, and the number of the one that it uses."""
        x, reader = values[tap], self._graph.readers[tap][0]
        if isinstance(reader.op, Routed):
            owners = torch_ops.expert_uses(reader.op, values[reader.inputs[1]])
        else:
            owners = torch.arange(self._counts[tap], device=x.device).repeat(x[..., 0].numel())
        return x.reshape(len(owners), -1), owners
