"""Faults of single weights: transposed, exchanged, scaled or left out."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import combinations

import numpy as np

from logitproof.formats.stored import Array
from logitproof.graph.taps import expert_of, layer_of, order_of, role_of, tap_name, tap_of
from logitproof.model.model import Model
from logitproof.verify.diagnosis.catalogue.symptom import Symptom
from logitproof.verify.diagnosis.faults import Change, Fault


def usual_faults(symptom: Symptom) -> Iterator[Fault]:
    model, spec = symptom.model, symptom.model.spec
    if not spec.tied_head:
        if "logits" in symptom.roles:
            yield ignored_head()
        if "embed" in symptom.roles:
            yield _substituted("output_head", "It takes the output head for the embedding.", {"embed": "logits"})
    shapes = {role_of(name): model.weights.lazy[name].shape for name in _weights(symptom) if not name.endswith(".bias")}
    biased = frozenset(role_of(name) for name in _weights(symptom) if name.endswith(".bias"))
    for group in filter(None, dict.fromkeys([biased, *(frozenset({role}) for role in sorted(biased))])):
        yield _without_biases(group)
    for role, shape in shapes.items():
        if role in spec.products and shape[0] == shape[1]:
            yield transposed(role)
    if symptom.layers:
        block = {
            role_of(name): weight.shape
            for name, weight in model.weights.lazy.items()
            if layer_of(name) == symptom.layers[0] and not name.endswith(".bias")
        }
        for first, second in combinations(block, 2):
            alike = block[first] == block[second] and spec.is_expert_role(first) == spec.is_expert_role(second)
            if alike and symptom.roles & {first, second}:
                yield _exchanged_roles(first, second)
    for role in shapes:
        guesses = (1, spec.width**0.5, spec.width**-0.5) if role == "embed" else (1, 0.5, 2)
        yield replace(_scaled(role), guesses=guesses)


def rare_faults(symptom: Symptom) -> Iterator[Fault]:
    lazy, ours = symptom.model.weights.lazy, _weights(symptom)
    others = [name for name in symptom.model.stored_weights() if expert_of(name) is None]
    # The same role of another block is the likeliest partner.
    for same_role in (True, False):
        for first in (name for name in ours if name in others):
            for second in others:
                fresh = second not in ours or others.index(second) > others.index(first)
                if (
                    fresh
                    and (role_of(first) == role_of(second)) == same_role
                    and lazy[first].shape == lazy[second].shape
                ):
                    claim = "It exchanges {} and {}.".format(*sorted((first, second), key=order_of))
                    yield _substituted("tensor_swapped", claim, {first: second, second: first})
    for name in ours:
        if expert_of(name) is not None:
            yield _scaled_expert(name)


def _weights(symptom: Symptom) -> list[str]:
    return [name for name in symptom.model.weights.lazy if tap_of(name) in symptom.steps]


def _names(model: Model, stage: int, role: str) -> list[str]:
    tap = model.spec.tap_in(stage, role)
    names = [f"{tap}.{expert}" for expert in range(model.spec.experts)] if model.spec.is_expert_role(role) else [tap]
    return [name for name in names if name in model.weights and model.spec.stage_of(tap) == stage]


def ignored_head() -> Fault:
    return _substituted("output_head", "It takes the embedding for the output head.", {"logits": "embed"})


def _substituted(cause: str, claim: str, partners: Mapping[str, str]) -> Fault:
    def change(model: Model, stage: int, _: float) -> Change | None:
        here = [name for name in partners if model.spec.stage_of(tap_of(name)) == stage]
        return Change(weights={name: model.weights.lazy[partners[name]] for name in here}) if here else None

    return Fault(cause, claim, change)


def _exchanged_roles(first: str, second: str) -> Fault:
    def change(model: Model, stage: int, _: float) -> Change | None:
        pairs = list(zip(_names(model, stage, first), _names(model, stage, second), strict=True))
        lazy = model.weights.lazy
        weights = {one: lazy[other] for pair in pairs for one, other in (pair, pair[::-1])}
        return Change(weights=weights) if weights else None

    return Fault("tensor_swapped", f"It exchanges the weights of {first} and {second}.", change)


def transposed(role: str) -> Fault:
    def change(model: Model, stage: int, _: float) -> Change | None:
        names = _names(model, stage, role)
        return Change(weights={name: model.weights[name].T for name in names}) if names else None

    return Fault("transposed", f"It has the matrix of {role} transposed.", change)


def _without_biases(roles: frozenset[str]) -> Fault:
    def change(model: Model, stage: int, _: float) -> Change | None:
        names = [name for role in roles if (name := tap_name(stage, f"{role}.bias")) in model.weights]
        return Change(weights=dict.fromkeys(names)) if names else None

    return Fault("tensor_missing", "It leaves out a bias.", change, part=" ".join(sorted(roles)))


def _scaled(role: str) -> Fault:
    def change(model: Model, stage: int, factor: float) -> Change | None:
        cap = model.spec.logit_cap

        def scale(value: Array, _: object) -> Array:
            if role == "logits" and cap:
                return np.asarray(cap * np.tanh(factor * np.arctanh(value.astype(np.float64) / cap)), value.dtype)
            bias = model.weights.bias_of(model.spec.tap_in(stage, role))
            return (value - bias) * factor + bias

        return Change(edits={role: scale}) if _names(model, stage, role) else None

    return Fault("tensor_scaled", f"It multiplies the weight of {role} by {{}}.", change)


def _scaled_expert(name: str) -> Fault:
    def change(model: Model, stage: int, factor: float) -> Change | None:
        return Change(weights={name: model.weights[name] * factor}) if layer_of(name) == stage else None

    return Fault("tensor_scaled", f"It multiplies {name} by {{}}.", change, guesses=(1,))
