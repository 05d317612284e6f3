"""Faults of the mask, the window and the KV cache."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from logitproof.formats.stored import Array
from logitproof.formats.thresholds import threshold
from logitproof.graph.graph import Graph
from logitproof.graph.numpy_ops import NumpyCall
from logitproof.graph.operators import Cache, Product, Scores
from logitproof.graph.step import Step
from logitproof.graph.taps import layer_of, role_of, tap_name
from logitproof.graph.weights import Weights
from logitproof.verify.diagnosis.catalogue.symptom import Symptom
from logitproof.verify.judges.faults import Change, Fault, with_settings

FLOAT16_MAX = float(np.finfo(np.float16).max)

_SCORES, _CACHES = frozenset({"scores"}), frozenset({"cache_k", "cache_v"})


def usual_faults(symptom: Symptom) -> Iterator[Fault]:
    graph = symptom.model.graph
    if symptom.steps_of(Scores):
        yield no_mask()
        yield no_mask(keeps_window=True)
        yield _one_key_ahead(int(symptom.positions[0]))
        yield from (window(size, graph.window) for size in _likely_windows(symptom))
    if symptom.steps_of(Cache):
        yield (swap := swapped_cache_write(graph))
        for role, found, wanted in (("cache_v", "K", "V"), ("cache_k", "V", "K")):
            claim = f"The engine reads {found} from its cache where it should read {wanted}."
            yield replace(swap, claim=claim, roles=frozenset({role}))
    if symptom.roles & {"k", "v"}:
        yield Fault("kv_swap", "The engine takes K for V and V for K.", _swapped_projections, roles=frozenset("kv"))
    products = [step for step in graph.steps if isinstance(step.op, Product)]
    made, read = frozenset(step.role for step in products), frozenset(role_of(step.inputs[0]) for step in products)
    for roles in (_CACHES, _SCORES, made, read, None):
        if roles is None or roles & symptom.roles:
            claim = "The engine holds values in float16, and cuts them off at 65,504."
            yield Fault("overflow", claim, _saturated, roles=roles)


def rare_faults(symptom: Symptom) -> Iterator[Fault]:
    if symptom.steps_of(Scores) and (usual := symptom.model.graph.window) and symptom.position >= usual:
        yield from (window(size, usual) for size in range(usual + 2, usual + 24))


def no_mask(keeps_window: bool = False) -> Fault:
    def change(step: Step, *_: object) -> Change | None:
        return with_settings(step, causal=False, **({} if keeps_window else {"window": None, "selected": None}))

    return Fault("causal_mask", "The engine lets a token see later ones.", change, roles=_SCORES, reads_ahead=True)


def _one_key_ahead(first: int) -> Fault:
    def mask(call: NumpyCall, scores: Array) -> Array:
        return np.where(np.arange(scores.shape[2]) + first <= call.positions[:, None] + 1, scores, -np.inf)

    def change(step: Step, *_: object) -> Change:
        return replace(with_settings(step, causal=False) or Change(), rework=mask)

    return Fault("causal_mask", "The engine lets a token see the next one.", change, roles=_SCORES, reads_ahead=True)


def window(size: int | None, usual: int | None) -> Fault:
    """Returns the fault of another window. If only some blocks have the `usual` one, it changes only those."""

    def change(step: Step, *_: object) -> Change | None:
        assert isinstance(step.op, Scores)
        return None if usual and size != usual and not step.op.window else with_settings(step, window=size)

    claim = f"The engine's window is {size} keys." if size else "The engine has no sliding window."
    return Fault("sliding_window", claim, change, roles=_SCORES)


def _likely_windows(symptom: Symptom) -> list[int | None]:
    """Returns the windows worth trying. One that is too short first shows at its own length."""
    size, op = symptom.model.graph.window, symptom.step.op
    sizes = [*((None, size + 1, size - 1, size, 2 * size) if size else ()), symptom.position]
    if op.per_head:
        last = symptom.actual[:, -1]
        is_visible = last > (threshold("steps.masked_below") if isinstance(op, Scores) else 0)
        sizes.append(int(is_visible.any(axis=0).sum()))
    return [size for size in dict.fromkeys(sizes) if size != 0]


def swapped_cache_write(graph: Graph) -> Fault:
    def change(step: Step, *_: object) -> Change | None:
        other = tap_name(layer_of(step.tap), min(_CACHES - {step.role}))
        fits = graph.widths.get(other) == graph.widths[step.tap]
        return Change(replace(step, inputs=graph[other].inputs)) if fits else None

    return Fault("kv_swap", "The engine writes K to V's cache and V to K's.", change, roles=_CACHES)


def _swapped_projections(step: Step, weights: Weights, _: float) -> Change | None:
    other = tap_name(layer_of(step.tap), "v" if step.role == "k" else "k")
    partners = {name: name.replace(step.tap, other) for name in step.weights}
    exchanged = {ours: weights.lazy[theirs] for ours, theirs in partners.items() if theirs in weights}
    return Change(weights=exchanged) if exchanged else None


def _saturated(*_: object) -> Change:
    return Change(rework=lambda _, value: np.where(np.isfinite(value), value.clip(-FLOAT16_MAX, FLOAT16_MAX), value))
