"""Finds the components that matter most, by measuring exactly down the list of their estimates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace

import numpy as np

from logitproof.ablation.components import Component, in_order, neuron, neuron_taps
from logitproof.ablation.estimates import Estimates
from logitproof.ablation.sweep.engine import SweepOutcome
from logitproof.ablation.sweep.readout import Effects
from logitproof.graph.graph import Graph

# Each further round runs the intact model again, so the first takes more than the top itself.
_FIRST_ROUND = 2.5
# A component is measured if it would enter the top with an estimate as far too low as this share of the others' were.
_SHARE_OF_RATIOS = 0.75
_LEAST_LISTED_NEURONS, _LISTED_NEURONS_FOR_EACH = 1000, 20


@dataclass(frozen=True)
class Screening:
    measured: list[Component]
    """In the order of computation, as the effects are."""
    outcome: SweepOutcome


def candidates(graph: Graph, components: Sequence[Component], found: Estimates, top: int) -> dict[Component, float]:
    """Each with its estimate. Of the neurons, which can number millions, it has only the likeliest."""
    listed = dict(zip(components, found.components.tolist(), strict=True))
    if found.neurons:
        every = np.concatenate(list(found.neurons.values()))
        count, sublayers = max(_LEAST_LISTED_NEURONS, _LISTED_NEURONS_FOR_EACH * top), neuron_taps(graph)
        taps, starts = list(found.neurons), np.cumsum([0, *map(len, found.neurons.values())])
        for at in np.argsort(-every, kind="stable")[:count].tolist():
            number = int(np.searchsorted(starts, at, "right")) - 1
            listed[neuron(graph, taps[number], sublayers[taps[number]], at - int(starts[number]))] = float(every[at])
    return {each: listed[each] for each in in_order(listed)}


def screen(estimates: dict[Component, float], top: int, sweep: Callable[[list[Component]], SweepOutcome]) -> Screening:
    ranked = sorted(estimates, key=lambda each: -estimates[each])
    exact: dict[Component, float] = {}
    outcomes, batch = [], in_order(ranked[: int(_FIRST_ROUND * top) + 2])
    while batch:
        outcomes.append(outcome := sweep(batch))
        effects = outcome.effects.kl if outcome.effects.kl.size else outcome.effects.cosine_distance
        exact |= zip(batch, effects.mean(axis=1).tolist(), strict=True)
        ratios = [value / estimates[each] for each, value in exact.items() if estimates[each] > 0] or [1.0]
        least = min(sorted(exact.values())[-top:]) / max(1, np.quantile(ratios, _SHARE_OF_RATIOS))
        batch = in_order([each for each in ranked[len(exact) : 2 * len(exact)] if estimates[each] > least])
    rows = {each: row for row, each in enumerate(exact)}
    measured = [each for each in estimates if each in rows]
    return Screening(measured, _joined(outcomes, [rows[each] for each in measured]))


def _joined(outcomes: Sequence[SweepOutcome], order: list[int]) -> SweepOutcome:
    parts = {each.name: [getattr(outcome.effects, each.name) for outcome in outcomes] for each in fields(Effects)}
    by_branch = {name: np.concatenate(own)[order] for name, own in parts.items() if own[0].ndim == 2}
    return SweepOutcome(
        replace(outcomes[0].effects, **by_branch),
        max(each.waves for each in outcomes),
        max(each.resumed_share for each in outcomes),
        max(each.peak_bytes for each in outcomes),
    )
