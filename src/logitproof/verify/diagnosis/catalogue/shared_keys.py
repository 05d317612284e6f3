"""Faults of a block that should attend with an earlier block's keys and values, and that makes its own."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from logitproof.formats.safetensors_reader import read_checkpoint_tensors
from logitproof.formats.stored import Array, StoredTensor
from logitproof.graph.graph import Graph
from logitproof.graph.numpy_ops import TABLE, NumpyCall
from logitproof.graph.operators import Cache
from logitproof.graph.runner import run_steps
from logitproof.graph.step import Step
from logitproof.graph.taps import layer_of, role_of, tap_name
from logitproof.graph.weights import Weight, Weights
from logitproof.model.checkpoint import text_model_name
from logitproof.model.model import NativeModel
from logitproof.verify.diagnosis.catalogue.symptom import Symptom
from logitproof.verify.judges.faults import Change, Fault

REMEDY = "In such a block, attend with the earlier block's keys and values, and use no K or V weights of its own."
_MAKES_ITS_OWN = "The engine makes keys and values in a block that should share an earlier block's"
_INPUT = "attn_norm"

WeightFor = Callable[[str, int], Weight | None]
"""Takes the name of the earlier block's weight and the later block's number, and gives what the engine uses there."""


def lenders(steps: Sequence[Step]) -> dict[int, int]:
    """Returns the blocks among these steps that share keys, each with the block that makes them."""
    pairs = ((layer_of(step.tap), layer_of(step.inputs[0])) for step in steps if isinstance(step.op, Cache))
    return {block: lender for block, lender in pairs if block is not None and lender is not None and block != lender}


def usual_faults(symptom: Symptom) -> Iterator[Fault]:
    if not lenders(symptom.steps):
        return
    model = symptom.model
    ways: dict[str, WeightFor] = {
        "with the weights that are stored for it and should stay unused": partial(_unused, model, _tensors(model)),
        "by applying that block's weights to its own input": lambda name, _: model.weights.lazy[name],
    }
    for how, weight_for in ways.items():
        change = partial(_own_keys, model.graph, weight_for)
        yield Fault("cache_state", f"{_MAKES_ITS_OWN}, {how}.", change, remedy=REMEDY)


def _tensors(model: NativeModel) -> Mapping[str, StoredTensor]:
    if model.gguf:
        return model.gguf.tensors
    return {text_model_name(name): tensor for name, tensor in read_checkpoint_tensors(model.path).items()}


def _unused(model: NativeModel, tensors: Mapping[str, StoredTensor], name: str, block: int) -> Weight | None:
    places = model.settings.tensor_map(in_gguf=bool(model.gguf), present=tensors)
    tensor = tensors.get(places.name(tap_name(block, role_of(name))))
    return Weight(tensor) if tensor and tensor.shape == model.weights.lazy[name].shape else None


def _own_keys(graph: Graph, weight_for: WeightFor, step: Step, weights: Weights, _: float) -> Change | None:
    """Runs the earlier block's steps again, on this block's input."""
    for block, lender in lenders([step]).items():
        steps = graph.behind(step.inputs[0], {start := tap_name(lender, _INPUT)})
        own = {name: weight_for(name, block) for each in steps for name in each.weights}
        if all(own.values()):
            rework = partial(_made_again, steps, start, weights.changed(own))
            return Change(replace(step, inputs=(tap_name(block, _INPUT),)), rework=rework)
    return None


def _made_again(steps: Sequence[Step], start: str, weights: Weights, call: NumpyCall, _: Array) -> Array:
    values = {start: call.inputs[0]}
    run_steps(steps, TABLE, weights, values, call.positions, None, lambda _, value: value)
    return np.asarray(values[steps[-1].tap])
