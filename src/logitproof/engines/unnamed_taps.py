"""Finds by value which of a native family's taps a trace holds under names of its own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from logitproof.engines.any_family.pairing import Pair, PairSearch, SiteVisit
from logitproof.engines.any_family.values import ShownValues
from logitproof.engines.numpy_backend import NumpyBackend
from logitproof.formats.stored import Array
from logitproof.graph.numpy_ops import NumpyCall
from logitproof.graph.taps import TOKENS
from logitproof.model.model import NativeModel


@dataclass(frozen=True)
class _StagedSteps:
    reference: NumpyBackend
    token_ids: Array
    positions: Array
    output_rows: Array | None

    @property
    def stages(self) -> range:
        return self.reference.model.graph.stages

    def run(self, stage: int, state: dict[str, Array] | None, visit: SiteVisit) -> dict[str, Array]:
        def shown(call: NumpyCall, value: Array) -> Array:
            if not ((op := call.step.op).stateful and op.copies) and not (op.per_head or op.gives_numbers):
                visit(call.step.tap, value := value.copy())
            return value

        model, values = self.reference.model, (state or {}) | {TOKENS: self.token_ids}
        steps, rows = model.graph.by_stage[stage], self.output_rows
        return self.reference.run(steps, model.weights, values, self.positions, shown, rows=rows, whole_scores=False)


def pair_taps(
    model: NativeModel, shown: ShownValues, token_ids: Sequence[int], positions: Array | None, named: Mapping[str, Pair]
) -> PairSearch:
    """Returns the finished search, whose pairs are by tap. `named` are those that the trace's names already give."""
    positions = np.arange(len(token_ids)) if positions is None else positions
    steps, state = _StagedSteps(NumpyBackend(model), np.asarray(token_ids), positions, shown.output_rows), None
    search = PairSearch(steps, shown, len(token_ids), named)
    for stage in steps.stages:
        with model.weights.cache.for_one_block():
            state = search.pair_stage(stage, state)
    return search
