"""Removes one component after another, and chooses each by measuring it together with those that are already out."""

from collections.abc import Callable, Sequence

import numpy as np

from logitproof.ablation.components import Component, Site, in_order, joined
from logitproof.ablation.sweep.engine import SweepOutcome, gathered
from logitproof.graph.graph import Graph
from logitproof.graph.outline import Outline


def remove_greedily(
    graph: Graph | Outline,
    components: Sequence[Component],
    alone: SweepOutcome,
    count: int,
    sweep: Callable[[list[Component]], SweepOutcome],
) -> tuple[list[Component], SweepOutcome]:
    """Returns the components in the order of their removal, and the effect of all that are out after each.

    `alone` is the sweep of the single components. It stops early if no component is left that changes anything.
    """
    removed: list[Component] = []
    picks: list[tuple[SweepOutcome, int]] = []
    left, outcome = list(components), alone
    while True:
        least = int(np.abs(outcome.effects.means()).argmin())
        removed.append(left[least])
        picks.append((outcome, least))
        gone = _without_effect(graph, removed)
        trials = {joined([*removed, each]): each for each in components if not all(map(gone, each.sites))}
        if len(removed) == count or not trials:
            return removed, gathered(picks)
        branches = in_order(trials)
        left, outcome = [trials[each] for each in branches], sweep(branches)


def _without_effect(graph: Graph | Outline, removed: Sequence[Component]) -> Callable[[Site], bool]:
    """Returns a test for the sites that are out already, such as a head of an attention that was removed."""
    sites = {site for each in removed for site in each.sites}
    if isinstance(graph, Outline):
        return sites.__contains__
    unread = {
        part.tap for part in graph.parts if all(Site(part.tap, index) in sites for index in range(part.count or 1))
    }
    for step in reversed(graph.steps):
        readers = graph.readers[step.tap]
        if readers and all(reader.tap in unread for reader in readers):
            unread.add(step.tap)
    return lambda site: site in sites or site.tap in unread
