"""Faults in the order in which an engine unpacks the values of a quantized block."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np

from logitproof.formats.stored import ALL_ROWS, Array, Rows
from logitproof.formats.tensor_types import block_size
from logitproof.graph.operators import Embed, Product
from logitproof.graph.step import Op, Step
from logitproof.graph.weights import Weight, Weights
from logitproof.verify.diagnosis.catalogue.symptom import Symptom
from logitproof.verify.judges.faults import Change, Fault

# In ggml's layout a byte's low half belongs to the first half of a run of values, and its high half to the second.
_ORDERS: dict[str, Callable[[Array], Array]] = {
    "takes a byte's two halves for neighbours": lambda run: run.reshape(2, -1).T.ravel(),
    "takes a byte's two halves for neighbours, the high one first": lambda run: run.reshape(2, -1)[::-1].T.ravel(),
    "exchanges each byte's two halves": lambda run: run.reshape(2, -1)[::-1].ravel(),
    "deals neighbours out to the two halves of a block": lambda run: run.reshape(-1, 2).T.ravel(),
    "exchanges each pair of neighbours": lambda run: run.reshape(-1, 2)[:, ::-1].ravel(),
    "reverses each group of four": lambda run: run.reshape(-1, 4)[:, ::-1].ravel(),
}


@dataclass(frozen=True, eq=False, kw_only=True)
class _Misread(Weight):
    sound: Weight
    run: Array

    def rows(self, rows: Rows = ALL_ROWS) -> Array:
        values = self.sound.rows(rows)
        return values.reshape(len(values), -1, len(self.run))[..., self.run].reshape(values.shape)


def usual_faults(symptom: Symptom) -> Iterator[Fault]:
    weights = (symptom.model.weights.lazy[step.weights[0]] for step in symptom.steps_of(Product, Embed))
    # An engine may have other code for looking a row up than for a product.
    readers: list[tuple[type[Product | Embed], ...]] = [(Product, Embed)]
    if symptom.steps_of(Embed) and symptom.steps_of(Product):
        readers.append((Product,))
    for type_name in dict.fromkeys(weight.stored.type for weight in weights):
        for size in {1: (), 32: (32,)}.get(block_size(type_name), (32, 64)):
            for (claim, order), kinds in product(_ORDERS.items(), readers):
                change = partial(_misread, type_name, order(np.arange(size)), kinds)
                yield Fault("block_layout", f"In unpacking {type_name}, it {claim}.", change)


def _misread(
    type_name: str, run: Array, kinds: tuple[type[Op], ...], step: Step, weights: Weights, _: float
) -> Change | None:
    own = {name: weights.lazy[name] for name in step.unbiased_weights if isinstance(step.op, kinds)}
    changed = {name: _Misread(x.stored, sound=x, run=run) for name, x in own.items() if x.stored.type == type_name}
    return Change(weights=changed) if changed else None
