"""An engine that is known only by its trace, of a model that has no built-in steps."""

from collections.abc import Collection, Sequence
from pathlib import Path

from logitproof.engines.any_family.trace_values import trace_values
from logitproof.engines.any_family.values import ShownValues
from logitproof.engines.engine import ValueEngine
from logitproof.engines.feeds import Feed
from logitproof.engines.recorded import open_trace, trace_limits
from logitproof.errors import InputError
from logitproof.formats.traces import CacheType
from logitproof.model.model import ModelFiles


class RecordedValues(ValueEngine):
    name = "recorded"
    computes_here = False
    may_run_source = True

    def __init__(self, model: ModelFiles, path: Path, cache_type: CacheType | None) -> None:
        self._trace = trace = open_trace(path, model.extent, cache_type)
        self.model, self.own_prompts, self.positions = model, {path.name: trace.token_ids}, trace.positions
        self._shown = trace_values(trace, model.extent)
        self.rounding, logits, size = self._shown.rounding, trace.entries.get("logits"), model.extent.vocab_size
        if logits and trace.top_ids is None and (logits.shape or (0,))[-1] < size:
            raise InputError(f"{path}: logits has shape {logits.shape}, but the vocabulary has {size} tokens")
        if not self._shown.values:
            raise InputError(f"{path}: it has no float tensor with a row for each of its {len(trace.token_ids)} tokens")

    def show_values(
        self, token_ids: Sequence[int], feed: Feed, names: Collection[str] | None, *, once: bool = False
    ) -> ShownValues:
        return self._shown

    def limits(self) -> list[str]:
        return trace_limits(self._trace, last_logits_only=self._shown.output_rows is not None)
