"""Finds which of a checkpoint's numbered lists of modules are the file's blocks."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from logitproof.formats.stored import Array, StoredTensor, is_decodable
from logitproof.formats.thresholds import threshold
from logitproof.model.model import ModelFiles
from logitproof.verify.file.weights.learned.lines import Cut, spread
from logitproof.verify.file.weights.learned.recipe import SourcePool

IN_BLOCK = re.compile(r"(.*?)\.(\d+)\.(?!weight$|bias$)(.+)")
"""Splits a tensor's name into its list, its number there and the rest."""
_TELLING_ELEMENTS = 256
_Lists = dict[str, dict[int, dict[str, StoredTensor]]]


@dataclass(frozen=True)
class Block:
    """A block of the file. An encoder and a decoder each have a list of their own."""

    list: str
    number: int

    @classmethod
    def of(cls, name: str) -> "Block | None":
        parts = IN_BLOCK.fullmatch(name)
        return cls(parts[1], int(parts[2])) if parts else None

    def counterpart(self, name: str) -> str:
        """Returns this block's name for a tensor of another block."""
        return IN_BLOCK.sub(lambda parts: f"{self.list}.{self.number}.{parts[3]}", name)


def place_blocks(tensors: SourcePool, source: ModelFiles, file: ModelFiles) -> dict[Block, SourcePool]:
    """Returns the source's tensors for each block of the file.

    One list may follow another, as the blocks that predict further tokens follow the model's own.
    """
    lists, placed = _lists(tensors), dict[Block, SourcePool]()
    for name, blocks in _lists(file.header.tensors).items():
        first = 0
        while first <= max(blocks) and (chosen := _likeliest(lists, blocks.get(first, {}), placed, source)):
            pools = lists.pop(chosen)
            shift = first - min(pools) if first else 0
            placed |= {Block(name, x + shift): pool for x, pool in pools.items() if x + shift <= max(blocks)}
            first = max(pools) + shift + 1
    return placed


def _lists(tensors: SourcePool) -> _Lists:
    lists: _Lists = defaultdict(dict)
    for name, tensor in tensors.items():
        if parts := IN_BLOCK.fullmatch(name):
            lists[parts[1]].setdefault(int(parts[2]), {})[parts[3]] = tensor
    return dict(lists)


def _likeliest(
    lists: _Lists, in_file: SourcePool, placed: Mapping[Block, SourcePool], source: ModelFiles
) -> str | None:
    """Returns the list that starts with this block of the file. The values decide, and else the names and sizes."""
    if len(lists) == 1 and not placed:
        return next(iter(lists))
    usual, likeness = {name for pool in placed.values() for name in pool}, {}
    for prefix, pools in lists.items():
        pool = pools[min(pools)]
        evidence = _shared_lines(in_file, pool), len(usual & pool.keys())
        if any(evidence) or not placed:
            likeness[prefix] = *evidence, len(pools) == source.extent.layers, sum(x.nbytes for x in pool.values())
    return max(likeness, key=likeness.__getitem__, default=None)


def _shared_lines(in_file: SourcePool, in_source: SourcePool) -> int:
    """Counts the file's matrices whose first row is the first row or column of one of the source's."""
    wanted = _first_lines(in_source.values(), with_columns=True)
    return sum(
        any(len(line) == len(each) and line @ each > threshold("weights.same_values") for each in wanted)
        for line in _first_lines(in_file.values(), with_columns=False)
    )


@np.errstate(all="ignore")
def _first_lines(tensors: Iterable[StoredTensor], *, with_columns: bool) -> list[Array]:
    """Returns some elements of each matrix's first row, and of its first column, scaled to the length 1."""
    lines = []
    for tensor in tensors:
        if is_decodable(tensor.type) and (rows := Cut.plain(tensor.shape)).is_wide:
            for cut in (rows, rows.turned) if with_columns else (rows,):
                lines += list(cut.read(tensor, np.arange(1), spread(cut.length, _TELLING_ELEMENTS)))
    return [line / np.linalg.norm(line) for line in lines]
