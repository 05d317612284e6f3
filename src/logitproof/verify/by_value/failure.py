"""Takes a run through all stages, and keeps what it takes to run a failed span again."""

import math
import re
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from logitproof.engines.any_family.index import distance
from logitproof.engines.any_family.pairing import Pair, PairSearch, Restarts
from logitproof.engines.any_family.values import token_axis
from logitproof.engines.any_family.watched import WatchedNetwork
from logitproof.formats.stored import Array
from logitproof.formats.thresholds import threshold
from logitproof.graph.taps import tap_of
from logitproof.results.comparison import Comparison
from logitproof.verify.by_value.judge import JudgedStage, States, ValueJudge

_LOGITS_AT_ONCE = 2**23
_TABLE = re.compile(r"rotary|\.input\.\d")


@dataclass(frozen=True)
class Failure:
    """A pair that disagrees, with the span from the pair before it."""

    judge: ValueJudge
    pairs: Mapping[str, Pair]
    stages: Sequence[JudgedStage]
    site: str
    explained_by: WatchedNetwork | None = None
    """The reference with the guesses that reproduce it."""

    @property
    def comparison(self) -> Comparison:
        return self.stages[-1].comparisons[self.site]

    @property
    def sites(self) -> list[str]:
        """Returns the sites of its stages up to the wrong one."""
        sites = [site for each in self.stages for site in each.sites]
        return sites[: sites.index(self.site) + 1]

    @property
    def last_pair(self) -> str | None:
        """Returns the last site before it at which both sides have a value, or None if it starts from the tokens."""
        return next((x for x in self.sites[-2::-1] if any(x in each.comparisons for each in self.stages)), None)

    @cached_property
    def first_unpaired(self) -> str:
        """Returns the first site after the last pair that holds a new value."""
        sums = self._sums(self.judge.reference)
        return next(
            x for x in self._span if x == self.site or (x in sums and _differ(sums[x], sums.get(self.last_pair or "")))
        )

    @cached_property
    def place(self) -> str:
        """Returns a site in the module that is to blame."""
        site = self.site
        if self.explained_by:
            ours, guessed = self._sums(self.judge.reference), self._sums(self.explained_by)
            site = next((x for x in self._span if x in ours and _differ(ours[x], guessed.get(x))), site)
        elif len(self.stages) > 2 and self.judge.shown.is_complete:
            return self.first_unpaired
        elif self.last_pair and tap_of(self.last_pair) == tap_of(self.first_unpaired) != tap_of(site):
            # The pairs stop within a sublayer.
            return self.first_unpaired
        # A value that enters a module or leaves a block is wrong already, so it points to the module before it.
        earlier = self.sites[: self.sites.index(site)]
        is_sure = self.explained_by or len(set(map(tap_of, self._span[:-1]))) <= 1
        return earlier[-1] if earlier and is_sure and site.endswith((".input", ".resid_post")) else site

    @property
    def _span(self) -> list[str]:
        return self.sites[self.sites.index(last) + 1 if (last := self.last_pair) else 0 :]

    def _sums(self, reference: WatchedNetwork) -> dict[str, float]:
        """Returns figures that tell the sites' values apart. It leaves out RoPE's tables, which are no activations."""
        sums, state = {}, self.stages[0].before.clean
        for each in self.stages:
            restarts = Restarts(self.pairs, each.values, self.judge.shown)

            def visit(site: str, value: Array, restarts: Restarts = restarts) -> None:
                restarts(site, value)
                if token_axis(value.shape, len(reference.token_ids)) is not None and not _TABLE.search(site):
                    sums[site] = float(np.abs(value).sum(dtype=float))

            state = reference.run(each.stage, state, visit)
        return sums

    def failed_too(self, site: str) -> bool:
        """Says whether another site of its stages was wrong in the same run."""
        known = [each.comparisons[site] for each in self.stages if site in each.comparisons]
        return not all(each.within_limit for each in known)

    def rerun(self, reference: WatchedNetwork, pairs: Mapping[str, Pair]) -> Restarts:
        """Runs the span on another reference, and returns the visit of its last stage."""
        state = self.stages[0].before.clean
        for each in self.stages:
            state = reference.run(each.stage, state, visit := Restarts(pairs, each.values, self.judge.shown))
        return visit

    def judged(self, reference: WatchedNetwork, pairs: Mapping[str, Pair]) -> Comparison | None:
        """Judges the site with another reference."""
        judge, states = replace(self.judge, reference=reference), self.stages[0].before
        for each in self.stages:
            states = (stage := judge.judge(each.stage, states, pairs, each.values)).after
        return stage.comparisons.get(self.site)


def _differ(first: float, second: float | None) -> bool:
    """The last bits of a product can depend on where its memory lies."""
    return second is None or not math.isclose(first, second, rel_tol=1e-7)


def judged_stages(
    judge: ValueJudge, pairs: Mapping[str, Pair], search: PairSearch | None = None
) -> Generator[tuple[JudgedStage, list[Failure]]]:
    """Makes a pass for the executor. A `search` adds each stage's pairs to `pairs` before they are judged."""
    states, span = States(), list[JudgedStage]()
    for stage in judge.reference.stages:
        if search:
            search.pair_stage(stage, states.clean)
        own = {site: pair for site, pair in pairs.items() if pair.stage == stage}
        for part, values in _parts(judge, own):
            judged = part.judge(stage, states, own, values)
            while strays := _stray_pairs(judged, own):
                for site in strays:
                    del own[site]
                    if search:
                        del search.pairs[site]
                judged = part.judge(stage, states, own, values)
            wrong = [site for site, each in judged.comparisons.items() if not each.within_limit]
            firsts = list(judged.comparisons)[:1]
            kept = {site: pair for site, pair in pairs.items() if pair.stage != stage} | own if wrong else {}
            yield judged, [Failure(part, kept, [*(span if x in firsts else ()), judged], x) for x in wrong]
        # Only a span's first stage needs its states, so a long span holds no more of them than a short one.
        states, span = judged.after, [] if judged.comparisons else span
        span = [*span, replace(judged, before=States() if span else judged.before, after=States())]


def _parts(judge: ValueJudge, pairs: Mapping[str, Pair]) -> Iterator[tuple[ValueJudge, dict[str, Array]]]:
    """Yields a stage's values. The head is run for each slab of positions, so that its logits are never all held."""
    shown, first = judge.shown, 0
    values = shown.take([pair.name for site, pair in pairs.items() if site != "logits"])
    rows = np.arange(len(judge.reference.token_ids)) if shown.output_rows is None else shown.output_rows
    for slab in shown.in_slabs(pairs["logits"].name, _LOGITS_AT_ONCE) if "logits" in pairs else ():
        own, part = rows[first : first + len(slab)], judge
        if len(slab) < len(rows):
            part = ValueJudge(replace(judge.reference, output_rows=own), replace(shown, output_rows=own), judge.prompt)
        yield part, values | {pairs["logits"].name: slab}
        first += len(slab)
    if not first:
        yield judge, values


def _stray_pairs(judged: JudgedStage, pairs: Mapping[str, Pair]) -> list[str]:
    """Returns the pairs from one failing site up to the next, if restarting from them is what makes that one fail.

    An engine may apply a factor some steps later than transformers does, or give a name to another value in this run.
    """
    sites = list(judged.comparisons)
    wrong = [site for site in sites if not judged.comparisons[site].within_limit]
    if len(wrong) < 2:
        return []
    judge, gaps, strays = judged.judge, [], sites[sites.index(wrong[0]) : sites.index(wrong[1])]
    for tried in (pairs, {site: pair for site, pair in pairs.items() if site not in strays}):
        visit = Restarts(tried, judged.values, judge.shown)
        judge.reference.run(judged.stage, judged.before.clean, visit)
        gaps.append(distance(visit.ours[wrong[1]], visit.theirs[wrong[1]]))
    return strays if gaps[1] < gaps[0] * threshold("pairing.stray") else []
