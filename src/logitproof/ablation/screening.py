"""Finds the components that matter most, by measuring exactly down the list of their estimates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from logitproof.ablation.components import Component, in_order, neuron, neuron_taps
from logitproof.ablation.estimates import Estimates
from logitproof.ablation.sweep.engine import SweepOutcome, gathered
from logitproof.graph.graph import Graph

# Each further round runs the intact model again, so the first takes more than the top itself.
_FIRST_ROUND = 2.5
# A component is measured if it would enter the top with an estimate as far too low as this share of the others' were.
_SHARE_OF_RATIOS = 0.75
_LEAST_LISTED_NEURONS, _LISTED_NEURONS_FOR_EACH = 1000, 20


@dataclass(frozen=True)
class Screening:
    measured: list[Component]
    """These are in the order of computation, as the effects are."""
    outcome: SweepOutcome


def candidates(graph: Graph, components: Sequence[Component], found: Estimates, top: int) -> dict[Component, float]:
    """Returns each candidate's estimate. Neurons can number millions, so only the likeliest are listed."""
    listed = dict(zip(components, found.components.tolist(), strict=True))
    if found.neurons:
        every = np.concatenate(list(found.neurons.values()))
        count, sublayers = max(_LEAST_LISTED_NEURONS, _LISTED_NEURONS_FOR_EACH * top), neuron_taps(graph)
        taps, starts = list(found.neurons), np.cumsum([0, *map(len, found.neurons.values())])
        for at in np.argsort(-np.abs(every), kind="stable")[:count].tolist():
            number = int(np.searchsorted(starts, at, "right")) - 1
            listed[neuron(graph, taps[number], sublayers[taps[number]], at - int(starts[number]))] = float(every[at])
    return {each: listed[each] for each in in_order(listed)}


def screen(estimates: dict[Component, float], top: int, sweep: Callable[[list[Component]], SweepOutcome]) -> Screening:
    """Measures the likeliest components, round after round, until no other is likely to be among the `top` largest."""
    sizes = {each: abs(value) for each, value in estimates.items()}
    ranked = sorted(sizes, key=lambda each: -sizes[each])
    exact: dict[Component, float] = {}
    picks: dict[Component, tuple[SweepOutcome, int]] = {}
    batch = in_order(ranked[: int(_FIRST_ROUND * top) + 2])
    while batch:
        outcome = sweep(batch)
        picks |= {each: (outcome, branch) for branch, each in enumerate(batch)}
        exact |= zip(batch, np.abs(outcome.effects.means()).tolist(), strict=True)
        ratios = [value / sizes[each] for each, value in exact.items() if sizes[each] > 0] or [1.0]
        least = min(sorted(exact.values())[-top:]) / max(1, np.quantile(ratios, _SHARE_OF_RATIOS))
        batch = in_order([each for each in ranked[len(exact) : 2 * len(exact)] if sizes[each] > least])
    measured = [each for each in estimates if each in picks]
    return Screening(measured, gathered([picks[each] for each in measured]))
