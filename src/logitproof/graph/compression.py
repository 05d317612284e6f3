"""The operators that compress groups of tokens into one key, choose among such keys, and attend to them.

A group's key lies in the row of the group's last token. The other rows of such a tap are zero.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from logitproof.graph.operators import Attend
from logitproof.graph.step import Mistake, Op, Shape, setting


@dataclass(frozen=True, kw_only=True)
class OnGroups(Op):
    group_size: int = setting("sliding_window", "The number of tokens that are compressed together")


@dataclass(frozen=True, kw_only=True)
class Compress(OnGroups):
    """Takes values and their logits. Each column of a key is a softmax-weighted sum over its group's tokens.

    Its weight is a bias of the logits for each place in a group. Without logits, a key is the mean of its group.
    """

    stateful = is_compound = True

    overlaps: bool = setting("sliding_window", "Compressing the group before as well")
    """If true, a token gives the second half of its row to its own group, and the first half to the next."""

    def width(self, inputs: Sequence[int], weights: Sequence[Shape]) -> int:
        return inputs[0] // 2 if self.overlaps else inputs[0]


@dataclass(frozen=True, kw_only=True)
class Select(OnGroups):
    """Is the indexer's choice. It takes queries, compressed keys, and perhaps a weight for each query head.

    It returns the indices of the best groups in ascending order, padded at the front with -1.
    """

    gives_numbers = True

    count: int = setting("sliding_window", "The number of groups that the indexer selects")

    def width(self, inputs: Sequence[int], weights: Sequence[Shape]) -> int:
        return self.count

    def mistakes(self) -> Iterator[Mistake]:
        yield Mistake(
            "sliding_window",
            "The engine ignores the indexer, and attends to every group.",
            {"count": 2**12},
            reshapes=True,
        )


@dataclass(frozen=True, kw_only=True)
class SelectTokens(Select):
    """Returns the indices of the best groups' tokens, and of the tokens of the query's own unfinished group."""

    # Rounding can reverse a near tie, which only measured noise can excuse.
    is_compound = True

    def width(self, inputs: Sequence[int], weights: Sequence[Shape]) -> int:
        return (self.count + 1) * self.group_size - 1

    def mistakes(self) -> Iterator[Mistake]:
        for count in sorted({self.count - 1, self.count + 1, self.count // 2, 2 * self.count} - {0}):
            claim = f"The engine's indexer selects {count * self.group_size} tokens."
            yield Mistake("sliding_window", claim, {"count": count}, reshapes=True)


@dataclass(frozen=True, kw_only=True)
class SparseAttention(Attend):
    """Is DeepSeek-V4's attention. It takes queries, keys, and perhaps compressed keys and a selection among those.

    Each key is also a value. Its weight gives each head a sink.
    """

    is_compound = True

    scale: float = setting("attention_scale", "The attention scale")
    window: int = setting("sliding_window", "The window")
    group_size: int = setting("sliding_window", "The number of tokens that are compressed together", 0)

    def mistakes(self) -> Iterator[Mistake]:
        yield Mistake("attention_scale", "The engine scales the scores by {}.", fitted="scale", guesses=(self.scale, 1))
        for window in (self.window - 1, self.window + 1, 2**31):
            claim = f"The engine's window is {window} keys." if window < 2**31 else "The engine has no sliding window."
            yield Mistake("sliding_window", claim, {"window": window})
