"""Measures what each fault costs by itself, in KL."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np

from logitproof.engines.reference import Reference
from logitproof.formats.stored import Array
from logitproof.graph.graph import Extent
from logitproof.model.model import NativeModel
from logitproof.model.sharing import shared, state_of
from logitproof.progress import progress_bar
from logitproof.results.findings import FileFault
from logitproof.results.logits import logit_distance

_TOKENS_BEFORE_A_PREDICTION = 256

Given = TypeVar("Given")
LogitsOf = Callable[[Sequence[int]], Array]
"""Gives the logits of a prompt."""


def mean_kls(
    sound: Callable[[Given], Array], faulty: Sequence[Callable[[Given], Array]], prompts: Collection[Given]
) -> list[float]:
    """Returns each faulty model's mean KL against the sound one, over all positions of all prompts."""
    kls: list[list[Array]] = [[] for _ in faulty]
    with progress_bar("Measuring the cost", len(prompts)) as advance:
        for prompt in prompts if faulty else ():
            expected = sound(prompt)
            for run, found in zip(faulty, kls, strict=True):
                found.append(logit_distance(expected, run(prompt)).kl)
            advance(1)
    return [float(np.concatenate(found).mean()) for found in kls]


def file_costs(
    reference: Reference, file: NativeModel, faults: Sequence[FileFault], prompts: Collection[Sequence[int]]
) -> list[FileFault]:
    """Prices each fault by giving it alone to the source's `reference`, so that nothing else adds to its cost.

    A warning gets no cost, because the prompts do not show it. An encoder has no logits, and so no KL.
    """
    source, sound = reference.model, reference.logits
    if "logits" not in source.graph:
        return list(faults)
    planted = [fault for fault in faults if (fault.ops or fault.weights) and not fault.warning]
    measure = partial(mean_kls, sound, [reference.of(_given(source, file, each)).logits for each in planted], prompts)
    if any(fault.weights for fault in planted):
        costs = iter(measure())
    else:
        # Nothing of the file takes part in pricing a setting, so the files of a release share that.
        given = repr(([fault.ops for fault in planted], list(prompts), source.graph.vocab_size))
        costs = iter(shared((file_costs, state_of(source), given), measure))
    return [
        fault.costing(next(costs) if fault in planted else tokenization_cost(sound, source.extent, fault))
        for fault in faults
    ]


def _given(source: NativeModel, file: NativeModel, fault: FileFault) -> NativeModel:
    names = {*fault.weights, *(("logits",) if "embed" in fault.weights and file.settings.tied_head else ())}
    weights = source.weights.changed({name: file.weights.lazy.get(name) for name in names})
    return replace(source.with_ops(fault.ops), weights=weights)


def tokenization_cost(run: LogitsOf, extent: Extent, fault: FileFault) -> float | None:
    """Returns the KL of the next token, just after the last place where the two tokenizations differ."""
    if fault.token_ids is None or fault.warning:
        return None
    expected, actual = fault.token_ids
    while len(expected) > 2 and len(actual) > 2 and expected[-2:] == actual[-2:]:
        expected, actual = expected[:-1], actual[:-1]
    room = min(_TOKENS_BEFORE_A_PREDICTION, extent.context_length)
    expected, actual = expected[-room:], actual[-room:]
    if extent.token_problem(expected) or extent.token_problem(actual):
        return None
    return float(logit_distance(run(expected)[-1:], run(actual)[-1:]).kl[0])
