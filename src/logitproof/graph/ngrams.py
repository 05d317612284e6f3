"""The operators of Qwen4-exp's n-gram embedding, which adds to one block what a table holds for the last few tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from logitproof.graph.step import Mistake, Op, Shape, setting
from logitproof.graph.streams import OnStreams


@dataclass(frozen=True, kw_only=True)
class NgramEmbed(Op):
    """Hashes the n-grams that end at each token, and concatenates one row of its table for each head.

    An n-gram's hash is the XOR of its tokens, each times its multiplier. The heads are shared equally among the
    lengths from 2 up. The state holds the last few token ids.
    """

    stateful = True

    multipliers: tuple[int, ...] = setting("metadata", "The n-gram hash's multiplier")
    """The first is for the newest token."""
    sizes: tuple[int, ...] = setting("metadata", "The number of rows of n-gram head")
    offsets: tuple[int, ...] = setting("metadata", "The first row of n-gram head")
    boundary: int = setting("eos", "The token that ends the n-grams' history")
    """It stands in for all tokens before it, and for those before the prompt."""

    @property
    def heads_per_length(self) -> int:
        return len(self.sizes) // (len(self.multipliers) - 1)

    def width(self, inputs: Sequence[int], weights: Sequence[Shape]) -> int:
        return len(self.sizes) * weights[0][1]

    def mistakes(self) -> Iterator[Mistake]:
        if self.boundary:
            yield Mistake("eos", "The engine begins and ends the n-grams' history with token 0.", {"boundary": 0})


class MatchGate(OnStreams):
    """Takes a query and a key for each stream, and one value. Gives each stream the value, gated by their match.

    The gate is the sigmoid of the signed square root of their scaled dot product.
    """

    # The square root is steep near zero.
    is_compound = True


LEAST_MATCH = 1e-6
"""A smaller match is raised to this size before its square root is taken."""
