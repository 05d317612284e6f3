"""Runs several passes on the executor so that they share their products. No matrix is then decoded twice, or whole.

Each pass pauses before a product. The rows of all prompts are then multiplied with each slab as it is decoded.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from logitproof.engines.reference import Reference
from logitproof.formats.stored import Array
from logitproof.graph.operators import Product
from logitproof.graph.products import MatrixUse, matrix_uses
from logitproof.graph.runner import Call
from logitproof.graph.step import Step
from logitproof.graph.taps import TOKENS
from logitproof.graph.weights import Weights

SharedProduct = Callable[[Mapping[str, Mapping[int, Sequence[Array]]]], Mapping[str, Mapping[int, Array]]]
"""Takes runs of rows, by a matrix's name and a model's number, and returns their products end to end."""


@dataclass(frozen=True)
class Pause:
    taps: dict[str, Array]
    """The wanted values that the pass has made since its last pause."""
    ended_stages: int
    uses: Sequence[MatrixUse] = ()
    products: dict[str, Array] = field(default_factory=dict)
    """The pass goes on once this holds each use's result, by the matrix's name."""


def pausing_pass(reference: Reference, token_ids: Sequence[int], wanted: Collection[str]) -> Generator[Pause]:
    graph, weights, ids = reference.model.graph, reference.model.weights, np.asarray(token_ids)
    positions, rows = np.arange(len(ids)), reference.logit_rows(len(ids))
    whole_scores = any(graph[tap].op.per_head for tap in wanted)
    values, seen, ended = dict[str, Array](), dict[str, Array](), 0

    def visit(call: Call[Weights], value: Array) -> Array:
        return seen.setdefault(call.step.tap, value) if call.step.tap in wanted else value

    for stage in graph.by_stage.values():
        for steps in _cut_before_products(stage):
            ready = weights
            if isinstance((first := steps[0]).op, Product):
                chosen = rows if first.tap == "logits" and rows is not None else slice(None)
                call = Call(first, tuple(values[tap][chosen] for tap in first.inputs), weights, positions)
                yield (pause := Pause(seen, ended, list(matrix_uses(call))))
                ready, seen, ended = weights.with_products(pause.products), {}, 0
            values[TOKENS] = ids
            values = reference.run(steps, ready, values, positions, visit, rows=rows, whole_scores=whole_scores)
        ended += 1
    yield Pause(seen, ended)


def answer(pauses: Sequence[tuple[int, Pause]], multiply: SharedProduct) -> None:
    """Gives each pause its products. It comes with the number of its model."""
    waiting: dict[str, dict[int, list[tuple[Pause, Array]]]] = defaultdict(lambda: defaultdict(list))
    for model, pause in pauses:
        for use in pause.uses:
            waiting[use.weight][model].append((pause, use.x))
    rows = {name: {model: [x for _, x in own] for model, own in models.items()} for name, models in waiting.items()}
    for name, results in multiply(rows).items():
        for model, result in results.items():
            first = 0
            for pause, x in waiting[name][model]:
                pause.products[name], first = result[first : first + len(x)], first + len(x)


def _cut_before_products(steps: Sequence[Step]) -> list[list[Step]]:
    runs: list[list[Step]] = []
    for step in steps:
        if not runs or isinstance(step.op, Product):
            runs.append([])
        runs[-1].append(step)
    return runs
