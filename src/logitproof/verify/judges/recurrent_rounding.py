"""The two ways in which honest engines round a recurrent layer by far more than one operation does.

ggml's softplus is log(1 + exp(x)), which loses the digits of a small result. And an engine that takes a chunk of tokens
at a time gets each decay as the difference of two running sums of logarithms, which may each be large.
"""

import numpy as np

from logitproof.formats.stored import Array
from logitproof.formats.thresholds import threshold
from logitproof.graph import numpy_scans
from logitproof.graph.numpy_ops import NumpyCall
from logitproof.graph.scans import Decay, DeltaRule, Scan, StateSpace
from logitproof.graph.step import Op
from logitproof.verify.judges.noise import FLOAT32_STEP, Noise


def is_recurrent(op: Op) -> bool:
    return isinstance(op, Decay | Scan)


def roughly(call: NumpyCall, noise: Noise) -> Array:
    """Returns the value of a recurrent step, with both kinds of error."""
    op, inputs = call.step.op, call.inputs
    if isinstance(op, DeltaRule):
        log_decay = _from_running_sums(inputs[1], int(threshold("noise.delta_rule_chunk")), noise)
        return numpy_scans.delta_rule(op, call, inputs[0], log_decay, inputs[2])[0]
    logits = inputs[-1] + call.weights.bias_of(call.step.tap)
    steps = np.where(logits > 20, logits, np.log(1 + np.exp(np.minimum(logits, 20))))
    log_decay = np.asarray(call.weights[call.step.tap] * steps)
    if not isinstance(op, StateSpace):
        return log_decay
    log_decay = _from_running_sums(log_decay, int(threshold("noise.state_space_chunk")), noise)
    return numpy_scans.stepped_state_space(op, call, inputs[0], steps, log_decay)[0]


def _from_running_sums(log_decay: Array, chunk: int, noise: Noise) -> Array:
    sums = np.concatenate([each.cumsum(axis=0) for each in np.split(log_decay, range(chunk, len(log_decay), chunk))])
    return noise.of_size(log_decay, np.abs(sums) * FLOAT32_STEP)
