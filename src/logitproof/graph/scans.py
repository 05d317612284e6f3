"""The operators of recurrent layers, in which each head has a matrix as its state.

At each token the state decays, the token writes to it along a key, and a query reads it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from logitproof.graph.step import Mistake, Op, Shape, setting


class Decay(Op):
    """Computes the logarithm of each head's decay as `weight * softplus(input + bias)`. The weight is negative."""

    is_compound = True


@dataclass(frozen=True, kw_only=True)
class Scan(Op):
    stateful = is_compound = True
    key_size: int = setting("gqa_mapping", "The size of a recurrent key head")
    value_size: int = setting("gqa_mapping", "The size of a recurrent value head")
    key_heads: tuple[int, ...] = setting("gqa_mapping", "The key head of value head")
    """Lists the query and key head that each value head uses."""

    @property
    def key_width(self) -> int:
        return (max(self.key_heads) + 1) * self.key_size

    @property
    def value_width(self) -> int:
        return len(self.key_heads) * self.value_size

    def width(self, inputs: Sequence[int], weights: Sequence[Shape]) -> int:
        return self.value_width

    def mistakes(self) -> Iterator[Mistake]:
        heads, groups = range(len(self.key_heads)), max(self.key_heads) + 1
        each = len(heads) // groups
        claim = "The engine confuses value heads that are grouped by key head with ones that take them in turn."
        # The second map results from grouping heads that a GGUF already stores interleaved.
        for wrong in (
            [head % groups for head in heads],
            [(head % each * groups + head // each) // each for head in heads],
        ):
            yield Mistake("gqa_mapping", claim, {"key_heads": tuple(wrong)})


@dataclass(frozen=True, kw_only=True)
class DeltaRule(Scan):
    """Takes queries, keys and values side by side, the decay's logarithm, and the logit of each write's strength.

    Queries and keys are brought to length 1. A write moves what the state holds for its key towards its value.
    """

    epsilon: float = setting("norm_epsilon", "The epsilon of the recurrent queries' and keys' length")
    scale: float = setting("attention_scale", "The scale of the recurrent queries")

    def mistakes(self) -> Iterator[Mistake]:
        yield from super().mistakes()
        yield Mistake("attention_scale", "The engine scales the recurrent queries by {}.", fitted="scale", guesses=(1,))
        claim = "The engine adds {} to the squared length of the recurrent queries and keys."
        yield Mistake("norm_epsilon", claim, fitted="epsilon", guesses=(1e-12, 1e-5, 1e-4))


class StateSpace(Scan):
    """Runs Mamba-2's scan. It takes values, keys and queries side by side (x, B and C), and the time step's logit.

    Its weights are each head's negative rate of decay, its share of x that skips the state, and the time step's bias.
    """
