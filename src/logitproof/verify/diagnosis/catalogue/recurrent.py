"""Faults in the weights of a convolution or a recurrent layer, each of which a converter must change."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from logitproof.formats.stored import Array
from logitproof.graph.operators import CausalConvolution, Columns
from logitproof.graph.scans import Decay, DeltaRule, StateSpace
from logitproof.graph.step import Step
from logitproof.graph.weights import Weights
from logitproof.model.model import NativeModel
from logitproof.verify.diagnosis.catalogue.symptom import Symptom
from logitproof.verify.judges.faults import Change, Fault, with_settings

_IN_TURNS = "context_in_turns"
_OF_VALUE_HEADS = frozenset({"conv_in", "conv", "scan_gate", "write_logit", "step_logit", "decay", _IN_TURNS})
_WRONG_RATES: dict[str, Callable[[Array], Array]] = {
    "The engine takes A_log for the rate of decay, without -exp.": lambda rates: np.log(-rates),
    "The engine takes -A_log for the rate of decay, without exp.": lambda rates: -np.log(-rates),
    "The engine takes -exp of a rate of decay that is already -exp(A_log).": lambda rates: -np.exp(rates),
    "The engine's rate of decay is exp(A_log), without the minus.": np.negative,
}


def usual_faults(symptom: Symptom) -> Iterator[Fault]:
    if symptom.steps_of(Decay, StateSpace):
        for claim, alter in _WRONG_RATES.items():
            yield Fault("tensor_scaled", claim, partial(_altered_rates, alter))
    if symptom.steps_of(StateSpace):
        claim = "The engine leaves out D, the share of the input that skips the state."
        yield Fault("tensor_missing", claim, _without_skip)
    for role in dict.fromkeys(step.role for step in symptom.steps_of(CausalConvolution)):
        claim = "The engine applies the convolution's kernel in reverse order."
        yield Fault("transposed", claim, _reversed_kernel, roles=frozenset({role}))
    if symptom.roles & _OF_VALUE_HEADS and symptom.model.graph.ops(DeltaRule):
        claim = "The engine groups the value heads by key head, but in a GGUF they take the key heads in turn."
        yield Fault("gqa_mapping", claim, partial(_in_gguf_order, symptom.model), roles=_OF_VALUE_HEADS)
    if _IN_TURNS in symptom.roles:
        claim = "The engine's value heads are grouped by key head, and its output projection takes them in turn."
        yield Fault("gqa_mapping", claim, _heads_unmoved, roles=frozenset({_IN_TURNS}))


def _altered_rates(alter: Callable[[Array], Array], step: Step, weights: Weights, _: float) -> Change | None:
    with np.errstate(all="ignore"):
        return Change(weights={step.tap: alter(weights[step.tap])}) if isinstance(step.op, Decay | StateSpace) else None


def _without_skip(step: Step, weights: Weights, _: float) -> Change | None:
    return Change(weights={name: 0 * weights[name]}) if (name := f"{step.tap}.skip") in weights else None


def _reversed_kernel(step: Step, weights: Weights, _: float) -> Change | None:
    return Change(weights={step.tap: weights[step.tap][:, ::-1]}) if isinstance(step.op, CausalConvolution) else None


def _in_gguf_order(model: NativeModel, step: Step, weights: Weights, _: float) -> Change | None:
    if (order := model.gguf_order(step.tap)) is None:
        return _heads_unmoved(step) if step.role == _IN_TURNS else None
    return Change(weights={name: weights[name][np.argsort(order)] for name in step.weights})


def _heads_unmoved(step: Step, *_: object) -> Change | None:
    assert isinstance(step.op, Columns)
    return with_settings(step, chosen=tuple(sorted(step.op.chosen)))
