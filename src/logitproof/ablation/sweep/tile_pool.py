"""Gives each core tiles of its own. That is faster than sharing each product, as no core waits for another."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch

from logitproof.ablation.sweep.tiles import Tile
from logitproof.engines.streamed.matrices import uses_before_packing

ForEach = Callable[[Callable[[Tile], object], Sequence[Tile]], None]


def in_turn(work: Callable[[Tile], object], tiles: Sequence[Tile]) -> None:
    for tile in tiles:
        work(tile)


@contextmanager
def tile_pool(spare_tiles: int) -> Iterator[ForEach]:
    """Where memory has no room for a tile on every core, they all work on one."""
    cores = torch.get_num_threads()
    if not 1 < cores <= spare_tiles + 1:
        yield in_turn
        return
    with ThreadPoolExecutor(cores, initializer=_take_one_core) as pool:

        def side_by_side(work: Callable[[Tile], object], tiles: Sequence[Tile]) -> None:
            together = len(tiles) - len(tiles) % cores
            list(pool.map(lambda tile: _inferring(work, tile), tiles[:together]))
            in_turn(work, tiles[together:])

        yield side_by_side


def _take_one_core() -> None:
    # A thread's first question sets it up, which would undo a number given before.
    torch.get_num_threads()
    torch.set_num_threads(1)
    # A packed matrix rounds differently, so a race must not decide which tiles get it.
    uses_before_packing.set(0)


def _inferring(work: Callable[[Tile], object], tile: Tile) -> None:
    with torch.inference_mode():
        work(tile)
