"""An engine that is known only by the trace file that it wrote."""

import math
import re
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np

from logitproof.engines.any_family.index import Match
from logitproof.engines.any_family.pairing import Pair
from logitproof.engines.any_family.trace_values import STORED_AS, declared_rounding, trace_values
from logitproof.engines.base import Backend, Sample, Visit
from logitproof.engines.node_names import accepted, suggested
from logitproof.engines.recorded_logits import with_logits
from logitproof.engines.rounding import Precision, coarsest, finest
from logitproof.engines.unnamed_taps import pair_taps
from logitproof.errors import InputError
from logitproof.formats.traces import FLOAT_TYPES, CacheType, Declarations, Entry, Trace, read_trace
from logitproof.graph.compression import Select, SparseAttention
from logitproof.graph.graph import Extent
from logitproof.graph.operators import Attend
from logitproof.graph.taps import role_of
from logitproof.model.model import NativeModel


def open_trace(path: Path, extent: Extent, cache_type: CacheType | None) -> Trace:
    """Reads a trace whose prompt the model can run. `cache_type` is what the user states of its engine."""
    trace = read_trace(path)
    if cache_type and (declared := trace.declared.cache_type) not in (None, cache_type):
        raise InputError(f"{path}: it declares the cache type {declared}, which --cache-type {cache_type} contradicts")
    if problem := extent.token_problem(trace.token_ids):
        raise InputError(f"{path}: its prompt {problem}")
    if trace.positions is not None and (last := trace.positions[-1]) >= extent.context_length:
        raise InputError(f"{path}: position {last:,} is beyond the context of {extent.context_length:,}")
    trace = with_logits(trace, path, extent.vocab_size)
    return replace(trace, declared=trace.declared.model_copy(update={"cache_type": cache_type} if cache_type else {}))


def trace_limits(trace: Trace, *, last_logits_only: bool) -> list[str]:
    limits = ["Anything that the engine does other than in this trace."]
    if last_logits_only:
        limits.append("The logits of all but the last position.")
    if trace.top_ids is not None:
        limits.append(f"The logits of all but the {trace.top_ids.shape[1]:,} likeliest tokens at each position.")
    return limits


class RecordedBackend(Backend):
    name = "recorded"
    declared: Declarations
    computes_here = False
    may_run_source = may_shift_logits = True

    def __init__(self, model: NativeModel, path: Path, cache_type: CacheType | None = None) -> None:
        super().__init__(model)
        self.path, self._trace = path, open_trace(path, model.extent, cache_type)
        self.token_ids, self.positions, declared = self._trace.token_ids, self._trace.positions, self._trace.declared
        self.own_prompts = {path.name: self.token_ids}
        # A name that is already a tap's keeps its entry.
        renamed = {accepted(name): entry for name, entry in self._trace.entries.items()}
        self._entries = renamed | {name: entry for name, entry in self._trace.entries.items() if name in renamed}
        known, self.chunks = model.graph.taps(cached=True), declared.chunks
        self._require_positions()
        self.unknown_taps = sorted(self._entries.keys() - set(known))
        for name in self.unknown_taps:
            if (block := re.match(r"blk\.(\d{1,9})\.", name)) and int(block[1]) >= model.extent.layers:
                raise InputError(f"{path}: it has {name!r}, but the model's last block is {model.extent.layers - 1}")
        self._last_logits_only = False
        self._head_sizes = {op.head_size for op in model.graph.ops(Attend).values()}
        for tap in (tap for tap in known if tap in self._entries):
            self._require_fitting(tap)
        self._pair_by_value()
        self._taps = tuple(tap for tap in known if tap in self._entries)
        if not self._taps:
            raise InputError(
                f"{path}: none of its tensors has a known name, such as blk.0.resid_post or logits, "
                f"or the values of one of the model's taps.{self._hint()}"
            )
        self._declare(declared)
        self._feeding: dict[str, Precision] = {}
        for tap in self._taps:
            for step in model.graph.behind(tap, self._taps):
                self._feeding[step.tap] = finest([self.stored_as(tap), self._feeding.get(step.tap, "bfloat16")])

    def taps(self, cached: bool = False) -> tuple[str, ...]:
        return self._taps

    def precision(self, tap: str) -> Precision:
        """Returns how the step rounds. A tap that is stored in 16 bits loosens the steps that lead to no finer one."""
        return coarsest([super().precision(tap), self._feeding.get(tap, "float32")])

    def stored_as(self, tap: str) -> Precision:
        return STORED_AS.get(self._entries[tap].dtype, "float32") if tap in self._entries else "float32"

    def declaring(self, changes: Mapping[str, str]) -> Self:
        other = copy(self)
        other._declare(self.declared.model_copy(update=changes))
        return other

    def logits_sample(self) -> Sample | None:
        positions, top_ids = np.arange(len(self.token_ids)), self._trace.top_ids
        if self._last_logits_only:
            return Sample(positions[-1:], top_ids)
        return None if top_ids is None else Sample(positions, top_ids)

    def limits(self) -> list[str]:
        limits = trace_limits(self._trace, last_logits_only=self._last_logits_only)
        if others := self.unknown_taps:
            more = f" and {len(others) - 3} more" if len(others) > 3 else ""
            named = ", ".join(map(repr, others[:3]))
            limits.append(f"The trace's {named}{more}: this model has no such tap.{self._hint()}")
        return limits

    def _pair_by_value(self) -> None:
        """Gives a tap's name to each tensor that has its values."""
        graph, declared = self.model.graph, self._trace.declared
        shown = trace_values(replace(self._trace, entries=self._entries), graph)
        if not any(name in shown.values for name in self.unknown_taps):
            return
        named = {
            tap: Pair(
                tap, graph.stage_of(tap), order=self.model.gguf_order(tap) if declared.row_order == "gguf" else None
            )
            for tap in shown.values
            if tap in graph
        }
        search = pair_taps(self.model, shown, self.token_ids, self.positions, named)
        found = {tap: pair for tap, pair in search.pairs.items() if tap not in named}
        self.pairs = {tap: pair.name for tap, pair in found.items()}
        self.unknown_taps = [x for x in self.unknown_taps if x in search.unpaired or x not in shown.values]
        entries = dict(self._entries)
        for tap, pair in found.items():
            read = partial(search.index.read, Match(pair.name, pair.order, 0))
            self._entries[tap] = Entry(search.index.shapes[pair.name], entries[pair.name].dtype, read)
        self._last_logits_only |= "logits" in found and shown.output_rows is not None

    def _declare(self, declared: Declarations) -> None:
        self.declared = declared
        # The type of its logits says nothing of what an engine computes in.
        inner = [tap for tap in self._taps if tap not in self.model.graph.outputs]
        stream = [tap for tap in inner if role_of(tap).startswith("resid_")] or inner or self._taps
        self.rounding = declared_rounding(declared, map(self.stored_as, stream))
        self.has_exact_taps = self.rounding.everywhere == "float32" and not self.rounding.like_ggml

    def _hint(self) -> str:
        free = [tap for tap in self.model.graph.taps(cached=True) if tap not in self._entries]
        near = ((name, suggested(name, free)) for name in self.unknown_taps[:8])
        return next((f" Is {name!r} meant to be {tap!r}?" for name, tap in near if tap), "")

    def _forward(self, token_ids: Sequence[int], visit: Visit, wanted: frozenset[str], start: int | None) -> None:
        if list(token_ids) != self.token_ids:
            raise InputError(f"{self.path}: a trace can only repeat its own token ids")
        for tap in filter(wanted.__contains__, self._taps):
            rows = 1 if self._last_logits_only else len(token_ids)
            shape = (rows, -1) if tap == "logits" else self.model.graph.tap_shape(tap, len(token_ids))
            with np.errstate(over="ignore"):
                values = self._entries[tap].read().astype(np.float32, copy=False).reshape(shape)
            order = None if tap in self.pairs else self.model.gguf_order(tap)
            visit(tap, values if order is None or self.declared.row_order == "source" else values[:, order])

    def _require_positions(self) -> None:
        graph, positions = self.model.graph, self.positions
        if positions is None:
            return
        extent = positions[-1] + 1 - positions[0]
        if extent > len(positions) and extent > (graph.window or extent):
            raise InputError(f"{self.path}: its positions have a gap, so it is unclear which keys the window holds")
        if any(isinstance(step.op, SparseAttention | Select) for step in graph.steps) and positions[-1] >= len(
            positions
        ):
            raise InputError(f"{self.path}: this model groups its keys by position, so a trace must count from 0")

    def _require_fitting(self, tap: str) -> None:
        entry, graph = self._entries[tap], self.model.graph
        if entry.dtype not in FLOAT_TYPES.values():
            raise InputError(f"{self.path}: {tap} is {entry.dtype}, but a tap must be of a float type")
        if tap == "logits" and self._trace.top_ids is not None:
            self._last_logits_only = entry.shape[0] < len(self.token_ids)
            return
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
