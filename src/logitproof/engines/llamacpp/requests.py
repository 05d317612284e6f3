"""What is asked of a process that runs llama.cpp, whichever build it has."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from logitproof.formats.stored import Array


@dataclass(frozen=True, kw_only=True)
class ContextSettings:
    capacity: int
    """The tokens of each sequence."""
    batch: int
    """The most tokens in a call. Each call is one batch, so that a node is computed once and holds every token."""
    sequences: int
    cache_type: int
    flash_attention: int
    """0 is off, 1 is on, and -1 leaves it to llama.cpp."""
    threads: int
    pooling: int

    @property
    def keeps_old_keys(self) -> bool:
        """A local block's cache is otherwise a ring not much longer than its window, as in llama.cpp's programs."""
        return self.batch >= self.capacity


@dataclass(frozen=True)
class Batch:
    sequences: Sequence[Sequence[int]]
    """Each one's token ids. The result is that of the last."""
    start: int
    rows: Sequence[int] | None
    """Of the last sequence's tokens, those whose logits are wanted. None asks for the pooled vector."""

    def entries(self) -> list[tuple[int, int, int]]:
        """Each token with its position and its sequence."""
        return [
            (int(token), position, number)
            for number, token_ids in enumerate(self.sequences)
            for position, token in enumerate(token_ids, self.start)
        ]

    def wanted_rows(self) -> list[int]:
        """Counted among all entries."""
        return [sum(map(len, self.sequences[:-1])) + int(row) for row in self.rows or ()]


@dataclass(frozen=True)
class Quantization:
    """What `llama-quantize` is told."""

    source: Path
    target: Path
    file_type: int
    importance: Mapping[str, Array] = field(default_factory=dict)
    """By tensor, a weight for each column of each of its matrices."""
    types: Mapping[str, str] = field(default_factory=dict)
    """By a pattern for a tensor's name, the type that it gets instead of the preset's."""
