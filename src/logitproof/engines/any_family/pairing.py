"""Finds which of an engine's values is which of a reference's, with no help from their names.

A site is a place where the reference shows a value. The reference goes on from the engine's value at each site that
has a pair, so errors do not build up, and a fault ends at the next pair.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from logitproof.engines.any_family.index import Match, ValueIndex, distance
from logitproof.engines.any_family.values import ShownValues, token_axis, token_rows
from logitproof.formats.stored import Array
from logitproof.formats.thresholds import threshold
from logitproof.results.logits import at_top_tokens, row_constants

SiteVisit = Callable[[str, Array], None]
"""Sees the value at a site, and may change it in place."""

RESULTS = ("logits", "pooled")

# A token's errors are alike from column to column, so a row is counted as this few independent numbers.
_INDEPENDENT_COLUMNS = 8


class Staged(Protocol):
    """A reference on one prompt, which can run any stage again."""

    @property
    def stages(self) -> range: ...

    def run(self, stage: int, state: Any, visit: SiteVisit) -> Any:
        """Takes the state that the stage before returned, or None, and leaves it unchanged."""


@dataclass(frozen=True, eq=False)
class Pair:
    name: str
    """The engine's name for the value."""
    stage: int
    axis: int = 0
    """The axis of the reference's value that counts the tokens."""
    order: Array | None = None
    """Where the engine has each of the reference's columns, if it keeps them in another order."""


class Restarts:
    """Visits a stage. At each pair it keeps both sides' rows, and then gives the reference the engine's."""

    def __init__(self, pairs: Mapping[str, Pair], values: Mapping[str, Array], shown: ShownValues) -> None:
        """`values` are those of `shown` that the stage needs."""
        self._pairs, self._values, self._shown = pairs, values, shown
        self.logit_constants: Array | None = None
        """What was taken off each row of the engine's logits, to bring it level with ours."""
        self.ours: dict[str, Array] = {}
        self.theirs: dict[str, Array] = {}
        self.sites: list[str] = []
        """All the sites that were visited, in their order."""

    def __call__(self, site: str, value: Array) -> None:
        self.sites.append(site)
        if (pair := self._pairs.get(site)) is None or pair.name not in self._values or pair.axis >= value.ndim:
            return
        by_token, theirs = np.moveaxis(value, pair.axis, 0), self._values[pair.name]
        rows = slice(None) if len(theirs) == len(by_token) else self._shown.output_rows
        if rows is None or (isinstance(rows, np.ndarray) and rows[-1] >= len(by_token)):
            return
        ours = np.array(by_token[rows])
        if site == "logits" and len(ours) == len(theirs):
            self.ours[site], self.theirs[site] = self._comparable_logits(ours, theirs)
        elif len(ours) == len(theirs) and ours.size == theirs.size:
            theirs = theirs if pair.order is None else theirs[:, pair.order]
            self.ours[site], self.theirs[site] = ours.reshape(theirs.shape), theirs
            by_token[rows] = theirs.reshape(ours.shape)

    def _comparable_logits(self, ours: Array, theirs: Array) -> tuple[Array, Array]:
        if (top_ids := self._shown.top_ids) is not None:
            top_ids = top_ids if len(top_ids) == len(ours) else top_ids[self._shown.output_rows]
            ours = np.take_along_axis(ours, top_ids, 1) if self._shown.top_has_gaps else at_top_tokens(ours, top_ids)
        # Either side may pad its vocabulary.
        width = min(ours.shape[1], theirs.shape[1])
        ours, theirs = ours[:, :width], theirs[:, :width]
        if self._shown.may_shift_logits:
            self.logit_constants = row_constants(ours, theirs)
            theirs = theirs - self.logit_constants
        return ours, theirs


@dataclass(frozen=True)
class _Run:
    stage: int
    rows: dict[str, Array]
    """The reference's own value at each site that has a row for each token."""
    axes: dict[str, int]
    results: dict[str, Array]
    state: Any


@dataclass(frozen=True)
class _Evidence:
    """A later value, which shows whether the engine went on from an earlier one."""

    without_restart: Array
    with_restart: Array
    theirs: Array
    distance: float
    """This is from the engine's value to the nearer of ours."""


class PairSearch:
    def __init__(self, reference: Staged, shown: ShownValues, tokens: int, known: Mapping[str, Pair]) -> None:
        """`known` are the sites whose pairs are given, such as the logits."""
        self._reference, self._shown, self._tokens = reference, shown, tokens
        self.pairs, self._reserved, self._claimed = dict(known), {each.name for each in known.values()}, set[str]()
        self._distances: dict[tuple[str, ...], float] = {}
        """The largest distance among the pairs of each kind."""
        self._refuted: set[tuple[str, ...]] = set()
        self.index = ValueIndex(shown.values, tokens)
        self._reserved |= {self.index.repeats[name] for name in self._reserved & self.index.repeats.keys()}

    def pair_stage(self, stage: int, state: Any) -> Any:
        """Adds the stage's pairs, and returns the state after it."""
        run, is_stale = self._run(stage, state, self.pairs, as_before=True), False
        for site in [each for each in run.rows if each not in self.pairs and each not in RESULTS]:
            if site not in run.rows or not (nearest := self.index.nearest(run.rows[site], self._reserved)):
                continue
            if nearest.distance > self._exact_within(nearest.name):
                run = self._try_inexact(site, run, state)
            elif nearest.name not in self._claimed:
                self._keep(site, nearest, stage, run.axes[site])
                run = self._run(stage, state, self.pairs) if nearest.name in self._shown.stored_as else run
                is_stale = True
        for site, result in run.results.items():
            self._pair_result(site, result, stage)
        return self._run(stage, state, self.pairs).state if is_stale and not run.results else run.state

    def _pair_result(self, site: str, ours: Array, stage: int) -> None:
        """No later value can confirm a result, so it is the nearest value of its size, however far that is."""
        taken = self._reserved | self._claimed
        fitting = [name for name, shape in self.index.shapes.items() if shape == ours.shape and name not in taken]
        fitting = [
            name for name in fitting if site not in self.pairs and not _is_distribution(self._shown.values[name])
        ]
        if fitting:
            name = min(fitting, key=lambda name: distance(ours, self._shown.values[name]))
            self._keep(site, Match(name, None, 0), stage, axis=0)

    @property
    def unpaired(self) -> list[str]:
        """Returns the names of the engine's values that are in no pair, and repeat none that is."""
        paired = {self.index.repeats.get(each.name, each.name) for each in self.pairs.values()}
        return [name for name in self._shown.values if self.index.repeats.get(name, name) not in paired]

    def _exact_within(self, name: str) -> float:
        return threshold(f"pairing.exact_in_{self._shown.stored_as.get(name, 'float32')}")

    def _keep(self, site: str, match: Match, stage: int, axis: int) -> None:
        self.pairs[site] = Pair(match.name, stage, axis, match.order)
        self._claimed.add(match.name)
        kind = _kind(site, match.name)
        self._distances[kind] = max(self._distances.get(kind, self._exact_within(match.name)), match.distance)

    def _pair_as_before(self, site: str, rows: Array, stage: int, axis: int) -> Match | None:
        """Pairs a site without a trial where an earlier block has a pair of the same kind, about as close."""
        if site in self.pairs or not any(kind[0] == _kind(site)[0] for kind in self._distances):
            return None
        nearest = self.index.nearest(rows, self._reserved)
        if nearest is None or nearest.name in self._claimed:
            return None
        usual = self._distances.get(_kind(site, nearest.name), 0)
        if nearest.distance >= min(threshold("pairing.like_earlier_blocks") * usual, threshold("pairing.near")):
            return None
        self._keep(site, nearest, stage, axis)
        return nearest

    def _try_inexact(self, site: str, run: _Run, state: Any) -> _Run:
        """Pairs the site with a value that differs from it, if the engine went on from that. Returns the new run."""
        rows, taken = run.rows[site], self._reserved | self._claimed
        nearest = self.index.nearest(rows, taken)
        near = [nearest] if nearest and nearest.distance < threshold("pairing.near") else []
        for match in {each.name: each for each in [*near, *self.index.alike(rows, taken), *near]}.values():
            pair = Pair(match.name, run.stage, run.axes[site], match.order)
            if _kind(site, match.name) in self._refuted or self._suits_a_later_site(site, match, run):
                continue
            restarted = self._run(run.stage, state, self.pairs | {site: pair})
            if self._engine_went_on_from(site, match, run, restarted):
                self._keep(site, match, run.stage, run.axes[site])
                return restarted
            if self._shown.is_complete and _kind(site, match.name) not in self._distances:
                self._refuted.add(_kind(site, match.name))
        return run

    def _suits_a_later_site(self, site: str | None, match: Match, run: _Run) -> bool:
        theirs = self.index.read(match)
        later = (run.rows[each] for each in _after(site, run) if run.rows[each].shape == theirs.shape)
        return any(distance(rows, theirs) < match.distance * threshold("pairing.much_nearer") for rows in later)

    def _engine_went_on_from(self, site: str, match: Match, run: _Run, restarted: _Run) -> bool:
        """Tells a value that the engine computed at this site, rightly or not, from one that only resembles it.

        The restart changes a later value. If the engine's next value holds that change too, the engine has used it.
        """
        after: str | None = site
        while not (evidence := self._next_shown(after, match, run, restarted)):
            has_no_effect = after is None and not _changed(after, match, run, restarted)
            if has_no_effect or run.stage == self._reference.stages[-1]:
                return False
            run, restarted = (self._run(each.stage + 1, each.state, self.pairs) for each in (run, restarted))
            if self._suits_a_later_site(after := None, match, run):
                return False
        # In a trace that lacks the next values, a far one may only resemble them. The next stage may have a nearer one.
        is_weak = evidence.distance > threshold("pairing.close") and not self._shown.is_complete
        if is_weak and run.stage < self._reference.stages[-1]:
            run, restarted = (self._run(each.stage + 1, each.state, self.pairs) for each in (run, restarted))
            later = self._next_shown(None, match, run, restarted)
            evidence = later if later and later.distance < threshold("pairing.close") else evidence
        share, doubt = share_of_change(evidence.without_restart, evidence.with_restart, evidence.theirs)
        if match.distance < threshold("pairing.close"):
            return share + doubt > 1 / 2
        return share - doubt > threshold("pairing.least_share_if_far")

    def _next_shown(self, site: str | None, match: Match, run: _Run, restarted: _Run) -> _Evidence | None:
        """Returns the later value that agrees best with the engine's, with the restart or without it."""
        least, evidence, taken = threshold("pairing.near"), None, self._claimed | {match.name}
        for each in _changed(site, match, run, restarted):
            ours = run.rows[each], restarted.rows[each]
            # A site that is paired already is compared with its own value too.
            others = taken - {self.pairs[each].name} if each in self.pairs else taken
            for found in filter(None, (self.index.nearest(rows, others) for rows in ours)):
                if found.distance < least:
                    least, evidence = found.distance, _Evidence(*ours, self.index.read(found), found.distance)
            if least < min(threshold("pairing.close"), 4 * match.distance):
                break
        return evidence

    def _run(self, stage: int, state: Any, pairs: Mapping[str, Pair], *, as_before: bool = False) -> _Run:
        values = self._shown.take([each.name for each in pairs.values() if each.stage == stage])
        restarts, rows, axes, results = Restarts(pairs, values, self._shown), {}, {}, {}

        def visit(site: str, value: Array) -> None:
            if site in RESULTS:
                results[site] = value.copy()
            if (axis := token_axis(value.shape, self._tokens)) is not None:
                rows[site], axes[site] = np.array(token_rows(value, axis)), axis
                if as_before and (found := self._pair_as_before(site, rows[site], stage, axis)):
                    values.update(self._shown.take([found.name]))
            restarts(site, value)

        return _Run(stage, rows, axes, results, self._reference.run(stage, state, visit))


@np.errstate(all="ignore")
def share_of_change(before: Array, after: Array, theirs: Array) -> tuple[float, float]:
    """Returns how much of the change from `before` to `after` is in `theirs`, and by how much chance may move that."""
    lengths = np.linalg.norm(theirs, axis=1, keepdims=True)
    gap, change = (
        np.nan_to_num((each.astype(float) - before) / lengths, posinf=0, neginf=0) for each in (theirs, after)
    )
    if not (energy := float(np.vdot(change, change))):
        return 0.0, np.inf
    share = float(np.vdot(gap, change)) / energy
    variance = float(np.square(gap - share * change).sum()) / energy / (len(gap) * _INDEPENDENT_COLUMNS)
    return share, threshold("pairing.sigmas") * variance**0.5


@np.errstate(all="ignore")
def _is_distribution(rows: Array) -> bool:
    """Says whether the rows hold probabilities or their logarithms, and so are no logits."""
    return any(np.allclose(each.sum(axis=1), 1, atol=0.01) and (each >= 0).all() for each in (rows, np.exp(rows)))


def _kind(*names: str) -> tuple[str, ...]:
    return tuple(re.sub(r"\d+", "", name) for name in names)


def _after(site: str | None, run: _Run) -> list[str]:
    sites = list(run.rows)
    return sites[sites.index(site) + 1 :] if site else sites


def _changed(site: str | None, match: Match, run: _Run, other: _Run) -> list[str]:
    """Returns the later sites that the restart has changed by more than a trifle.

    A norm forgets its input's size, so its input and its own result lead to nearly the same later values.
    """
    shared = [x for x in _after(site, run) if x in other.rows and run.rows[x].shape == other.rows[x].shape]
    least = max(threshold("pairing.least_effect") * match.distance, threshold("pairing.exact_in_float32") / 10)
    return [each for each in shared if distance(run.rows[each], other.rows[each]) > least]
