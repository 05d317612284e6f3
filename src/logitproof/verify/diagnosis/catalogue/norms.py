"""Faults of a norm."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from logitproof.formats.stored import Array
from logitproof.graph.numpy_ops import Normalize, NumpyCall, norm, rms_norm
from logitproof.graph.operators import Norm
from logitproof.graph.step import Step
from logitproof.verify.diagnosis.catalogue.attention import FLOAT16_MAX
from logitproof.verify.diagnosis.catalogue.symptom import Symptom
from logitproof.verify.judges.faults import Change, Fault, with_settings

_OF_THE_STREAM = {"attn_norm", "ffn_norm", "final_norm"}
_EPSILONS = (1e-12, 1e-8, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2)


def usual_faults(symptom: Symptom) -> Iterator[Fault]:
    graph, steps = symptom.model.graph, symptom.steps_of(Norm)
    roles = frozenset(step.role for step in steps)
    of_heads = frozenset(step.role for step in steps if graph.weight_shapes.get(step.tap) != (graph.widths[step.tap],))
    epsilons = [step.op.epsilon or 1e-7 for step in steps if isinstance(step.op, Norm)]
    # Engines tend to share one routine among the norms of the stream, and may have another for the heads.
    # Gains that a checkpoint stores as they are used are not those to which a 1 is wrongly added.
    shifted = frozenset(step.role for step in steps if step.weights) - {"scan_norm", "router_norm"}
    groups = [
        roles,
        roles - of_heads,
        of_heads,
        shifted,
        roles & _OF_THE_STREAM,
        roles - {"final_norm"},
        *(frozenset({role}) for role in sorted(roles)),
    ]
    for group in filter(None, dict.fromkeys(groups)):
        yield replace(changed_epsilon(group, 0), guesses=(*epsilons, *_EPSILONS))
        yield _fault(
            "norm_offset", "The engine adds 1 to a norm's gain.", group, lambda x, gain, e: rms_norm(x, gain + 1, e)
        )
        yield _fault(
            "norm_offset", "The engine takes 1 off a norm's gain.", group, lambda x, gain, e: rms_norm(x, gain - 1, e)
        )
        yield Fault("tensor_missing", "The engine leaves out a norm.", _left_out, roles=group)
        yield _fault(
            "tensor_missing", "The engine leaves out a norm's gain.", group, lambda x, gain, e: rms_norm(x, gain**0, e)
        )
    if roles:
        yield _fault("norm_epsilon", "The engine adds epsilon outside the square root.", roles, _epsilon_outside)
        yield _fault(
            "overflow", "The engine squares a norm's input in float16, which overflows.", roles, _narrow_square
        )


def changed_epsilon(roles: frozenset[str] | None, epsilon: float) -> Fault:
    def change(step: Step, _: object, value: float) -> Change | None:
        return with_settings(step, epsilon=value) if isinstance(step.op, Norm) else None

    return Fault("norm_epsilon", "The engine's epsilon is {}.", change, epsilon, roles=roles)


def _left_out(step: Step, *_: object) -> Change | None:
    return Change(rework=lambda call, _: call.inputs[0]) if isinstance(step.op, Norm) else None


def _epsilon_outside(x: Array, gain: Array, epsilon: float) -> Array:
    return np.asarray(x / (np.sqrt(np.mean(x * x, axis=-1, keepdims=True)) + epsilon) * gain)


def _narrow_square(x: Array, gain: Array, epsilon: float) -> Array:
    return np.where((x * x > FLOAT16_MAX).any(axis=-1, keepdims=True), 0, rms_norm(x, gain, epsilon))


def _fault(cause: str, claim: str, roles: frozenset[str], normalize: Normalize) -> Fault:
    def rework(call: NumpyCall, value: Array) -> Array:
        assert isinstance(call.step.op, Norm)
        return norm(call.step.op, call, call.inputs[0], normalize)

    return Fault(
        cause, claim, lambda step, *_: Change(rework=rework) if isinstance(step.op, Norm) else None, roles=roles
    )
