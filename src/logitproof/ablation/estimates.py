"""Estimates what ablating each component would cost, for all of them at once, from a few gradients."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from logitproof.ablation.components import Component, Site
from logitproof.ablation.task import Task
from logitproof.engines.streamed.device import Device
from logitproof.engines.streamed.passes import streamed_pass
from logitproof.engines.streamed.weights import DeviceWeights
from logitproof.formats.stored import Array
from logitproof.graph import torch_ops
from logitproof.graph.operators import ExpertSum, Routed
from logitproof.model.model import NativeModel

# Beyond so many gradients of single tokens, an estimate's error comes from the model's nonlinearity, not from chance.
_ENOUGH_GRADIENTS, _LEAST_DRAWS, _MOST_DRAWS = 512, 2, 16
_TOKENS_IN_A_BATCH = 512


@dataclass(frozen=True)
class Estimates:
    """Holds estimates of the measure that ranks: the signed change of the logit difference, KL or cosine distance."""

    components: Array
    neurons: dict[str, Array]
    """These are keyed by the tap that holds the neurons."""


def estimate(
    model: NativeModel, task: Task, components: Sequence[Component], neuron_taps: Collection[str], device: Device
) -> Estimates:
    graph, groups = model.graph, list[Array]()
    for length, alike in groupby(sorted(enumerate(task.prompts), key=lambda x: len(x[1])), lambda x: len(x[1])):
        numbers = np.array([number for number, _ in alike])
        groups += np.array_split(numbers, -(-len(numbers) // max(1, _TOKENS_IN_A_BATCH // length)))
    # When patching, the second half of each batch holds the counterfactuals of the first.
    halves = [task.prompts, task.counterfactuals] if task.ablation == "patch" else [task.prompts]
    batches = [np.array([half[number] for half in halves for number in numbers]) for numbers in groups]

    def of_logit_difference(batch: int, logits: Tensor) -> Iterator[Tensor]:
        gradient = torch.zeros_like(logits)
        for row, number in enumerate(groups[batch]):
            answer, wrong_answer = task.answers[number]
            gradient[row, -1, answer], gradient[row, -1, wrong_answer] = 1, -1
        yield gradient

    last_only = task.positions == "last" or bool(task.answers)
    by_token = "logits" in graph and not last_only
    outputs = sum(task.predictions) if by_token else len(task.prompts)
    draws = 1 if task.answers else min(max(_ENOUGH_GRADIENTS // outputs, _LEAST_DRAWS), _MOST_DRAWS)
    estimator = _Estimator(model, task, components, neuron_taps, device, by_token=by_token)
    with streamed_pass(model, batches, device) as passing:
        passing.forward(keep=True, observer=estimator if task.ablation == "mean" else None)
        passing.backward(
            tap_observer=estimator,
            draws=draws,
            positions=slice(-1 if last_only else 0, None),
            at_logits=of_logit_difference if task.answers else None,
        )
    by_tap = {tap: sums.cpu().numpy() / (draws * outputs) for tap, sums in estimator.sums.items()}
    found = [
        estimator.joint_sum(each) / (draws * outputs)
        if each.sites[1:]
        else by_tap[each.sites[0].tap][each.sites[0].index]
        for each in components
    ]
    return Estimates(np.array(found), {tap: by_tap[tap] for tap in neuron_taps})


class _Estimator:
    """Sums the cost of g · d, where g is the gradient at a tap and d the change that an ablation makes to it."""

    def __init__(
        self,
        model: NativeModel,
        task: Task,
        components: Sequence[Component],
        neuron_taps: Collection[str],
        device: Device,
        *,
        by_token: bool,
    ) -> None:
        """Unless `by_token`, all tokens of a prompt move one output, so their products add up first."""
        self._model, self._task, self._by_token = model, task, by_token
        self._weights = DeviceWeights(model.weights, device)
        graph, parts = model.graph, {part.tap: part.count or 1 for part in model.graph.parts}
        sites = [site for each in components for site in each.sites]
        self._counts = {tap: parts.get(tap, graph.widths[tap]) for tap in {*neuron_taps, *(x.tap for x in sites)}}
        # A patch changes the experts' sum, and not their activations, since it routes other tokens.
        routed = [tap for tap in self._counts if self._is_routed(tap) and task.ablation == "patch"]
        self._expert_sums = {graph.readers[tap][0].tap: tap for tap in routed}
        self._direct = self._counts.keys() - routed
        self.taps: Collection[str] = self._direct | self._expert_sums.keys()
        self.sums = {tap: torch.zeros(count, dtype=torch.float64) for tap, count in self._counts.items()}
        self._totals: dict[str, Tensor] = {}
        self._uses: dict[str, Tensor] = {}
        # The sites of one component add up before the cost is taken, so their products are kept until the end.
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
        if self._task.ablation == "patch":
            # The counterfactual's values are multiplied by the gradient on its prompt.
            gradient = torch.cat([gradient.chunk(2)[0]] * 2)
        if experts := self._expert_sums.get(tap):
            step = self._model.graph[tap]
            assert isinstance(step.op, ExpertSum)
            call = torch_ops.TorchCall(step, tuple(values[each] for each in step.inputs), self._weights, np.empty(0))
            by_use = (torch_ops.expert_terms(step.op, call, *call.inputs) * gradient[..., None, :]).sum(dim=-1)
            self._add(experts, self._by_owner(experts, by_use, self._uses_of(experts, values)[1]), run)
        if tap not in self._direct:
            return
        if self._is_routed(tap) or tap in self._totals:
            rows, owners = self._uses_of(tap, values)
            if tap in self._totals:
                rows = rows - (self._totals[tap] / self._uses[tap].clamp(min=1)[:, None]).float()[owners]
            by_use = (rows * gradient.reshape(rows.shape)).sum(dim=1).view(*gradient.shape[:-1], -1)
            self._add(tap, self._by_owner(tap, by_use, owners), run)
        else:
            self._add(tap, (values[tap] * gradient).unflatten(-1, (self._counts[tap], -1)).sum(dim=-1), run)

    def joint_sum(self, component: Component) -> float:
        kept = [self._kept[site.tap][site] for site in component.sites]
        runs = {run for each in kept for run in each}
        return sum(float(self._cost(torch.stack([x[run] for x in kept if run in x]).sum(dim=0))) for run in runs)

    def _add(self, tap: str, products: Tensor, run: tuple[int, int]) -> None:
        """Takes the products of the gradient with what an ablation removes, as `[prompts, tokens, components]`."""
        if self._task.ablation == "patch":
            products = torch.sub(*products.chunk(2))
        changes = -(products.flatten(0, -2) if self._by_token else products.sum(dim=-2)).cpu()
        self.sums[tap] += self._cost(changes)
        for site, by_run in self._kept.get(tap, {}).items():
            by_run[run] = changes[:, site.index].clone()

    def _cost(self, changes: Tensor) -> Tensor:
        """Sums over the outputs. A logit difference moves with g · d, and a distance with half of its square."""
        return (changes.double() if self._task.answers else changes.double().square() / 2).sum(dim=0)

    def _by_owner(self, tap: str, by_use: Tensor, owners: Tensor) -> Tensor:
        sums = by_use.new_zeros((*by_use.shape[:-1], self._counts[tap]))
        return sums.scatter_add_(-1, owners.view(by_use.shape), by_use)

    def _is_routed(self, tap: str) -> bool:
        return isinstance(self._model.graph.readers[tap][0].op, Routed)

    def _uses_of(self, tap: str, values: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Returns a row for each token's use of a head, an expert or a neuron, and the number of the one it uses."""
        x, reader = values[tap], self._model.graph.readers[tap][0]
        if isinstance(reader.op, Routed):
            owners = torch_ops.expert_uses(reader.op, values[reader.inputs[1]])
        else:
            owners = torch.arange(self._counts[tap], device=x.device).repeat(x[..., 0].numel())
        return x.reshape(len(owners), -1), owners
