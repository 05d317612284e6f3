"""The operators of a residual that has several streams, side by side (hyper-connections)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from logitproof.graph.step import Mistake, Op, Shape, setting


@dataclass(frozen=True, kw_only=True)
class StreamMix(Op):
    """Turns logits into three sets of shares: for reading the streams, for writing them, and for mixing them.

    Its weights are the logits' bias and, in `.scale`, a factor for each set. The output head has only the first set.
    """

    is_compound = True

    streams: int = setting("gqa_mapping", "The number of residual streams")
    iterations: int = setting("tensor_scaled", "The number of Sinkhorn iterations", shared=True)
    """An iteration normalizes the mixing matrix's rows, and then its columns."""
    epsilon: float = setting("norm_epsilon", "The epsilon of the streams' shares")

    def mistakes(self) -> Iterator[Mistake]:
        yield Mistake(
            "tensor_scaled", "The engine normalizes the flows between the streams only once.", {"iterations": 1}
        )


@dataclass(frozen=True, kw_only=True)
class OnStreams(Op):
    streams: int = setting("gqa_mapping", "The number of residual streams")


class ReadStreams(OnStreams):
    """Takes the streams and their shares, and gives the weighted sum."""

    def width(self, inputs: Sequence[int], weights: Sequence[Shape]) -> int:
        return inputs[0] // self.streams


class WriteStreams(OnStreams):
    """Takes the streams, a sublayer's output and the shares, and gives the new streams."""


class ReadGatedStreams(ReadStreams):
    """Takes the normalized streams and a logit for each element. Gates by their sigmoid, and averages the streams."""


class WriteGatedStreams(WriteStreams):
    """Takes the streams, a sublayer's output and a logit for each stream.

    Each stream gains the output times `2 * sigmoid(logit / streams)`. The streams do not mix.
    """
