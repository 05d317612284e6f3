"""Faults in the order of the experts, and in a router's bias."""

from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np

from logitproof.formats.stored import Array
from logitproof.graph.numpy_ops import NumpyCall, gates, largest, shares
from logitproof.graph.operators import ExpertProduct, ExpertSum, Route
from logitproof.graph.step import Step
from logitproof.graph.weights import Weights
from logitproof.verify.diagnosis.catalogue.symptom import Symptom
from logitproof.verify.diagnosis.catalogue.tensors import without_bias
from logitproof.verify.judges.faults import Change, Fault, Rework

_ROUTING = frozenset({"routing"})


def usual_faults(symptom: Symptom) -> Iterator[Fault]:
    if count := _suspected_experts(symptom):
        as_text, experts = sorted(range(count), key=str), np.arange(count)
        yield _reordered(as_text, "The engine has the experts in the order of their names as text: 0, 1, 10, 11, 2.")
        for order in (np.argsort(as_text), experts[::-1], np.roll(experts, 1), np.roll(experts, -1)):
            yield _reordered(order.tolist(), "The engine has the experts in another order.")
    if any(step.weights for step in symptom.steps_of(Route)):
        yield Fault("router", "The engine chooses the experts without the router's bias.", without_bias, roles=_ROUTING)
        claim = "The engine adds the router's bias to the experts' shares, and not only to the scores that choose them."
        biased = Change(rework=_biased_shares)
        yield Fault("router", claim, lambda step, *_: biased if step.weights else None, roles=_ROUTING)
    is_router = any(isinstance(step.op, Route) for step in symptom.model.graph.readers[symptom.step.tap])
    if is_router and (found := symptom.column_order()) is not None:
        claim, change = "The engine has the router's rows in another order.", Change(rework=lambda _, x: x[:, found])
        yield Fault("expert_order", claim, lambda *_: change, roles=frozenset({symptom.step.role}))


def rare_faults(symptom: Symptom) -> Iterator[Fault]:
    count = _suspected_experts(symptom)
    for first, second in combinations(range(min(count, 16)), 2):
        order = [{first: second, second: first}.get(expert, expert) for expert in range(count)]
        yield _reordered(order, f"The engine exchanges experts {first} and {second}.")


def same_choices() -> tuple[Fault, Fault]:
    """Returns a fault that only notes each router's choice of experts, and one that makes the routers repeat it."""
    noted: dict[str, Array] = {}

    def note(call: NumpyCall, routing: Array) -> Array:
        noted[call.step.tap] = routing
        return routing

    def repeat(call: NumpyCall, _: Array) -> Array:
        op = call.step.op
        assert isinstance(op, Route)
        return shares(op, call.inputs[0], largest(noted[call.step.tap], op.used))

    def at_routers(rework: Rework) -> Fault:
        # A second input names the experts outright, which leaves no choice.
        return Fault("router", "", lambda x, *_: Change(rework=rework) if len(x.inputs) == 1 else None, roles=_ROUTING)

    return at_routers(note), at_routers(repeat)


def _biased_shares(call: NumpyCall, routing: Array) -> Array:
    op, logits = call.step.op, call.inputs[0]
    assert isinstance(op, Route)
    biased = np.where(routing != 0, gates(op, logits) + call.weights.bias_of(call.step.tap), 0)
    return np.asarray(biased / (biased.sum(axis=1, keepdims=True) if op.normalized else 1) * op.scale)


def _suspected_experts(symptom: Symptom) -> int:
    return next((len(step.unbiased_weights) for step in symptom.steps_of(ExpertProduct, ExpertSum)), 0)


def _reordered(order: Sequence[int], claim: str) -> Fault:
    def change(step: Step, weights: Weights, _: float) -> Change | None:
        if not isinstance(step.op, ExpertProduct | ExpertSum) or list(order) == sorted(order):
            return None
        # Any biases follow the matrices, in the same order.
        partners = [step.weights[first + each] for first in range(0, len(step.weights), len(order)) for each in order]
        return Change(weights={ours: weights.lazy[theirs] for ours, theirs in zip(step.weights, partners, strict=True)})

    return Fault("expert_order", claim, change)
