"""Gathers the explanations of an engine's wrong taps into one finding for each fault."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from logitproof.graph.graph import Graph
from logitproof.graph.rope import Rope
from logitproof.graph.taps import layer_of, role_of
from logitproof.results.comparison import Comparison
from logitproof.results.findings import Finding, finding
from logitproof.verify.diagnosis.catalogue.shared_keys import lenders
from logitproof.verify.diagnosis.explanations import Explanation
from logitproof.verify.judges.faults import Fault
from logitproof.verify.judges.gain import GAIN

# Two of these at different kinds of step are two faults; any other cause is one wherever it shows.
_LOCAL_CAUSES = ("unknown", "transposed", "tensor_scaled", "tensor_corrupt")
_SAME_FIT = 0.02


def harmful(explanations: Sequence[Explanation], graph: Graph) -> list[Explanation]:
    """Leaves out a shift of positions that all the RoPEs of one attention share, since only distances matter there."""
    shifts = [each.fault for each in explanations if each.fault and each.fault.shifts_positions]
    ropes, lender_of = graph.ops(Rope), lenders(graph.steps)

    def attention_of(tap: str) -> tuple[int, bool]:
        """An indexer has queries and keys of its own, and a block that shares keys belongs with their maker."""
        block = graph.stage_of(tap)
        return lender_of.get(block, block), role_of(tap).startswith("index_")

    def moves(fault: Fault, tap: str) -> bool:
        return role_of(tap) in (fault.roles or ()) and graph.stage_of(tap) in (fault.stages or ())

    def is_shared(explanation: Explanation) -> bool:
        if not (fault := explanation.fault) or not fault.shifts_positions:
            return False
        # A prompt that is shorter than a group of compressed keys leaves that group's RoPE nothing to turn.
        tokens = explanation.comparison.difference.shape[-2]
        used = [tap for tap, op in ropes.items() if op.applied and op.lag < tokens]
        attentions = {attention_of(tap) for tap in ropes if moves(fault, tap)}
        equal = [each for each in shifts if each.value == fault.value]
        return all(any(moves(each, tap) for each in equal) for tap in used if attention_of(tap) in attentions)

    return [each for each in explanations if not is_shared(each)]


def engine_findings(explanations: Iterable[Explanation], graph: Graph) -> list[tuple[Finding, list[Fault]]]:
    """Returns each finding with the faults that reproduce it."""
    groups = defaultdict(list)
    for each in explanations:
        kind = each.fault.claim if each.fault else role_of(each.comparison.tap)
        groups[each.cause, kind if each.cause in _LOCAL_CAUSES else ""].append(each)
    return [(_finding(group, graph), _faults(group)) for group in groups.values()]


def _faults(group: list[Explanation]) -> list[Fault]:
    """Returns each of the group's faults once for each stage, though several prompts may have shown it."""
    stages: dict[object, dict[int, Fault]] = defaultdict(dict)
    for each in group:
        for stage in each.fault.stages or () if each.fault else ():
            assert each.fault
            stages[each.fault.claim, each.fault.roles].setdefault(stage, each.fault.within(stage))
    return [fault for planted in stages.values() for fault in planted.values()]


def _finding(group: list[Explanation], graph: Graph) -> Finding:
    first = min(group, key=lambda each: (graph.order_of(each.comparison.tap), each.comparison.position or 0))
    comparison = first.comparison
    statements = _distinct_statements([first, *group])[: 3 if first.fault else 1]
    sentences = [
        f"On the prompt {comparison.prompt!r}, this tensor {_evidence(comparison)}.",
        *statements,
    ]
    if first.remaining is not None:
        sentences.append(f"With that fault, the reference gives the engine's values to within {first.remaining:.1g}.")
    if first.indirect:
        sentences.append(
            "The steps before this tensor were not shown, so another fault with the same effect would look alike."
        )
    planted = {stage for each in group if each.fault for stage in each.fault.stages or () if 0 <= stage < graph.layers}
    blocks = planted or {layer_of(each.comparison.tap) for each in group} - {None}
    if len(blocks) > 1:
        sentences.append(f"This happens in {len(blocks)} blocks.")
    detail = " ".join(filter(None, sentences))
    found = finding("engine", first.cause, detail, comparison.tap, comparison.position, first.remedy)
    return found if first.layer is None else replace(found, layer=first.layer)


def _distinct_statements(group: Sequence[Explanation]) -> list[str]:
    """Returns each statement once. Two fits of one fault give slightly different values, and the first is kept."""
    told: list[Explanation] = []
    for each in group:
        if not any(each.statement == other.statement or _is_refitted(each.fault, other.fault) for other in told):
            told.append(each)
    return [each.statement for each in told]


def _is_refitted(fault: Fault | None, other: Fault | None) -> bool:
    if fault is None or other is None or not fault.guesses:
        return False
    return fault.claim == other.claim and math.isclose(fault.value, other.value, rel_tol=_SAME_FIT)


def _evidence(comparison: Comparison) -> str:
    expected, actual = comparison.difference.expected, comparison.difference.actual
    if role_of(comparison.tap) == "scores" and comparison.error == float("inf") and not actual.nan_count:
        return f"has {actual.inf_count:,} masked or infinite scores where the reference has {expected.inf_count:,}"
    if role_of(comparison.tap) == "selection" and not actual.nan_count:
        return "names other keys than the reference's, which no rounding explains"
    if actual.nan_count or actual.inf_count != expected.inf_count:
        return f"holds {actual.nan_count:,} NaN and {actual.inf_count:,} infinite values"
    error, limit = f"{comparison.error:.2g}", f"{comparison.limit:.2g}"
    if comparison.within_limit:
        relative = f"{comparison.relative_error:.2g}"
        return f"has a relative error of {relative}, which rounding could cause, but a fault explains it far better"
    if comparison.profile == GAIN:
        return (
            f"is {1 + (comparison.gain or 0):.3f} times the reference's for the usual token, which no rounding causes"
        )
    if comparison.kind == "span":
        return f"has {error} times the error that rounding causes, and the limit is {limit} times"
    return f"has a relative error of {error}, and the limit for {comparison.profile} is {limit}"
