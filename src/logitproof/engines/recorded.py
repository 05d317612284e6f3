"""An engine that is known only by the trace file that it wrote."""

import difflib
import math
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from logitproof.engines.base import Backend, Precision, Sample, Visit
from logitproof.engines.ggml_rounding import ggml_precision
from logitproof.errors import InputError
from logitproof.formats.traces import FLOAT_TYPES, read_trace
from logitproof.graph.operators import Attend
from logitproof.model.model import NativeModel

_COARSEST_FIRST: tuple[Precision, ...] = ("int8_block256", "int8_block32", "bfloat16", "float16", "float32")


class RecordedBackend(Backend):
    name = "recorded"
    computes_here = False

    def __init__(self, model: NativeModel, path: Path) -> None:
        super().__init__(model)
        self.path, self._trace = path, read_trace(path)
        self.token_ids = self._trace.token_ids
        entries, known = self._trace.entries, model.graph.taps(cached=True)
        if problem := model.extent.token_problem(self.token_ids):
            raise InputError(f"{path}: its prompt {problem}")
        self._taps = tuple(tap for tap in known if tap in entries)
        self._others = sorted(entries.keys() - set(known))
        for name in self._others:
            if (block := re.match(r"blk\.(\d{1,9})\.", name)) and int(block[1]) >= model.extent.layers:
                raise InputError(f"{path}: it has {name!r}, but the model's last block is {model.extent.layers - 1}")
        if not self._taps:
            near = [(name, *difflib.get_close_matches(name, known, 1)) for name in self._others[:1]]
            hint = f"; is {near[0][0]!r} meant to be {near[0][1]!r}?" if near and len(near[0]) > 1 else ""
            raise InputError(f"{path}: it holds none of this model's taps, such as blk.0.resid_post or logits{hint}")
        self._last_logits_only = False
        self._head_sizes = {op.head_size for op in model.graph.ops(Attend).values()}
        for tap in self._taps:
            self._require_fitting(tap)
        # Values that were stored in 16 bits cannot be judged more finely than that.
        self._precisions = {entries[tap].dtype for tap in self._taps} | {self._trace.declared.precision, "float32"}
        self.has_exact_taps = self._precisions <= {"float32", "float64"}

    def taps(self, cached: bool = False) -> tuple[str, ...]:
        return self._taps

    def precision(self, tap: str) -> Precision:
        like_ggml = {ggml_precision(self.model, tap, "F16")} if "ggml" in self._precisions else set()
        return next(name for name in _COARSEST_FIRST if name in self._precisions | like_ggml)

    def logits_sample(self) -> Sample | None:
        return Sample(np.array([len(self.token_ids) - 1])) if self._last_logits_only else None

    def limits(self) -> list[str]:
        limits = ["Anything that the engine does other than in this trace."]
        if self._taps[-1] != self.model.graph.output:
            limits.append(f"The steps after {self._taps[-1]}, the trace's last tap.")
        if self._last_logits_only:
            limits.append("The logits of all but the last position.")
        if self._others:
            more = f" and {len(self._others) - 3} more" if len(self._others) > 3 else ""
            limits.append(f"The trace's {', '.join(map(repr, self._others[:3]))}{more}: this model has no such tap.")
        return limits

    def _forward(self, token_ids: Sequence[int], visit: Visit, wanted: frozenset[str], start: int | None) -> None:
        if list(token_ids) != self.token_ids:
            raise InputError(f"{self.path}: a trace can only repeat its own token ids")
        for tap in filter(wanted.__contains__, self._taps):
            shape = self.model.graph.tap_shape(tap, 1 if tap == "logits" and self._last_logits_only else len(token_ids))
            with np.errstate(over="ignore"):
                values = self._trace.entries[tap].read().astype(np.float32, copy=False).reshape(shape)
            order = self.model.gguf_order(tap)
            visit(tap, values if order is None or self._trace.declared.row_order == "source" else values[:, order])

    def _require_fitting(self, tap: str) -> None:
        entry, graph = self._trace.entries[tap], self.model.graph
        if entry.dtype not in FLOAT_TYPES.values():
            raise InputError(f"{self.path}: {tap} is {entry.dtype}, but a tap must be of a float type")
        wanted = graph.tap_shape(tap, len(self.token_ids))
        # A batch axis of one, and heads on an axis of their own, change no byte.
        shapes = [wanted, *((wanted[0], wanted[1] // size, size) for size in self._head_sizes if len(wanted) == 2)]
        if math.prod(entry.shape) == math.prod(wanted) and _squeezed(entry.shape) in map(_squeezed, shapes):
            return
        if tap != "logits" or _squeezed(entry.shape) != (graph.vocab_size,):
            tokens = len(self.token_ids)
            raise InputError(f"{self.path}: {tap} has shape {entry.shape}, but {tokens} tokens give {wanted}")
        self._last_logits_only = True


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)
