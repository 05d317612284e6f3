"""The PyTorch reference's arithmetic for a residual with several streams."""

from typing import Any

import torch
from torch import Tensor

from logitproof.graph.runner import Call, Table
from logitproof.graph.streams import ReadGatedStreams, ReadStreams, StreamMix, WriteGatedStreams, WriteStreams


def stream_mix(op: StreamMix, call: Call[Any], x: Tensor) -> Tensor:
    bias, scales = (call.weights.values(call.step.tap + ending) for ending in ("", ".scale"))
    sizes = [op.streams, op.streams, op.streams**2][: len(scales)]
    reading, *others = map(torch.addcmul, bias.split(sizes), x.split(sizes, dim=-1), scales)
    if not others:
        return reading.sigmoid() + op.epsilon
    flows = others[1].unflatten(-1, (op.streams, -1)).softmax(dim=-1) + op.epsilon
    for iteration in range(op.iterations):
        flows = flows / flows.sum(dim=-1, keepdim=True).add(op.epsilon) if iteration else flows
        flows = flows / flows.sum(dim=-2, keepdim=True).add(op.epsilon)
    return torch.cat([reading.sigmoid() + op.epsilon, 2 * others[0].sigmoid(), flows.flatten(-2)], dim=-1)


def read_streams(op: ReadStreams, call: Call[Any], streams: Tensor, shares: Tensor) -> Tensor:
    return torch.einsum("...s,...sd->...d", shares[..., : op.streams], streams.unflatten(-1, (op.streams, -1)))


def write_streams(op: WriteStreams, call: Call[Any], streams: Tensor, output: Tensor, shares: Tensor) -> Tensor:
    # The output is one more source, whose row of shares comes before those of the streams.
    sources = torch.cat([output, streams], dim=-1).unflatten(-1, (op.streams + 1, -1))
    flows = shares[..., op.streams :].unflatten(-1, (op.streams + 1, -1))
    return torch.einsum("...st,...sd->...td", flows, sources).flatten(-2)


def read_gated_streams(op: ReadGatedStreams, call: Call[Any], streams: Tensor, logits: Tensor) -> Tensor:
    gates, values = (each.unflatten(-1, (op.streams, -1)) for each in (logits.sigmoid(), streams))
    return torch.linalg.vecdot(gates, values, dim=-2) / op.streams


def write_gated_streams(
    op: WriteGatedStreams, call: Call[Any], streams: Tensor, output: Tensor, logits: Tensor
) -> Tensor:
    shares = 1 + torch.tanh(logits / (2 * op.streams))
    return streams + torch.einsum("...s,...d->...sd", shares, output).flatten(-2)


TABLE: Table = {
    StreamMix: stream_mix,
    ReadStreams: read_streams,
    WriteStreams: write_streams,
    ReadGatedStreams: read_gated_streams,
    WriteGatedStreams: write_gated_streams,
}
