"""Reports which of an engine's values were paired with the reference's, and which were not."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from logitproof.results.findings import FileFault
from logitproof.verify.legs import LegReport

_MOST_NAMED, _MOST_LISTED = 3, 30


def describe_pairs(pairs: Mapping[str, str], *, listed: bool, left: Sequence[str] = ()) -> LegReport:
    """`pairs` has the engine's name for each of the reference's values, and `left` the engine's other names."""
    report = LegReport(pairs=dict(pairs))
    if pairs:
        report.summary.append(f"{len(pairs):,} of the engine's values were paired with the reference's by value.")
    if pairs and listed:
        kinds: dict[str, str] = {}
        for ours, theirs in pairs.items():
            kinds.setdefault(re.sub(r"\d+", "", ours + theirs), f"{theirs!r} is {ours}")
        first = "; ".join(list(kinds.values())[:_MOST_LISTED])
        report.summary.append(f"The first of each kind: {first}. With --json, `pairs` has them all.")
    if left:
        more = f" and {len(left) - _MOST_NAMED} more" if len(left) > _MOST_NAMED else ""
        report.skip(f"The trace's {', '.join(map(repr, left[:_MOST_NAMED]))}{more}: the reference has no such value.")
    return report


def with_own_name(fault: FileFault, pairs: Mapping[str, str]) -> FileFault:
    """Adds what the engine calls the tap of a finding."""
    if (found := fault.finding).tap is None or found.tap not in pairs:
        return fault
    return replace(fault, finding=replace(found, detail=f"{found.detail} The trace calls it {pairs[found.tap]!r}."))
