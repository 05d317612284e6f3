"""Takes many prompts through a model block by block, so that each block's weights are decoded once for all of them.

A pass is a generator that computes one block for each `next`. The executor knows no arithmetic, so a pass may run
NumPy's table or PyTorch's, forward or backward, the fused sweep, or the judging of an engine's taps.
"""

from collections.abc import Callable, Collection, Generator, Iterable, Mapping
from contextlib import ExitStack, closing
from typing import Any, TypeVar

from logitproof.engines.cores import side_by_side
from logitproof.graph.weight_cache import WeightCache

PassName = TypeVar("PassName")
BlockResult = TypeVar("BlockResult")

_ENDED: Any = object()


def block_by_block(
    passes: Mapping[PassName, Generator[BlockResult]], caches: Collection[WeightCache], *, parallel: bool = False
) -> Generator[dict[PassName, BlockResult]]:
    """Advances every pass by one block at a time, and yields the results of those that have not ended.

    The block's weights stay in `caches` until the caller asks for the next block. Closing a pass ends it early.
    """
    with ExitStack() as stack:
        for each in passes.values():
            stack.enter_context(closing(each))
        apply = stack.enter_context(side_by_side()).map if parallel and len(passes) > 1 else map
        while True:
            with ExitStack() as block:
                for cache in caches:
                    block.enter_context(cache.for_one_block())
                results = zip(passes, apply(lambda each: next(each, _ENDED), passes.values()), strict=True)
                if not (running := {key: result for key, result in results if result is not _ENDED}):
                    return
                yield running


def run_to_end(
    passes: Mapping[PassName, Generator[BlockResult]], caches: Collection[WeightCache], *, parallel: bool = False
) -> dict[PassName, BlockResult]:
    """Runs the passes block by block, and returns the last result of each."""
    last: dict[PassName, BlockResult] = {}
    for results in block_by_block(passes, caches, parallel=parallel):
        last |= results
    return last


def batches(
    prompts: Iterable[PassName], length_of: Callable[[PassName], int], most_tokens: int
) -> list[list[PassName]]:
    """Cuts the prompts, in their order, into batches of at most so many tokens. A longer prompt is a batch alone."""
    found: list[list[PassName]] = []
    room = 0
    for prompt in prompts:
        if length_of(prompt) > max(room, 0) or not found:
            found.append([])
            room = most_tokens
        found[-1].append(prompt)
        room -= length_of(prompt)
    return found
