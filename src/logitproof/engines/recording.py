"""An engine's taps of one pass, kept so that they can be read in the order of computation."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence, Set
from itertools import islice

from logitproof.engines.base import Backend, Sample, Visit
from logitproof.engines.feeds import PIECE_VALUES, SLAB_OF_LOGITS
from logitproof.engines.rounding import Precision, Rounding
from logitproof.engines.spool import Spool
from logitproof.formats.stored import Array
from logitproof.graph.graph import Graph

Run = Callable[[Set[str], Callable[[str, Array], None]], bool]
"""Runs the engine, hands on each call's rows of those taps, and returns whether there can be such a run."""


class Recording(Backend):
    """An engine that takes a prompt in several calls finishes every block for one call before it starts the next."""

    name = "recording"
    computes_here = False

    def __init__(self, engine: Backend, rounding: Rounding, chunks: Sequence[int]) -> None:
        super().__init__(engine.model)
        self.rounding, self.chunks = rounding, tuple(chunks)
        self.has_exact_taps, self.has_known_kernels = engine.has_exact_taps, engine.has_known_kernels
        self.may_shift_logits, self.has_this_file = engine.may_shift_logits, engine.has_this_file
        self._coarser, self._stored_as = engine.coarser(), engine.stored_as
        self.sample: Sample | None = None
        is_large = engine.model.weights.is_large or sum(chunks) * engine.model.graph.vocab_size > 2 * SLAB_OF_LOGITS
        self._spool = Spool(is_large=is_large)
        self._rows: dict[str, int] = defaultdict(int)

    def add(self, tap: str, rows: Array) -> None:
        self._rows[tap] += rows.shape[-2]
        self._keep(tap, rows)

    def taps(self, cached: bool = False) -> tuple[str, ...]:
        """Returns the taps that every call has shown."""
        graph = self.model.graph
        whole = {tap for tap, rows in self._rows.items() if rows == sum(self.chunks) or tap in graph.outputs}
        return tuple(tap for tap in graph.taps() if tap in whole)

    def stored_as(self, tap: str) -> Precision:
        return self._stored_as(tap)

    def coarser(self) -> list[Rounding]:
        return self._coarser

    def logits_sample(self) -> Sample | None:
        return self.sample

    def further_logits(self) -> Iterator[Array]:
        return islice(self._spool.parts("logits"), 1, None) if self._has_slabs() else iter(())

    def close(self) -> None:
        self._spool.close()

    def _forward(self, token_ids: Sequence[int], visit: Visit, wanted: frozenset[str], start: int | None) -> None:
        for tap in filter(wanted.__contains__, self.taps()):
            visit(tap, next(self._spool.parts(tap)) if tap == "logits" and self._has_slabs() else self._spool[tap])

    def _has_slabs(self) -> bool:
        """Says whether the logits are too many to show at once, so that each call's come by themselves."""
        return not self.sample and self._rows.get("logits", 0) * self.model.graph.vocab_size > 2 * SLAB_OF_LOGITS

    def _keep(self, tap: str, rows: Array) -> None:
        self._spool.add(tap, rows)


class PiecewiseRecording(Recording):
    """Holds only some blocks' taps at a time, so that its size does not grow with depth. The engine runs for each."""

    def __init__(self, engine: Backend, rounding: Rounding, chunks: Sequence[int], taps: Set[str], run: Run) -> None:
        super().__init__(engine, rounding, chunks)
        self._run, self._taps, self._held = run, taps, 0
        self._pieces = _pieces(engine.model.graph, taps, PIECE_VALUES // sum(chunks))

    def start(self) -> bool:
        """Records the first piece, and learns which taps the engine shows. Returns whether the feed can be run."""
        return self._run(self._taps, self.add)

    def _keep(self, tap: str, rows: Array) -> None:
        if tap in self._pieces[self._held]:
            super()._keep(tap, rows)

    def _forward(self, token_ids: Sequence[int], visit: Visit, wanted: frozenset[str], start: int | None) -> None:
        for number, piece in enumerate(self._pieces):
            if number != self._held and piece & wanted:
                self._held = number
                self._spool.clear()
                self._run(piece, self._keep)
            super()._forward(token_ids, visit, wanted & piece, start)


def _pieces(graph: Graph, taps: Set[str], room: int) -> list[set[str]]:
    """Cuts the taps between stages, into pieces of about `room` values for each token.

    Each piece also has the earlier taps that it reads, so a span is always judged on the values of a single run.
    """
    pieces, live = [set[str]()], frozenset[str]()
    for steps in graph.by_stage.values():
        own = {step.tap for step in steps if step.tap in taps}
        width = sum(graph.widths[tap] for tap in pieces[-1] | own if tap != "logits")
        if width > room and live and live <= taps:
            pieces.append(set(live))
        pieces[-1] |= own
        live = graph.live_after[steps[-1].tap]
    return pieces
