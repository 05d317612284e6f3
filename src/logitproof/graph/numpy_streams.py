"""The NumPy reference's arithmetic for a residual with several streams."""

import numpy as np

from logitproof.formats.stored import Array
from logitproof.graph.runner import Call, Table
from logitproof.graph.streams import ReadGatedStreams, ReadStreams, StreamMix, WriteGatedStreams, WriteStreams
from logitproof.graph.weights import Weights


def stream_mix(op: StreamMix, call: Call[Weights], x: Array) -> Array:
    count, scales = op.streams, call.weights[f"{call.step.tap}.scale"]
    logits = x * np.repeat(scales, [count, count, count**2][: len(scales)]) + call.weights[call.step.tap]
    reading, writing, flows = np.hsplit(logits, [count, 2 * count])
    reading = 1 / (1 + np.exp(-reading)) + op.epsilon
    if not flows.size:
        return np.asarray(reading)
    flows = flows.reshape(len(x), count, count)
    flows = np.exp(flows - flows.max(axis=2, keepdims=True))
    flows = flows / flows.sum(axis=2, keepdims=True) + op.epsilon
    for axis in ((2, 1) * op.iterations)[1:]:
        flows = flows / (flows.sum(axis=axis, keepdims=True) + op.epsilon)
    return np.hstack([reading, 2 / (1 + np.exp(-writing)), flows.reshape(len(x), -1)])


def read_streams(op: ReadStreams, call: Call[Weights], streams: Array, shares: Array) -> Array:
    return np.asarray((shares[:, : op.streams, None] * streams.reshape(len(streams), op.streams, -1)).sum(axis=1))


def write_streams(op: WriteStreams, call: Call[Weights], streams: Array, output: Array, shares: Array) -> Array:
    _, writing, flows = np.hsplit(shares, [op.streams, 2 * op.streams])
    into_each = flows.reshape(-1, op.streams, op.streams).swapaxes(1, 2)
    mixed = into_each @ streams.reshape(len(streams), op.streams, -1) + writing[:, :, None] * output[:, None]
    return np.reshape(mixed, streams.shape)


def read_gated_streams(op: ReadGatedStreams, call: Call[Weights], streams: Array, logits: Array) -> Array:
    return np.asarray((streams / (1 + np.exp(-logits))).reshape(len(streams), op.streams, -1).mean(axis=1))


def write_gated_streams(
    op: WriteGatedStreams, call: Call[Weights], streams: Array, output: Array, logits: Array
) -> Array:
    shares = 2 / (1 + np.exp(-logits / op.streams))
    return np.asarray(streams + (shares[:, :, None] * output[:, None]).reshape(streams.shape))


TABLE: Table = {
    StreamMix: stream_mix,
    ReadStreams: read_streams,
    WriteStreams: write_streams,
    ReadGatedStreams: read_gated_streams,
    WriteGatedStreams: write_gated_streams,
}
