"""Lays out the tokens of all branches in memory. Prompts lie end to end, so there is no padding."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby

import torch
from torch import Tensor


class DecodingCache:
    """Holds each prompt's length so far, and the state of each step that has one."""

    def __init__(self, prompts: int) -> None:
        self.lengths = [0] * prompts
        self.states: list[dict[str, Tensor]] = [{} for _ in range(prompts)]

    def extended(self, prompt: int, key: str, new: Tensor) -> Tensor:
        held = self.states[prompt]
        held[key] = torch.cat([held[key], new], dim=2) if key in held else new.clone()
        return held[key]

    def advance(self, lengths: Sequence[int]) -> None:
        self.lengths = [old + new for old, new in zip(self.lengths, lengths, strict=True)]


class Pack:
    """Holds a few prompts' residual stream in each slot. Slot 0 is the intact run, and each branch has one."""

    def __init__(self, lengths: Sequence[int], slots: int, width: int, place: torch.device, *, spare: bool) -> None:
        self.lengths, self.tokens = lengths, sum(lengths)
        self.stream = torch.empty((slots, self.tokens, width), dtype=torch.float32, device=place)
        self.spare = self.stream.new_empty((2, *self.stream.shape)) if spare else None
        """This holds a sublayer's input and its sum, where the sublayer is run in parts."""
        self.cache: DecodingCache | None = None
        self.carried: dict[str, Tensor] = {}
        """This holds what later sublayers read besides the stream. A tap that no edit can reach has a single slot."""
        self.edited = torch.zeros((slots, self.tokens), dtype=torch.bool, device=place)
        """Marks the tokens at which each branch has made an edit, or to which one has spread."""
        self.counterfactual: Pack | None = None
        """When patching, this holds the prompts' counterfactuals in a single slot."""
        self.differs: Tensor | None = None
        """When patching, this marks the tokens that are not the counterfactual's."""

    def fork(self, slots: slice) -> None:
        """Starts those slots as copies of the intact run."""
        for values in (self.stream, *self.carried.values()):
            values[slots] = values[0]

    def spread_edits(self, is_causal: bool) -> None:
        """Marks each token that can attend to an edited one."""
        self.edited.copy_(self._reached(self._effective_edits(is_causal), is_causal))

    def reset_unreached(self, is_causal: bool) -> None:
        """Gives the intact run's row to each token that none of a branch's edits has reached.

        Kernels round a row differently in tiles of different sizes, and that must not be measured as an effect.
        """
        for stream, unreached in zip(self.stream[1:], ~self._effective_edits(is_causal)[1:], strict=True):
            stream[unreached] = self.stream[0][unreached]

    def _effective_edits(self, is_causal: bool) -> Tensor:
        # A patch changes nothing where the counterfactual has the prompt's own values.
        return self.edited if self.differs is None else self.edited & self._reached(self.differs, is_causal)

    def _reached(self, marks: Tensor, is_causal: bool) -> Tensor:
        prompts = marks.split(list(self.lengths), dim=-1)
        counts = [x.cumsum(dim=-1) if is_causal else x.sum(dim=-1, keepdim=True).expand_as(x) for x in prompts]
        return torch.cat(counts, dim=-1) > 0

    @property
    def last_rows(self) -> Tensor:
        """Returns each prompt's last row, as `[slots, prompts, width]`."""
        return self.stream[:, [end - 1 for end in accumulate(self.lengths)]]

    def keep_last_rows(self) -> None:
        self.stream, self.lengths, self.tokens = self.last_rows, [1] * len(self.lengths), len(self.lengths)

    def runs(self) -> Iterator[tuple[slice, int]]:
        """Yields the rows and the length of each run of equally long prompts. With a cache, each prompt is a run."""
        first = 0
        for length, run in ((each, [each]) for each in self.lengths) if self.cache else groupby(self.lengths):
            yield slice(first, first := first + length * len(list(run))), length

    def tiles(self, first: int, last: int, rows: int) -> list["Tile"]:
        return [Tile(self, each) for each in even_slices(first, last, max(1, rows // self.tokens))]


@dataclass(frozen=True)
class Tile:
    """A tile is some slots of a pack, whose rows go through one product together."""

    pack: Pack
    slots: slice

    @property
    def stream(self) -> Tensor:
        return self.pack.stream[self.slots].flatten(0, 1)

    def spare(self, which: int) -> Tensor:
        assert self.pack.spare is not None
        return self.pack.spare[which, self.slots].flatten(0, 1)


def even_slices(first: int, last: int, most: int) -> list[slice]:
    count = -((first - last) // most)
    edges = [first + (last - first) * index // max(count, 1) for index in range(count + 1)]
    return list(map(slice, edges, edges[1:]))
