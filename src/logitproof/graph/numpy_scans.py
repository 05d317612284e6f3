"""The recurrent operators of the NumPy reference, one token at a time."""

import numpy as np

from logitproof.formats.stored import Array
from logitproof.graph.runner import Call, Table
from logitproof.graph.scans import Decay, DeltaRule, Scan, StateSpace
from logitproof.graph.weights import Weights


def decay(op: Decay, call: Call[Weights], x: Array) -> Array:
    return np.asarray(call.weights[call.step.tap] * _time_steps(call, x))


def _time_steps(call: Call[Weights], x: Array) -> Array:
    return np.asarray(np.logaddexp(x + call.weights.bias_of(call.step.tap), 0))


def delta_rule(op: DeltaRule, call: Call[Weights], x: Array, log_decay: Array, strength: Array) -> tuple[Array, Array]:
    queries, keys, values = np.hsplit(x, [op.key_width, 2 * op.key_width])
    queries, keys = (_unit(_by_value_head(op, each), op.epsilon) for each in (queries, keys))
    values, strength = values.reshape(len(x), -1, op.value_size), 1 / (1 + np.exp(-strength))
    state, outputs = _state(op, call, x), np.empty_like(values)
    for token, (query, key) in enumerate(zip(queries, keys, strict=True)):
        state *= np.exp(log_decay[token])[:, None, None]
        change = strength[token, :, None] * (values[token] - _read(state, key))
        state += key[:, :, None] * change[:, None]
        outputs[token] = _read(state, query * op.scale)
    return outputs.reshape(len(x), -1), state


def state_space(op: StateSpace, call: Call[Weights], x: Array, step_logit: Array) -> tuple[Array, Array]:
    steps = _time_steps(call, step_logit)
    return stepped_state_space(op, call, x, steps, call.weights[call.step.tap] * steps)


def stepped_state_space(
    op: StateSpace, call: Call[Weights], x: Array, steps: Array, log_decay: Array
) -> tuple[Array, Array]:
    tap, (values, keys, queries) = call.step.tap, np.hsplit(x, [op.value_width, op.value_width + op.key_width])
    values = values.reshape(len(x), -1, op.value_size)
    state, outputs = _state(op, call, x), values * call.weights[f"{tap}.skip"][:, None]
    for token, (query, key) in enumerate(zip(_by_value_head(op, queries), _by_value_head(op, keys), strict=True)):
        state *= np.exp(log_decay[token])[:, None, None]
        state += key[:, :, None] * (steps[token, :, None] * values[token])[:, None]
        outputs[token] += _read(state, query)
    return outputs.reshape(len(x), -1), state


def _state(op: Scan, call: Call[Weights], x: Array) -> Array:
    """Returns the state to start from, as `[heads, key size, value size]`."""
    return np.zeros((len(op.key_heads), op.key_size, op.value_size), x.dtype) if call.state is None else call.state


def _read(state: Array, keys: Array) -> Array:
    return np.asarray((keys[:, None] @ state)[:, 0])


def _by_value_head(op: Scan, x: Array) -> Array:
    return x.reshape(len(x), -1, op.key_size)[:, list(op.key_heads)]


def _unit(x: Array, epsilon: float) -> Array:
    return np.asarray(x / np.sqrt((x * x).sum(axis=-1, keepdims=True) + epsilon))


TABLE: Table = {Decay: decay, DeltaRule: delta_rule, StateSpace: state_space}
