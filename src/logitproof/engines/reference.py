"""A reference is a backend of our own. It runs the model's steps with one table of arithmetic, and takes edits."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from copy import copy
from typing import Any, Self

import numpy as np

from logitproof.engines.base import Backend, Visit
from logitproof.engines.feeds import LONG_PROMPT, logit_rows
from logitproof.formats.stored import Array
from logitproof.graph.operators import Scores
from logitproof.graph.runner import Call, Table, run_steps
from logitproof.graph.step import Step
from logitproof.graph.taps import TOKENS
from logitproof.graph.weights import Weights
from logitproof.model.model import NativeModel

Hook = Callable[[Call[Weights], Array], Array]

_SCORES_AT_ONCE = 2**22


def _unchanged(_: Call[Weights], value: Array) -> Array:
    return value


class Reference(Backend):
    editable = has_cache = has_cache_taps = True
    table: Table

    def __init__(self, model: NativeModel, dtype: str = "float32") -> None:
        super().__init__(model)
        self.dtype = np.dtype(dtype)
        self._states: dict[str, Any] = {}
        self._samples_logits = False

    def sampling(self) -> Self:
        """Makes this reference give a long prompt's logits only at `logit_rows`."""
        self._samples_logits = True
        return self

    def logit_rows(self, tokens: int) -> Array | None:
        """Returns the positions at which a pass of so many tokens gives logits. None means all."""
        return logit_rows(tokens, self.model.graph.vocab_size) if self._samples_logits else None

    def of(self, model: NativeModel) -> Self:
        """Returns the same kind of reference, on the same device, for another model."""
        other = copy(self)
        other.model, other._states, other._cached_tokens = model, {}, 0
        return other

    @abstractmethod
    def product(self, weights: Weights, name: str, x: Array) -> Array:
        """Multiplies `x` by the named matrix, and adds no bias."""

    @abstractmethod
    def column_energy(self, weights: Weights, name: str) -> Array:
        """Returns the sum of the squares in each column of a matrix, in float64."""

    def reset(self) -> None:
        super().reset()
        self._states.clear()

    def run(
        self,
        steps: Sequence[Step],
        weights: Weights,
        values: dict[str, Array],
        positions: Array,
        visit: Hook,
        *,
        rework: Hook = _unchanged,
        states: dict[str, Any] | None = None,
        rows: Array | None = None,
        whole_scores: bool = True,
    ) -> dict[str, Array]:
        """Runs one stage's steps on `values`, and returns the values that later stages read.

        The logits are made for `rows` alone. Unless `whole_scores`, the hooks see a long prompt's scores and
        probabilities for a few queries at a time.
        """

        def reworked(call: Call[Weights], value: Array) -> Array:
            return rework(call, value.astype(self.dtype, copy=False)).astype(self.dtype, copy=False)

        def visited(call: Call[Weights], value: Array) -> Array:
            return visit(call, reworked(call, value)).astype(self.dtype, copy=False)

        values, pending = dict(values), iter(steps)
        # NaN and infinity are results to report, not warnings to print.
        with np.errstate(all="ignore"):
            for step in pending:
                if isinstance(step.op, Scores) and not whole_scores and len(positions) > LONG_PROMPT:
                    attention = [step, next(pending), total := next(pending)]
                    value = self._attend_in_parts(attention, weights, values, positions, visited, reworked)
                    values[total.tap] = visit(Call(total, (), weights, positions), value).astype(self.dtype, copy=False)
                elif step.tap == "logits" and rows is not None:
                    chosen = {tap: values[tap][rows] for tap in step.inputs}
                    run_steps([step], self.table, weights, chosen, positions[rows], states, visited)
                else:
                    run_steps([step], self.table, weights, values, positions, states, visited)
        return {tap: values[tap] for tap in self.model.graph.live_after[steps[-1].tap] if tap in values}

    def _attend_in_parts(
        self,
        steps: Sequence[Step],
        weights: Weights,
        values: dict[str, Array],
        positions: Array,
        visited: Hook,
        reworked: Hook,
    ) -> Array:
        (scores, _, total), parts = steps, []
        assert isinstance(scores.op, Scores)
        size = max(1, _SCORES_AT_ONCE // (len(scores.op.head_map) * len(positions)))
        for first in range(0, len(positions), size):
            queries, keys = slice(first, first + size), slice(first + size if scores.op.causal else None)
            part = {tap: values[tap][keys] for tap in (scores.inputs[1], total.inputs[1])}
            part |= {tap: values[tap][queries] for tap in (scores.inputs[0], *scores.inputs[2:])}
            run_steps(steps[:2], self.table, weights, part, positions[queries], None, visited)
            run_steps(steps[2:], self.table, weights, part, positions[queries], None, reworked)
            parts.append(part[total.tap])
        return np.concatenate(parts)

    def stages(
        self, token_ids: Sequence[int], visit: Visit, wanted: Collection[str], start: int | None = None
    ) -> Iterator[int]:
        """Runs a pass that pauses after each stage, so that the executor can interleave several."""
        graph, values = self.model.graph, {TOKENS: np.asarray(token_ids)}
        whole_scores = start is not None or any(graph[tap].op.per_head for tap in wanted)
        for stage, steps in graph.by_stage.items():
            values = self.run(
                steps,
                self.model.weights,
                values,
                np.arange(len(token_ids)) + (start or 0),
                lambda call, x: visit(call.step.tap, x) if call.step.tap in wanted else x,
                states=None if start is None else self._states,
                rows=self.logit_rows(len(token_ids)),
                whole_scores=whole_scores,
            )
            yield stage

    def _forward(self, token_ids: Sequence[int], visit: Visit, wanted: frozenset[str], start: int | None) -> None:
        for _ in self.stages(token_ids, visit, wanted, start):
            pass
