"""Faults of single weights: transposed, exchanged, scaled or left out."""

from collections.abc import Iterator, Mapping
from itertools import combinations

import numpy as np

from logitproof.formats.stored import Array
from logitproof.graph.compression import SparseAttention
from logitproof.graph.graph import Graph
from logitproof.graph.numpy_ops import NumpyCall
from logitproof.graph.operators import Embed, HeadProduct, Lookup, Product, Routed, Softmax, Unembed
from logitproof.graph.scans import Decay, Scan
from logitproof.graph.step import Step
from logitproof.graph.taps import expert_of, layer_of, role_of, tap_name
from logitproof.graph.weights import Weights
from logitproof.verify.diagnosis.catalogue.symptom import Symptom
from logitproof.verify.judges.faults import Change, Fault


def usual_faults(symptom: Symptom) -> Iterator[Fault]:
    model, graph = symptom.model, symptom.model.graph
    if "logits" in symptom.roles and not model.settings.tied_head:
        yield ignored_head()
    if "embed" in symptom.roles and not model.settings.tied_head:
        yield _substituted("output_head", "The engine takes the output head for the embedding.", {"embed": "logits"})
    weighted = {step.role: step for step in symptom.steps if step.unbiased_weights}
    biased = frozenset(step.role for step in symptom.steps if step.weights != step.unbiased_weights) - {"routing"}
    # Engines often know only the biases that Qwen2 has.
    groups = [
        biased,
        biased - {"embed_norm"},
        biased - {"q", "k", "v"},
        *(frozenset({role}) for role in sorted(biased)),
    ]
    for group in filter(None, dict.fromkeys(groups)):
        yield Fault("tensor_missing", "The engine leaves out a bias.", without_bias, roles=group)
    for role, step in weighted.items():
        if isinstance(step.op, Product) and len(set(graph.weight_shapes[step.weights[0]])) == 1:
            yield transposed(role)
    for step in symptom.steps_of(HeadProduct):
        claim = f"The engine reads each head's matrix of {step.role} transposed."
        yield Fault("transposed", claim, _heads_transposed, roles=frozenset({step.role}))
    if sinks := frozenset(step.role for step in symptom.steps_of(Softmax, SparseAttention) if step.weights):
        yield Fault("tensor_missing", "The engine leaves out the attention sinks.", _without_weight, roles=sinks)
    blocks = [[step for step in graph.by_stage[layer] if step.unbiased_weights] for layer in symptom.layers]
    alike = (
        (first.role, second.role)
        for steps in blocks
        for first, second in combinations(steps, 2)
        if symptom.roles & {first.role, second.role} and _shapes(graph, first) == _shapes(graph, second)
    )
    yield from (_exchanged_roles(graph, *roles) for roles in dict.fromkeys(alike))
    for role, step in weighted.items():
        if not isinstance(step.op, Softmax | SparseAttention | Scan | Lookup):
            guesses = (1, graph.width**0.5, graph.width**-0.5) if isinstance(step.op, Embed) else (1, 0.5, 2)
            claim = f"The engine multiplies the weight of {role} by {{}}."
            yield Fault("tensor_scaled", claim, _scaled, guesses=guesses, roles=frozenset({role}))


def rare_faults(symptom: Symptom) -> Iterator[Fault]:
    model, ours = symptom.model, [name for step in symptom.steps for name in step.weights]
    lazy, others = model.weights.lazy, [name for name in model.stored_weights() if expert_of(name) is None]
    # The same role of another block is the likeliest partner.
    for same_role in (True, False):
        for first in (name for name in ours if name in others):
            for second in others:
                fresh = second not in ours or others.index(second) > others.index(first)
                fitting = (role_of(first) == role_of(second)) == same_role and lazy[first].shape == lazy[second].shape
                if fresh and fitting:
                    claim = "The engine exchanges {} and {}.".format(*sorted((first, second), key=model.graph.order_of))
                    yield _substituted("tensor_swapped", claim, {first: second, second: first})
    yield from (_scaled_expert(name) for name in ours if expert_of(name) is not None)


def _shapes(graph: Graph, step: Step) -> list[tuple[int, ...]]:
    return [graph.weight_shapes[name] for name in step.unbiased_weights]


def ignored_head() -> Fault:
    return _substituted("output_head", "The engine takes the embedding for the output head.", {"logits": "embed"})


def _substituted(cause: str, claim: str, partners: Mapping[str, str]) -> Fault:
    def change(step: Step, weights: Weights, _: float) -> Change | None:
        here = {name: weights.lazy[partners[name]] for name in partners if name in step.weights}
        return Change(weights=here) if here else None

    return Fault(cause, claim, change)


def _exchanged_roles(graph: Graph, first: str, second: str) -> Fault:
    def change(step: Step, weights: Weights, _: float) -> Change | None:
        other = tap_name(layer_of(step.tap), second if step.role == first else first)
        if other not in graph or _shapes(graph, graph[other]) != _shapes(graph, step):
            return None
        partners = zip(step.unbiased_weights, graph[other].unbiased_weights, strict=True)
        return Change(weights={ours: weights.lazy[theirs] for ours, theirs in partners})

    claim = f"The engine exchanges the weights of {first} and {second}."
    return Fault("tensor_swapped", claim, change, roles=frozenset({first, second}))


def transposed(role: str) -> Fault:
    def change(step: Step, weights: Weights, _: float) -> Change | None:
        square = [
            name for name in step.unbiased_weights if weights.lazy[name].shape == 2 * weights.lazy[name].shape[:1]
        ]
        return Change(weights={name: weights[name].T for name in square}) if square else None

    return Fault("transposed", f"The engine has the matrix of {role} transposed.", change, roles=frozenset({role}))


def _heads_transposed(step: Step, weights: Weights, _: float) -> Change | None:
    """Reads the step's matrices transposed. Latent attention stores its key matrices so, and not its value matrices."""
    turned = {name: weights[name].T.reshape(weights[name].shape) for name in step.weights}
    return Change(weights=turned) if isinstance(step.op, HeadProduct) else None


def _without_weight(step: Step, *_: object) -> Change:
    return Change(weights=dict.fromkeys(step.weights))


def without_bias(step: Step, *_: object) -> Change | None:
    biases = [name for name in step.weights if name.endswith(".bias")]
    return Change(weights=dict.fromkeys(biases)) if biases else None


def _scaled(step: Step, weights: Weights, factor: float) -> Change | None:
    def scale(call: NumpyCall, value: Array) -> Array:
        if isinstance(op := call.step.op, Unembed) and op.cap:
            return np.asarray(op.cap * np.tanh(factor * np.arctanh(value.astype(np.float64) / op.cap)), value.dtype)
        bias = 0 if isinstance(op, Decay) else call.weights.bias_of(step.tap)
        return (value - bias) * factor + bias

    if isinstance(step.op, Routed) and step.weights != step.unbiased_weights:
        return Change(weights={name: weights[name] * factor for name in step.unbiased_weights})
    return Change(rework=scale) if step.unbiased_weights else None


def _scaled_expert(name: str) -> Fault:
    def change(step: Step, weights: Weights, factor: float) -> Change | None:
        return Change(weights={name: weights[name] * factor}) if name in step.weights else None

    return Fault("tensor_scaled", f"The engine multiplies {name} by {{}}.", change, guesses=(1,))
