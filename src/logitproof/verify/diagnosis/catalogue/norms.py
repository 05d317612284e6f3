"""Faults of RMSNorm."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from logitproof.formats.stored import Array
from logitproof.graph import numpy_ops as op
from logitproof.model.model import Model
from logitproof.verify.diagnosis.catalogue.attention import FLOAT16_MAX
from logitproof.verify.diagnosis.catalogue.symptom import Symptom
from logitproof.verify.diagnosis.faults import Change, Edit, Fault

Normalize = Callable[[Array, Array, float, float], Array]
"""Takes the rows, the gain, the model's epsilon and the fault's value."""

_EPSILONS = (1e-12, 1e-8, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2)
_HEAD_NORMS = frozenset({"q_norm", "k_norm"})


def usual_faults(symptom: Symptom) -> Iterator[Fault]:
    roles = frozenset(symptom.model.spec.norms) & symptom.roles
    # Engines tend to share one routine among the norms of the stream, and may have another for the heads.
    groups = [
        roles,
        roles - _HEAD_NORMS,
        roles & _HEAD_NORMS,
        roles - {"final_norm"},
        *({role} for role in sorted(roles)),
    ]
    for group in filter(None, dict.fromkeys(map(frozenset, groups))):
        yield replace(changed_epsilon(group, 0), guesses=(symptom.model.spec.norm_epsilon or 1e-7, *_EPSILONS))
        yield _fault(
            "norm_offset", "It adds 1 to a norm's gain.", group, lambda x, gain, eps, _: op.rms_norm(x, gain + 1, eps)
        )
        yield _fault(
            "norm_offset", "It takes 1 off a norm's gain.", group, lambda x, gain, eps, _: op.rms_norm(x, gain - 1, eps)
        )
        yield _fault("tensor_missing", "It leaves out a norm.", group, lambda x, *_: x)
        yield _fault(
            "tensor_missing",
            "It leaves out a norm's gain.",
            group,
            lambda x, gain, eps, _: op.rms_norm(x, gain * 0 + 1, eps),
        )
    if roles:
        yield _fault("norm_epsilon", "It adds epsilon outside the square root.", roles, _epsilon_outside)
        yield _fault("overflow", "It squares a norm's input in float16, which overflows.", roles, _narrow_square)


def changed_epsilon(roles: frozenset[str], epsilon: float) -> Fault:
    fault = _fault("norm_epsilon", "Its epsilon is {}.", roles, lambda x, gain, _, value: op.rms_norm(x, gain, value))
    return replace(fault, value=epsilon)


def _epsilon_outside(x: Array, gain: Array, epsilon: float, _: float) -> Array:
    return np.asarray(x / (np.sqrt(np.mean(x * x, axis=-1, keepdims=True)) + epsilon) * gain)


def _narrow_square(x: Array, gain: Array, epsilon: float, _: float) -> Array:
    return np.where((x * x > FLOAT16_MAX).any(axis=-1, keepdims=True), 0, op.rms_norm(x, gain, epsilon))


def _fault(cause: str, claim: str, roles: frozenset[str], normalize: Normalize) -> Fault:
    def change(model: Model, stage: int, value: float) -> Change | None:
        spec = model.spec

        def edit(role: str) -> Edit:
            def normalize_anew(result: Array, seen: Mapping[str, Array]) -> Array:
                gain = model.weights[spec.tap_in(stage, role)]
                rows = seen[spec.norms[role]].reshape(-1, len(gain))
                return normalize(rows, gain, spec.norm_epsilon, value).reshape(result.shape)

            return normalize_anew

        present = [role for role in roles if spec.tap_in(stage, role) in model.weights]
        return Change(edits={role: edit(role) for role in present}) if present else None

    return Fault(cause, claim, change, part=" ".join(sorted(roles)))
