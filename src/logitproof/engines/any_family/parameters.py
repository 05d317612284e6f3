"""Says how each parameter of a network is made of a checkpoint's tensors, without reading any of them.

transformers renames tensors as it loads them, and stacks and joins experts. Its own rules are used for that.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from logitproof.formats.stored import Array, Rows
from logitproof.graph.weights import Weight

_Convert = Callable[[Sequence[torch.Tensor]], dict[str, torch.Tensor]]
"""Takes the values of a group of the checkpoint's tensors, and gives the parameters that are made of them."""


@dataclass(frozen=True)
class Parameter:
    shape: tuple[int, ...]
    sources: Mapping[str, Weight]
    """The checkpoint's tensors that it is made of."""
    rows: Callable[[Rows], Array]
    """Decodes some of its rows, where all axes but the last count as one."""
    column_energies: dict[int, Array] = field(default_factory=dict)
    """What has been measured of its matrices, by their first rows."""


def find_parameters(network: Any, tensors: Mapping[str, Weight]) -> dict[str, Parameter]:
    """Returns the parameters and stored buffers of the network for which there are tensors."""
    wanted, rules = network.state_dict(), get_model_conversion_mapping(network)
    renamings = [each for each in rules if isinstance(each, WeightRenaming)]
    converters = [each for each in rules if isinstance(each, WeightConverter)]
    found: dict[str, Parameter] = {}
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    for name in sorted(tensors, key=dot_natural_key):
        target, pattern = rename_source_key(name, renamings, converters, network.base_model_prefix, wanted)
        if target not in wanted and name in wanted:
            target, pattern = name, None
        if target in wanted and pattern:
            groups[target][name] = pattern
        elif target in wanted:
            found[target] = Parameter(tensors[name].shape, {name: tensors[name]}, tensors[name].rows)
    for target, patterns in groups.items():
        rule = next(each for each in converters if next(iter(patterns.values())) in each.source_patterns)
        found |= _converted(
            {name: tensors[name] for name in patterns}, partial(_apply, rule, network, target, patterns)
        )
    return {name: each for name, each in found.items() if name in wanted}


def _apply(
    rule: Any, network: Any, target: str, patterns: Mapping[str, str], values: Sequence[torch.Tensor]
) -> dict[str, torch.Tensor]:
    rule = deepcopy(rule)
    for (name, pattern), each in zip(patterns.items(), values, strict=True):
        rule.add_tensor(target, name, pattern, each)
    made = rule.convert(target, model=network, config=network.config)
    return {name: each[0] if isinstance(each, list) else each for name, each in made.items()}


def _converted(sources: Mapping[str, Weight], convert: _Convert) -> dict[str, Parameter]:
    """Where a rule only moves whole rows, a row is read alone. So a pass reads only the experts that it uses."""
    weights = list(sources.values())
    starts = np.cumsum([0, *(math.prod(each.shape[:-1]) for each in weights)])
    origins: dict[str, torch.Tensor] = {}
    # The rule is tried on each row's number. One that needs the columns fails on those, each in its own way.
    with suppress(Exception):
        numbers = map(torch.arange, starts, starts[1:])
        origins = convert([x.reshape(*each.shape[:-1], 1) for x, each in zip(numbers, weights, strict=True)])

    def gathered(origin: Array, rows: Rows) -> Array:
        owners = np.searchsorted(starts, numbers := origin[rows], side="right") - 1
        values = np.empty((len(numbers), weights[0].shape[-1]), np.float32)
        for owner in np.unique(owners):
            values[owners == owner] = weights[owner].rows(numbers[owners == owner] - starts[owner])
        return values

    def from_whole(name: str, rows: Rows) -> Array:
        whole = convert([torch.tensor(each.values()) for each in weights])[name]
        return np.asarray(whole.reshape(-1, whole.shape[-1]).numpy()[rows])

    parameters = {}
    for name, made in convert([torch.empty(each.shape, device="meta") for each in weights]).items():
        keeps_rows = name in origins and origins[name].shape == (*made.shape[:-1], 1)
        if keeps_rows and {each.shape[-1] for each in weights} == {made.shape[-1]}:
            parameters[name] = Parameter(tuple(made.shape), sources, partial(gathered, origins[name].numpy().ravel()))
        else:
            parameters[name] = Parameter(tuple(made.shape), sources, partial(from_whole, name))
    return parameters
