"""Faults in how an engine splits one tensor that holds the matrices of several steps."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import permutations

import numpy as np

from logitproof.formats.stored import ALL_ROWS, Array, Rows
from logitproof.graph.graph import Graph
from logitproof.graph.operators import Scores
from logitproof.graph.step import Step
from logitproof.graph.taps import layer_of, tap_name
from logitproof.graph.weights import Weight, Weights
from logitproof.verify.diagnosis.catalogue.symptom import Symptom
from logitproof.verify.judges.faults import Change, Fault

_WHOLE, _ROWS = "follow one another", "alternate row by row"
_HEADS, _KEY_HEADS = "alternate head by head", "alternate for each key head"
# The roles that are fused together, in their order, and the layouts in which that is done.
_FUSIONS = {
    ("gate", "up"): (_WHOLE, _ROWS),
    ("shared_gate", "shared_up"): (_WHOLE, _ROWS),
    ("q", "k", "v"): (_WHOLE, _KEY_HEADS),
    ("q", "attn_gate"): (_WHOLE, _HEADS),
}


@dataclass(frozen=True, eq=False, kw_only=True)
class _Regrouped(Weight):
    """Takes its rows from several weights. It reads none until asked, because most experts are not used."""

    parts: Sequence[Weight]
    taken: Array
    """Counts among the rows of all parts, one after another."""

    def rows(self, rows: Rows = ALL_ROWS) -> Array:
        values = np.concatenate([each.values() for each in self.parts])[self.taken]
        return np.asarray(np.atleast_2d(values)[rows])


def usual_faults(symptom: Symptom) -> Iterator[Fault]:
    for roles, layouts in _FUSIONS.items():
        for stored, read in permutations(layouts, 2) if symptom.roles.intersection(roles) else ():
            names = f"{', '.join(roles[:-1])} and {roles[-1]}"
            claim = f"The engine splits a fused tensor as if {names} were to {read}, where they {stored}."
            change = partial(_misread, symptom.model.graph, roles, stored, read)
            yield Fault("fused_layout", claim, change, roles=frozenset(roles))


def _misread(
    graph: Graph, roles: Sequence[str], stored: str, read: str, step: Step, weights: Weights, _: float
) -> Change | None:
    taps = [tap_name(layer_of(step.tap), role) for role in roles]
    if not all(tap in graph and graph[tap].inputs == step.inputs for tap in taps):
        return None
    sizes = [weights.lazy[graph[tap].weights[0]].shape[0] for tap in taps]
    groups = [_groups(graph, taps[0], layout) for layout in (stored, read)]
    if groups[0] == groups[1] or any(size % count for size in sizes for count in groups):
        return None
    held = np.argsort(np.concatenate(_places(sizes, groups[0])))
    taken = held[_places(sizes, groups[1])[taps.index(step.tap)]]
    changed = {}
    for name in step.weights:
        partners = [name.replace(step.tap, tap) for tap in taps]
        if all(each in weights for each in (name, *partners)):
            parts = [weights.lazy[each] for each in partners]
            changed[name] = _Regrouped(weights.lazy[name].stored, parts=parts, taken=taken)
    return Change(weights=changed)


def _groups(graph: Graph, first: str, layout: str) -> int:
    """Returns how many times the parts take turns. `first` is the tap of the first part."""
    if layout == _WHOLE:
        return 1
    if layout == _ROWS:
        return graph.weight_shapes[graph[first].weights[0]][0]
    scores = graph.ops(Scores).get(tap_name(layer_of(first), "scores"))
    head_map = scores.head_map if scores else (0,)
    return len(head_map) if layout == _HEADS else max(head_map) + 1


def _places(sizes: Sequence[int], groups: int) -> list[Array]:
    """Returns, for each part, the rows of the fused tensor that hold it."""
    rows = np.arange(sum(sizes)).reshape(groups, -1)
    return [part.ravel() for part in np.hsplit(rows, np.cumsum(sizes[:-1]) // groups)]
