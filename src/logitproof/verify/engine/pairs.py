"""Reports which of an engine's values were paired with the reference's, and which were not."""

from collections import Counter
from collections.abc import Callable

from logitproof.engines.any_family.pairing import PairSearch
from logitproof.engines.any_family.values import ShownValues
from logitproof.engines.engine import Engine
from logitproof.verify.legs import LegReport

_MOST_NAMED = 3


def describe_pairs(engine: Engine, search: PairSearch, shown: ShownValues, in_words: Callable[[str], str]) -> LegReport:
    """`in_words` gives the reference's own name for a site."""
    pairs = {site: pair.name for site, pair in search.pairs.items() if pair.name in shown.values}
    report = LegReport(pairs={in_words(site): name for site, name in pairs.items()})
    by_stage = Counter(search.pairs[site].stage for site in pairs)
    report.summary.append(f"{len(pairs):,} of the engine's values were paired with the reference's by value.")
    if unseen := sum(block not in by_stage for block in range(engine.model.extent.layers)):
        report.skip(f"{unseen} blocks on their own: the engine and the reference show no common value in them.")
    others = [name for name in shown.values if search.index.repeats.get(name, name) not in pairs.values()]
    if others and engine.own_prompts:
        more = f" and {len(others) - _MOST_NAMED} more" if len(others) > _MOST_NAMED else ""
        named = ", ".join(map(repr, others[:_MOST_NAMED]))
        report.skip(f"The trace's {named}{more}: the reference has no such value.")
    return report
