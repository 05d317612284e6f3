"""Faults that leave zeros: a weight that was never loaded, or rows that a kernel does not write."""

from collections.abc import Iterator

import numpy as np

from logitproof.formats.stored import Array
from logitproof.graph.numpy_ops import NumpyCall
from logitproof.graph.operators import Embed, Norm, Product
from logitproof.graph.rope import Rope
from logitproof.verify.diagnosis.catalogue.symptom import Symptom
from logitproof.verify.judges.faults import Change, Fault


def usual_faults(symptom: Symptom) -> Iterator[Fault]:
    """Zeros pass through later steps, so the last step that would explain them comes first."""
    steps = [step for step in symptom.steps_of(Embed, Norm, Product, Rope) if not step.op.copies]
    first_wrong = int(symptom.positions[symptom.position])
    for role, step in {step.role: step for step in reversed(steps)}.items():
        roles = frozenset({role})
        if step.weights:
            claim = f"The engine's weight for {role} is all zeros, as if it had never been loaded."
            yield Fault("zeroed", claim, lambda *_: Change(rework=_only_the_bias), roles=roles)
        if symptom.position or not step.weights:
            claim = f"The engine leaves the rows of {role} zero from position {{}} on."
            yield Fault("zeroed", claim, _unwritten, first_wrong, roles=roles)


def _only_the_bias(call: NumpyCall, value: Array) -> Array:
    return np.zeros_like(value) + call.weights.bias_of(call.step.tap)


def _unwritten(_step: object, _weights: object, first: float) -> Change:
    return Change(rework=lambda call, value: np.where(call.positions[:, None] >= first, 0, value))
