"""Chooses one type for each tensor, so that the sum of the costs is least within a number of bytes."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

_SIZE_STEPS = 2**16


@dataclass(frozen=True)
class Offer:
    type: str
    bytes: int
    cost: float


def allocate(offers: Mapping[str, list[Offer]], budget: int) -> dict[str, Offer]:
    """Solves the knapsack problem exactly, for sizes rounded up to a small step. The smallest offers must fit."""
    least = {name: min(each.bytes for each in own) for name, own in offers.items()}
    spare = budget - sum(least.values())
    assert spare >= 0
    step = spare // _SIZE_STEPS + 1
    sizes = {name: [-(-(each.bytes - least[name]) // step) for each in own] for name, own in offers.items()}
    # For each number of steps, the least cost of the tensors so far, and the last one's offer at that cost.
    best, picks = np.zeros(spare // step + 1), {}
    for name, own in offers.items():
        totals = np.full((len(own), len(best)), np.inf)
        for row, size, offer in zip(totals, sizes[name], own, strict=True):
            row[size:] = best[: max(len(best) - size, 0)] + offer.cost
        best, picks[name] = totals.min(axis=0), totals.argmin(axis=0).astype(np.uint8)
    chosen, left = {}, len(best) - 1
    for name in reversed(list(offers)):
        chosen[name] = offers[name][picks[name][left]]
        left -= sizes[name][picks[name][left]]
    return _topped_up({name: chosen[name] for name in offers}, offers, budget)


def _topped_up(chosen: dict[str, Offer], offers: Mapping[str, list[Offer]], budget: int) -> dict[str, Offer]:
    """Spends the bytes that the rounding left over."""
    while True:
        spare = budget - sum(each.bytes for each in chosen.values())
        gains = [
            (now.cost - offer.cost, name, offer)
            for name, now in chosen.items()
            for offer in offers[name]
            if offer.cost < now.cost and offer.bytes - now.bytes <= spare
        ]
        if not gains:
            return chosen
        _, name, chosen_offer = max(gains, key=lambda gain: gain[0])
        chosen[name] = chosen_offer
