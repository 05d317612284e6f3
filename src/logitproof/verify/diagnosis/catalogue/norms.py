"""Faults of a norm."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from logitproof.formats.stored import Array
from logitproof.graph.numpy_ops import Normalize, norm, rms_norm
from logitproof.graph.operators import Add, Norm
from logitproof.graph.step import Step
from logitproof.verify.diagnosis.catalogue.attention import FLOAT16_MAX
from logitproof.verify.diagnosis.catalogue.symptom import Symptom
from logitproof.verify.judges.faults import Change, Fault, recomputed, with_settings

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
    added = frozenset(x.role for x in steps if all(isinstance(reader.op, Add) for reader in graph.readers[x.tap]))
    groups = [
        roles,
        roles - of_heads,
        of_heads,
        shifted,
        added,
        roles & _OF_THE_STREAM,
        roles - {"final_norm"},
        *(frozenset({role}) for role in sorted(roles)),
    ]
    for group in filter(None, dict.fromkeys(groups)):
        fault = partial(Fault, roles=group)
        yield replace(changed_epsilon(group, 0), guesses=(*epsilons, *_EPSILONS))
        yield fault("norm_offset", "The engine adds 1 to a norm's gain.", _with_gain(lambda gain: gain + 1))
        yield fault("norm_offset", "The engine takes 1 off a norm's gain.", _with_gain(lambda gain: gain - 1))
        yield fault("tensor_missing", "The engine leaves out a norm.", recomputed(Norm, lambda _, call: call.inputs[0]))
        yield fault("tensor_missing", "The engine leaves out a norm's gain.", _with_gain(np.ones_like))
    if roles:
        fault = partial(Fault, roles=roles)
        yield fault("norm_epsilon", "The engine adds epsilon outside the square root.", _computed_by(_epsilon_outside))
        yield fault(
            "overflow", "The engine squares a norm's input in float16, which overflows.", _computed_by(_narrow_square)
        )


def changed_epsilon(roles: frozenset[str] | None, epsilon: float) -> Fault:
    def change(step: Step, _: object, value: float) -> Change | None:
        return with_settings(step, epsilon=value) if isinstance(step.op, Norm) else None

    return Fault("norm_epsilon", "The engine's epsilon is {}.", change, epsilon, roles=roles)


def _computed_by(normalize: Normalize) -> Callable[..., Change | None]:
    return recomputed(Norm, lambda op, call: norm(op, call, call.inputs[0], normalize))


def _with_gain(alter: Callable[[Array], Array]) -> Callable[..., Change | None]:
    return _computed_by(lambda x, gain, epsilon: rms_norm(x, alter(gain), epsilon))


def _epsilon_outside(x: Array, gain: Array, epsilon: float) -> Array:
    return np.asarray(x / (np.sqrt(np.mean(x * x, axis=-1, keepdims=True)) + epsilon) * gain)


def _narrow_square(x: Array, gain: Array, epsilon: float) -> Array:
    return np.where((x * x > FLOAT16_MAX).any(axis=-1, keepdims=True), 0, rms_norm(x, gain, epsilon))
