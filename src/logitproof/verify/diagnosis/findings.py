"""Gathers the explanations of an engine's wrong taps into one finding for each fault."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from logitproof.graph.taps import layer_of, order_of, role_of
from logitproof.results.comparison import Comparison
from logitproof.results.findings import Finding, finding
from logitproof.verify.diagnosis.catalogue.positions import shifted_alike
from logitproof.verify.diagnosis.faults import Fault
from logitproof.verify.diagnosis.search import Explanation

# Two of these at different kinds of step are two faults; any other cause is one wherever it shows.
_LOCAL_CAUSES = ("unknown", "transposed", "tensor_scaled", "tensor_corrupt")


def harmful(explanations: Sequence[Explanation]) -> list[Explanation]:
    def has_twin(one: Explanation) -> bool:
        return any(
            one.fault
            and other.fault
            and one.fault.stages == other.fault.stages
            and shifted_alike(one.fault, other.fault)
            for other in explanations
            if other.cause == one.cause == "position_offset"
        )

    return [each for each in explanations if not has_twin(each)]


def engine_findings(explanations: Iterable[Explanation], layers: int) -> list[tuple[Finding, list[Fault]]]:
    """Each finding, with the faults that reproduce it."""
    groups = defaultdict(list)
    for each in explanations:
        kind = each.fault.claim if each.fault else role_of(each.comparison.tap)
        groups[each.cause, kind if each.cause in _LOCAL_CAUSES else ""].append(each)
    return [(_finding(group, layers), _faults(group)) for group in groups.values()]


def _faults(group: list[Explanation]) -> list[Fault]:
    """Prompts repeat a fault, but each must be planted once."""
    stages: dict[tuple[str, str], dict[int, Fault]] = defaultdict(dict)
    for each in group:
        for stage in each.fault.stages or () if each.fault else ():
            assert each.fault
            stages[each.fault.claim, each.fault.part].setdefault(stage, each.fault.within(stage))
    return [fault for planted in stages.values() for fault in planted.values()]


def _finding(group: list[Explanation], layers: int) -> Finding:
    first = min(group, key=lambda each: (order_of(each.comparison.tap), each.comparison.position or 0))
    comparison = first.comparison
    statements = list(dict.fromkeys(each.statement for each in (first, *group)))[: 3 if first.fault else 1]
    sentences = [
        f"On {comparison.prompt!r}, given the engine's own inputs, this tap {_evidence(comparison)}.",
        *statements,
    ]
    if first.remaining is not None:
        sentences.append(f"Applying that to the reference reproduces it to {first.remaining:.1g}.")
    if first.indirect:
        sentences.append(
            "The steps before the tap were not shown, so a change that computes the same would look alike."
        )
    planted = {stage for each in group if each.fault for stage in each.fault.stages or () if 0 <= stage < layers}
    blocks = planted or {layer_of(each.comparison.tap) for each in group} - {None}
    if len(blocks) > 1:
        sentences.append(f"It is so in {len(blocks)} blocks.")
    found = finding("engine", first.cause, " ".join(filter(None, sentences)), comparison.tap, comparison.position)
    own = [stage for stage in first.fault.stages or () if stage in planted] if first.fault else []
    return replace(found, layer=min(own)) if own else found


def _evidence(comparison: Comparison) -> str:
    expected, actual = comparison.difference.expected, comparison.difference.actual
    if role_of(comparison.tap) == "scores" and comparison.error == float("inf") and not actual.nan_count:
        return f"has {actual.inf_count:,} masked or infinite scores where the reference has {expected.inf_count:,}"
    if actual.nan_count or actual.inf_count != expected.inf_count:
        return f"holds {actual.nan_count:,} NaN and {actual.inf_count:,} infinite values"
    if comparison.kind == "span":
        return f"is off by {comparison.error:.2g} times its rounding noise, and {comparison.limit:.2g} are allowed"
    return f"is off by {comparison.error:.2g}, and the {comparison.profile} profile allows {comparison.limit:.2g}"
