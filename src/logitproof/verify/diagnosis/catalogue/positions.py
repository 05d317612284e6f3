"""Faults of RoPE: which elements it pairs, and at which positions."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product

import gguf
import numpy as np

from logitproof.formats.stored import Array
from logitproof.graph.graph import Graph
from logitproof.graph.numpy_ops import NumpyCall, rope, rope_angles, turned
from logitproof.graph.rope import Rope
from logitproof.graph.step import Step
from logitproof.graph.taps import layer_of, tap_name
from logitproof.verify.diagnosis.catalogue.frequencies import frequency_faults
from logitproof.verify.diagnosis.catalogue.symptom import Symptom
from logitproof.verify.judges.faults import Change, Fault, recomputed

Order = Callable[[Rope, int, int], Array | None]
"""Takes the width of Q or of K and the number of query heads. Says which column takes each column's place."""

_BF16 = gguf.GGMLQuantizationType.BF16
_LARGEST_OFFSET = 4096
_OF_THE_INDEXER = frozenset({"index_q_rope", "index_k_rope"})
_CONFUSED = "The engine's RoPE confuses turning neighbours together with turning the two halves of a head."
_NARROW: dict[str, Callable[[Array], Array]] = {
    "bfloat16": lambda x: gguf.dequantize(gguf.quantize(x.astype(np.float32), _BF16), _BF16),
    "float16": lambda x: x.astype(np.float16).astype(np.float32),
}
_ROUNDED_PARTS = [
    ("positions", "frequencies", "angles"),
    ("angles",),
    ("frequencies",),
    ("positions",),
    ("positions", "frequencies"),
    ("positions", "angles"),
    ("frequencies", "angles"),
]


def usual_faults(symptom: Symptom) -> Iterator[Fault]:
    graph = symptom.model.graph
    groups = [frozenset(group) for group in ("qk", "q", "k") if symptom.roles.issuperset(group)]
    biased = any(f"{step.tap}.bias" in step.weights for step in symptom.steps if step.role in ("q", "k"))
    for group, order in product(groups, _orders(symptom)):
        for part in ("rows", "matrix", "bias") if biased else ("rows",):
            yield _reordered_rows(graph, group, order, part)
    if not (steps := symptom.steps_of(Rope)):
        return
    yield adjacent_pairing()
    if symptom.roles & _OF_THE_INDEXER:
        claim = "The engine's indexer confuses turning neighbours together with turning the two halves of a head."
        yield replace(adjacent_pairing(), claim=claim, roles=_OF_THE_INDEXER)
    for order in (_gathered, _dealt):
        yield _reordered_for_rope(order, restored=True)
        yield _reordered_for_rope(order, restored=False)
    for inverse in (True, False):
        yield _reordered_for_rope(partial(_dealt_where_rotated, inverse), restored=False)
    for role in dict.fromkeys(step.role for step in steps):
        yield from (shifted_positions(role, offset) for offset in _likely_offsets(symptom))
    if symptom.position > 1:
        claim, chunk = "The engine's positions start again after every {} tokens.", symptom.position
        yield Fault("position_offset", claim, at_other_positions(lambda positions: positions % chunk), chunk)
    yield from (_narrow_angles(type_name, parts) for type_name in _NARROW for parts in _ROUNDED_PARTS)
    yield from frequency_faults(graph)


def _to_neighbours(width: int, size: int) -> Array | None:
    """Interleaves the two halves of each run of `size` elements, as GGUF's llama architecture stores them."""
    return None if size % 2 or width % size else np.arange(width).reshape(-1, 2, size // 2).swapaxes(1, 2).ravel()


def _dealt(op: Rope, width: int, heads: int) -> Array | None:
    return _to_neighbours(width, op.head_size)


def _gathered(op: Rope, width: int, heads: int) -> Array | None:
    order = _dealt(op, width, heads)
    return None if order is None else np.argsort(order)


def _dealt_where_rotated(inverse: bool, op: Rope, width: int, heads: int) -> Array:
    """Elements that are not rotated stay in place."""
    columns, order = np.arange(width).reshape(-1, op.head_size), np.arange(op.size).reshape(2, -1).T.ravel()
    columns[:, : op.size] = columns[:, np.argsort(order) if inverse else order]
    return columns.ravel()


def _miscounted(op: Rope, width: int, heads: int) -> Array | None:
    """Permutes the rows as if K had as many heads as Q."""
    return None if width % heads else _to_neighbours(width, width // heads)


def _miscounted_then_gathered(op: Rope, width: int, heads: int) -> Array | None:
    wrong, back = _miscounted(op, width, heads), _gathered(op, width, heads)
    return None if wrong is None or back is None else wrong[back]


def _orders(symptom: Symptom) -> Iterator[Order]:
    yield from (_dealt, _gathered, _miscounted, _miscounted_then_gathered)
    if symptom.step.role in ("q", "k") and (found := symptom.column_order()) is not None:
        yield lambda op, width, heads: found if width == len(found) else None


def _reordered_rows(graph: Graph, roles: frozenset[str], order_of: Order, part: str) -> Fault:
    """Reorders whole "rows", or only the "matrix" or the "bias"."""

    def change(step: Step, *_: object) -> Change | None:
        rotated = tap_name(layer_of(step.tap), "q_rope")
        if rotated not in graph or not isinstance(op := graph[rotated].op, Rope):
            return None
        order = order_of(op, graph.widths[step.tap], graph.widths[rotated] // op.head_size)

        def reorder(call: NumpyCall, value: Array) -> Array:
            bias = np.zeros_like(value[0]) + call.weights.bias_of(step.tap)
            kept = {"rows": 0, "matrix": bias, "bias": value - bias}[part]
            return np.asarray((value - kept)[:, order] + kept)

        return None if order is None else Change(rework=reorder)

    claim = f"The engine has the {part} of Q or K in another order, so RoPE pairs the wrong ones."
    return Fault("rope_pairing", claim, change, roles=roles)


def at_other_positions(move: Callable[[Array], Array]) -> Callable[..., Change | None]:
    return recomputed(Rope, lambda op, call: rope(op, call.inputs[0], move(call.positions), call.positions[-1] + 1))


def adjacent_pairing() -> Fault:
    def rotate(op: Rope, call: NumpyCall) -> Array:
        return rope(replace(op, adjacent=not op.adjacent), call.inputs[0], call.positions, call.positions[-1] + 1)

    return Fault("rope_pairing", _CONFUSED, recomputed(Rope, rotate))


def _reordered_for_rope(order_of: Order, restored: bool) -> Fault:
    def rotate(op: Rope, call: NumpyCall) -> Array:
        x = call.inputs[0]
        order = order_of(op, x.shape[1], 1)
        order = np.arange(x.shape[1]) if order is None else order
        rotated = rope(op, x[:, order], call.positions, call.positions[-1] + 1)
        return rotated[:, np.argsort(order)] if restored else rotated

    return Fault("rope_pairing", _CONFUSED, recomputed(Rope, rotate))


def shifted_positions(role: str, offset: int) -> Fault:
    whose = {"q_rope": "Q's positions", "k_rope": "K's positions"}.get(role, f"The positions of {role}")
    claim, change = f"{whose} are off by {{}}.", at_other_positions(lambda positions: positions + offset)
    return Fault("position_offset", claim, change, offset, roles=frozenset({role}), shifts_positions=True)


def _narrow_angles(type_name: str, parts: tuple[str, ...]) -> Fault:
    def rounded(part: str, values: Array) -> Array:
        return _NARROW[type_name](values) if part in parts else values

    def rotate(op: Rope, call: NumpyCall) -> Array:
        frequencies = rounded("frequencies", rope_angles(np.ones(1), op.base, op.factors_for(call.positions[-1] + 1)))
        angles = rounded("angles", rounded("positions", (call.positions - op.lag)[None]).T * frequencies)
        return turned(op, call.inputs[0], angles) if op.applied else call.inputs[0]

    claim = f"The engine rounds RoPE's {' and '.join(parts)} to {type_name}."
    return Fault("rope_precision", claim, recomputed(Rope, rotate))


def _likely_offsets(symptom: Symptom) -> list[int]:
    offsets = [1, -1, 2, -2]
    if isinstance(op := symptom.step.op, Rope):
        heads = [each.reshape(-1, op.head_size) for each in (symptom.expected, symptom.actual)]
        expected, actual = (each[:, op.partners[0]] + 1j * each[:, op.partners[1]].astype(float) for each in heads)
        tried = np.arange(-64, _LARGEST_OFFSET + 1)
        turns = np.exp(-1j * rope_angles(tried, op.base, op.factors_for(symptom.positions[-1] + 1)))
        offsets.append(int(tried[np.nan_to_num((turns @ (expected.conj() * actual).sum(axis=0)).real).argmax()]))
    return [offset for offset in dict.fromkeys(offsets) if offset]
