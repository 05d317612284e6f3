"""Replaces what each branch ablates, by zero, by the intact run's mean, or by its value on another prompt."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from logitproof.ablation.components import Component, Neuron, Site
from logitproof.ablation.sweep.tiles import Pack, Tile


class Means:
    """Averages each site over all positions of all prompts, and an expert over those that are routed to it."""

    def __init__(self, branches: Sequence[Component]) -> None:
        self.sites, self.complete = {site for branch in branches for site in branch.sites}, False
        self._sums: dict[tuple[Site, int], tuple[Tensor, int]] = {}

    def add(self, site: Site, column: int, rows: Tensor) -> None:
        total, count = self._sums.get((site, column), (0, 0))
        self._sums[site, column] = total + rows.sum(dim=0, dtype=torch.float64), count + len(rows)

    def of(self, site: Site, column: int) -> Tensor | float:
        total, count = self._sums.get((site, column), (None, 0))
        return (total / count).float() if total is not None and count else 0.0


class Edits:
    def __init__(self, branches: Sequence[Component], means: Means | None) -> None:
        self._means = means
        self._slots: dict[Site, list[int]] = defaultdict(list)
        for slot, branch in enumerate(branches, 1):
            for site in branch.sites:
                self._slots[site].append(slot)
        self._neurons: dict[str, list[Neuron]] = defaultdict(list)
        for site in dict.fromkeys([*self._slots, *(means.sites if means else ())]):
            if isinstance(site, Neuron):
                self._neurons[site.tap].append(site)

    def neurons(self, tap: str) -> Sequence[Neuron]:
        return self._neurons.get(tap, ())

    @property
    def observing(self) -> bool:
        """Tells whether means are being taken. The intact run must then pass each site before any branch does."""
        return self._means is not None and not self._means.complete

    def bypasses(self, slot: int, sublayer: Site) -> bool:
        """Tells whether the sublayer adds nothing to that slot, and so need not be computed for it."""
        return self._means is None and slot in self._slots.get(sublayer, ())

    def apply(self, site: Site, tile: Tile, values: Tensor, column: int = 0, rows: Tensor | None = None) -> None:
        """`values` are the site's from `column` on, for all of the tile's rows or for those that `rows` lists."""
        tokens, first = tile.pack.tokens, tile.slots.start

        def rows_of(slot: int) -> slice | Tensor:
            start = (slot - first) * tokens
            return slice(start, start + tokens) if rows is None else rows // tokens == slot - first

        if self._means and self.observing and first == 0 and site in self._means.sites:
            self._means.add(site, column, values[rows_of(0)])
        for slot in self._slots.get(site, ()):
            if first <= slot < tile.slots.stop:
                values[rows_of(slot)] = self._means.of(site, column) if self._means else 0.0
                tile.pack.edited[slot, slice(None) if rows is None else rows[rows_of(slot)] % tokens] = True


class Patches(Edits):
    """Puts in each site's value on the counterfactual prompt, whose tile must pass the site before any branch's."""

    def __init__(self, branches: Sequence[Component]) -> None:
        super().__init__(branches, None)
        self._recorded: dict[tuple[Pack, Site, int], tuple[Tensor, ...]] = {}

    def forget(self) -> None:
        """Frees the values of the sublayer that has just run."""
        self._recorded.clear()

    def bypasses(self, slot: int, sublayer: Site) -> bool:
        return False

    def apply(self, site: Site, tile: Tile, values: Tensor, column: int = 0, rows: Tensor | None = None) -> None:
        if site not in self._slots:
            return
        pack, first_token = tile.pack, 0 if rows is None else int(rows[0])
        if pack.counterfactual is None:
            self._recorded[pack, site, first_token] = (values.clone(),)
            return
        by_slot = values.unflatten(0, (tile.slots.stop - tile.slots.start, -1))
        for slot in self._patching(site, tile):
            (by_slot[slot - tile.slots.start],) = self._recorded[pack.counterfactual, site, first_token]
            pack.edited[slot] = True

    def needs(self, site: Site, tile: Tile) -> bool:
        """Says whether the tile records that site or patches it."""
        return site in self._slots if tile.pack.counterfactual is None else bool(self._patching(site, tile))

    def swap_expert(
        self, site: Site, tile: Tile, total: Tensor, added: Tensor, rows: Tensor, first_token: int = 0
    ) -> None:
        """Replaces what an expert has `added` to those `rows` of `total` by what it adds on the counterfactual.

        The two prompts may route other tokens to it, so its activations cannot simply be overwritten.
        `total` is the experts' sum for the same tokens of each of the tile's slots, from `first_token` on.
        """
        pack, tokens = tile.pack, len(total) // (tile.slots.stop - tile.slots.start)
        if pack.counterfactual is None:
            self._recorded[pack, site, first_token] = added.clone(), rows
            return
        for slot in self._patching(site, tile):
            other, other_rows = self._recorded[pack.counterfactual, site, first_token]
            start = (slot - tile.slots.start) * tokens
            own = (start <= rows) & (rows < start + tokens)
            total.index_add_(0, rows[own], added[own], alpha=-1).index_add_(0, other_rows + start, other)
            pack.edited[slot, first_token + torch.cat([rows[own] - start, other_rows])] = True

    def _patching(self, site: Site, tile: Tile) -> list[int]:
        return [slot for slot in self._slots.get(site, ()) if tile.slots.start <= slot < tile.slots.stop]
