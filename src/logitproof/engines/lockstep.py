"""Runs a backend beside whoever reads its taps, so that its trace is never held whole."""

from collections.abc import Collection, Generator, Sequence
from contextlib import closing

from threadpoolctl import threadpool_limits

from logitproof.engines.base import Backend
from logitproof.engines.cores import usable_cores
from logitproof.engines.handing_over import handed_over
from logitproof.engines.reference import Reference
from logitproof.formats.stored import Array


def streamed(
    backend: Backend, token_ids: Sequence[int], taps: Collection[str], ahead: int
) -> Generator[tuple[str, Array]]:
    """Yields the backend's taps, which a thread computes up to `ahead` in advance. Closing this stops the backend."""
    # Both sides compute at once, and BLAS threads without a core of their own only get in the way.
    with threadpool_limits(max(1, usable_cores() // 2) if backend.computes_here else None, "blas"):
        yield from handed_over(lambda visit: backend.forward(token_ids, visit, taps), ahead)


def taps_by_stage(backend: Backend, token_ids: Sequence[int], taps: Collection[str]) -> Generator[dict[str, Array]]:
    """Makes a pass for the executor, which yields the wanted taps of each stage in the order of computation."""
    seen: dict[str, Array] = {}
    if isinstance(backend, Reference):
        for _ in backend.stages(token_ids, seen.setdefault, taps):
            yield {tap: seen.pop(tap) for tap in list(seen)}
        return
    with closing(streamed(backend, token_ids, taps, ahead=4)) as arriving:
        for steps in backend.model.graph.by_stage.values():
            wanted = [step.tap for step in steps if step.tap in taps]
            # Engines order their steps in their own way.
            while any(tap not in seen for tap in wanted):
                seen.update([next(arriving)])
            yield {tap: seen.pop(tap) for tap in wanted}
        # The backend's errors are raised once it has ended.
        seen.update(arriving)
