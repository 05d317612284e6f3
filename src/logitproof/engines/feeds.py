"""The ways in which a prompt is given to an engine, and how little of a long one is held at once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from logitproof.formats.stored import Array

LONG_PROMPT = 768
"""A prompt of more tokens is never held as a square of scores, nor with the logits of all its positions."""
SLAB_OF_LOGITS = 2**24
"""A prompt with more than twice as many logits has only so many held at once."""
PIECE_VALUES = 2**28
"""No more of an engine's values than this wait on disk."""
_MOST_LOGITS_OF_A_WHOLE_PROMPT = 5 * SLAB_OF_LOGITS
_LEAST_ROWS, _MOST_TOKENS_IN_A_CALL = 32, 256


@dataclass(frozen=True, kw_only=True)
class Feed:
    label: str = ""
    """How the engine is run, worded to follow a prompt's name. It is empty for the plain way."""
    chunks: tuple[int, ...] = ()
    """The tokens in each call. Without any, the engine chooses."""
    start: int = 0
    """The first token's position."""
    beside: bool = False
    """Another sequence shares each call."""
    defaults: bool = False
    """The engine uses its own default cache and kernels."""
    shifted: bool = False
    """The first call's keys are written at later positions, and then shifted to their own."""
    reply: tuple[int, ...] | None = None
    """The engine generates these tokens after the first call, in place of taking the prompt's."""
    outputs: tuple[int, ...] = ()
    """The indices of the tokens whose logits the engine is asked for, in order. Without any, it is asked for all."""

    def outputs_between(self, first: int, end: int) -> list[int]:
        """Returns the rows whose logits are asked for, in a call that takes the tokens from `first` up to `end`."""
        return [at - first for at in self.outputs or range(first, end) if first <= at < end]

    def opening(self, token_ids: Sequence[int]) -> list[int]:
        """Returns the tokens of this run, which are taken from the start of a prompt."""
        if self.reply is None:
            return list(token_ids[: sum(self.chunks) or None])
        return [*token_ids[: self.chunks[0]], *self.reply]


PLAIN = Feed()


def calls_of(tokens: int, vocab_size: int) -> tuple[int, ...]:
    """Cuts a long prompt into calls. llama.cpp shows all rows of its last block only if it makes logits of them all."""
    size = min(_MOST_TOKENS_IN_A_CALL, max(_LEAST_ROWS, SLAB_OF_LOGITS // vocab_size))
    return tuple(min(size, tokens - first) for first in range(0, tokens, size))


def takes_one_call(tokens: int, vocab_size: int) -> bool:
    """Says whether a prompt is given whole. llama.cpp holds all the logits of a call twice."""
    return tokens <= LONG_PROMPT and tokens * vocab_size <= _MOST_LOGITS_OF_A_WHOLE_PROMPT


def logit_rows(tokens: int, vocab_size: int) -> Array | None:
    """Returns the positions at which a KL is measured, spread evenly up to the last. None means all."""
    if tokens * vocab_size <= (2 if tokens <= LONG_PROMPT else 1) * SLAB_OF_LOGITS:
        return None
    return np.unique(np.linspace(0, tokens - 1, max(_LEAST_ROWS, SLAB_OF_LOGITS // vocab_size)).round().astype(int))


def judged_rows(tokens: int, vocab_size: int) -> Array | None:
    """Returns the positions at which an engine's logits are judged. None means all, if need be a slab at a time."""
    return logit_rows(tokens, vocab_size) if tokens > LONG_PROMPT else None
