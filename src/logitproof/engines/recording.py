"""An engine's taps of one pass, kept so that they can be read in the order of computation."""

import tempfile
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Self

import numpy as np

from logitproof.engines.base import Backend, Sample, Visit
from logitproof.engines.rounding import Rounding
from logitproof.formats.stored import Array
from logitproof.locations import cache_folder

_BYTES_IN_MEMORY = 2**27


class Recording(Backend):
    """An engine that takes a prompt in several calls finishes every block for one call before it starts the next."""

    name = "recording"
    computes_here = False

    def __init__(self, engine: Backend, rounding: Rounding, chunks: Sequence[int]) -> None:
        super().__init__(engine.model)
        self.rounding, self.chunks = rounding, tuple(chunks)
        self.has_exact_taps, self.has_known_kernels = engine.has_exact_taps, engine.has_known_kernels
        self._coarser = engine.coarser()
        self.sample: Sample | None = None
        # The system's temporary folder is often held in memory.
        room, folder = (1, str(cache_folder())) if engine.model.weights.is_large else (_BYTES_IN_MEMORY, None)
        self._file = tempfile.SpooledTemporaryFile(room, dir=folder)  # noqa: SIM115
        self._offsets: dict[str, list[int]] = defaultdict(list)
        self._rows: dict[str, int] = defaultdict(int)

    @classmethod
    def of(cls, engine: Backend, token_ids: Sequence[int], taps: Collection[str]) -> Self:
        """Records the taps of one plain call."""
        recording = cls(engine, engine.rounding, [len(token_ids)])

        def keep(tap: str, values: Array) -> Array:
            recording.add(tap, values)
            return values

        engine.forward(token_ids, keep, taps)
        return recording

    def add(self, tap: str, rows: Array) -> None:
        self._offsets[tap].append(self._file.seek(0, 2))
        self._rows[tap] += rows.shape[-2]
        np.save(self._file, rows)

    def taps(self, cached: bool = False) -> tuple[str, ...]:
        """Returns the taps that every call has shown."""
        graph = self.model.graph
        whole = {tap for tap, rows in self._rows.items() if rows == sum(self.chunks) or tap in graph.outputs}
        return tuple(tap for tap in graph.taps() if tap in whole)

    def coarser(self) -> list[Rounding]:
        return self._coarser

    def logits_sample(self) -> Sample | None:
        return self.sample

    def close(self) -> None:
        self._file.close()

    def _forward(self, token_ids: Sequence[int], visit: Visit, wanted: frozenset[str], start: int | None) -> None:
        for tap in filter(wanted.__contains__, self.taps()):
            parts = [self._read(offset) for offset in self._offsets[tap]]
            visit(tap, np.concatenate(parts) if parts[1:] else parts[0])

    def _read(self, offset: int) -> Array:
        self._file.seek(offset)
        return np.asarray(np.load(self._file))
