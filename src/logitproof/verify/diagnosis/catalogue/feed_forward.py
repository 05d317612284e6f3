"""Faults of the activation, the router and the order of the experts."""

from collections.abc import Iterator, Sequence
from itertools import combinations, product
from typing import get_args

import numpy as np

from logitproof.families.decoder.settings import Activation, Gating
from logitproof.graph.taps import role_of, tap_name
from logitproof.model.model import Model
from logitproof.verify.diagnosis.catalogue.symptom import Symptom
from logitproof.verify.diagnosis.faults import Change, Fault, respecifying

_NAMES = {"silu": "SiLU", "gelu_tanh": "GELU in its tanh form", "gelu_erf": "GELU in its erf form"}
_EXPERT_ROLES = ("gate", "up", "ffn_out")


def usual_faults(symptom: Symptom) -> Iterator[Fault]:
    spec, roles = symptom.model.spec, symptom.roles
    if "act" in roles:
        for kind in get_args(Activation):
            if kind != spec.activation:
                yield respecifying("activation", f"Its activation is {_NAMES[kind]}.", activation=kind)
    if "routing" in roles:
        for gating, normalized in product(get_args(Gating), (True, False)):
            if (gating, normalized) != (spec.gating, spec.routing_normalized):
                claim = f"It takes the experts' shares from a {gating}, {'' if normalized else 'not '}normalized."
                yield respecifying("router", claim, gating=gating, routing_normalized=normalized)
        for used in sorted({1, spec.experts_used - 1, spec.experts_used + 1, spec.experts} - {spec.experts_used}):
            if 0 < used <= spec.experts and "act" in roles:
                yield respecifying("router", f"It uses {used} experts for each token.", experts_used=used)
    if spec.experts and roles.intersection(_EXPERT_ROLES):
        as_text = sorted(range(spec.experts), key=str)
        yield _reordered(as_text, "It has the experts in the order of their names as text: 0, 1, 10, 11, 2.")
        experts = np.arange(spec.experts)
        for order in (np.argsort(as_text), experts[::-1], np.roll(experts, 1), np.roll(experts, -1)):
            yield _reordered(order.tolist(), "It has the experts in another order.")
    if role_of(symptom.tap) == "router" and (found := symptom.column_order()) is not None:
        change = Change(edits={"router": lambda value, _: value[:, found]})
        yield Fault("expert_order", "It has the router's rows in another order.", lambda *_: change)


def rare_faults(symptom: Symptom) -> Iterator[Fault]:
    experts = symptom.model.spec.experts if symptom.roles.intersection(_EXPERT_ROLES) else 0
    for first, second in combinations(range(min(experts, 16)), 2):
        order = [{first: second, second: first}.get(expert, expert) for expert in range(experts)]
        yield _reordered(order, f"It exchanges experts {first} and {second}.")


def _reordered(order: Sequence[int], claim: str) -> Fault:
    def change(model: Model, stage: int, _: float) -> Change | None:
        moves = [
            (tap_name(stage, f"{role}.{place}"), tap_name(stage, f"{role}.{expert}"))
            for role, (place, expert) in product(_EXPERT_ROLES, enumerate(order))
            if place != expert
        ]
        weights = {place: model.weights.lazy[expert] for place, expert in moves if place in model.weights}
        return Change(weights=weights) if weights else None

    return Fault("expert_order", claim, change)
