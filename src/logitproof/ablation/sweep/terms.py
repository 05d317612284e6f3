"""A sublayer's output is a sum of terms, such as routed experts and a shared one, and each term is a sum of parts.

Only one part's weights are unpacked at a time, and every tile passes through them before the next are. Any steps can be
run as one part. `fused` has faster ways, in smaller parts, for the commonest.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from logitproof.ablation.components import Neuron, Site
from logitproof.ablation.sweep.edits import Patches
from logitproof.ablation.sweep.tiles import Tile
from logitproof.engines.streamed.weights import DeviceWeights
from logitproof.graph import torch_ops
from logitproof.graph.compression import SparseAttention
from logitproof.graph.graph import Graph, Part
from logitproof.graph.operators import ExpertSum, Routed
from logitproof.graph.runner import run_steps
from logitproof.graph.scans import Scan
from logitproof.graph.step import Step
from logitproof.graph.torch_scans import CHUNK

Share = Callable[[Tile, Tensor, Tensor | None], Tensor]
"""Runs one part. It takes a tile, its normalized stream and any sum so far, and returns the sum with its own."""


class Editor(Protocol):
    def apply(self, site: Site, tile: Tile, values: Tensor, column: int = 0, rows: Tensor | None = None) -> None: ...

    def neurons(self, tap: str) -> Sequence[Neuron]:
        """Lists the tap's neurons that are edited. All of them would be too many to offer one by one."""


@dataclass(frozen=True)
class RunSetup:
    """Holds what a sublayer is run with."""

    weights: DeviceWeights
    edits: Editor
    matrix_rows: int
    """How many rows of a matrix may be unpacked at a time."""


@dataclass(frozen=True)
class Demand:
    """Tells the memory plan what a term needs."""

    in_parts: bool = False
    part_width: int = 0
    """This counts the rows of the widest matrix in a part."""
    packed: tuple[str, ...] = ()
    """These weights stay on the device in their stored type, one at a time, while their parts run."""
    weight_floats: int = 0
    row_floats: int = 0
    """These two count the further floats that are held: for the weights, and for each row of a tile."""
    prompt_floats: int = 0
    """What is held for each prompt in a tile, such as a recurrent layer's state."""
    score_heads: int = 0
    """The scores of a few queries are held for this many heads at a time."""
    whole_score_heads: int = 0
    """The scores of all queries are held for this many heads at a time."""


class Term(ABC):
    bias: str | None = None
    """A weight that is still to be added to the sum of the parts."""
    adds_by_row = False
    """Whether it adds into chosen rows of the sum, which must then lie in memory row by row."""

    @abstractmethod
    def demand(self, matrix_rows: int) -> Demand: ...

    @abstractmethod
    def shares(self, setup: RunSetup, tiles: Sequence[Tile]) -> Iterator[Share]: ...


class PlainSteps(Term):
    """Runs the steps one by one with the PyTorch table, so that a new layer can be swept with no code of its own."""

    def __init__(self, graph: Graph, steps: Sequence[Step], entering: str, parts: Sequence[Part]) -> None:
        """`parts` are those that are edited here."""
        self._graph, self._steps, self._entering = graph, steps, entering
        self._parts = {part.tap: part for part in parts}
        self._taps = {tap for step in steps for tap in (step.tap, *step.inputs)}

    def demand(self, matrix_rows: int) -> Demand:
        graph, heads, floats, weights = self._graph, 0, 0, 0
        for step in self._steps:
            # An expert's matrix is unpacked for one product, and any other is kept, in a second layout too.
            names = step.weights[:1] if isinstance(step.op, Routed) else step.weights
            weights += 3 * sum(math.prod(graph.weight_shapes[name]) for name in names)
            heads += graph.widths[step.tap] if step.op.per_head else 0
            heads += 2 * len(step.op.head_map) if isinstance(step.op, SparseAttention) else 0
            floats += 2 * graph.widths[step.tap]
            floats += 2 * step.op.used * graph.width if isinstance(step.op, Routed) else 0
        scans = [step.op for step in self._steps if isinstance(step.op, Scan)]
        floats += sum(len(op.key_heads) * (6 * op.key_size + 8 * CHUNK) for op in scans)
        states = sum(4 * op.key_size * op.value_width for op in scans)
        return Demand(weight_floats=weights, row_floats=floats, prompt_floats=states, whole_score_heads=heads)

    def shares(self, setup: RunSetup, tiles: Sequence[Tile]) -> Iterator[Share]:
        yield partial(self._run, setup)

    def _run(self, setup: RunSetup, tile: Tile, x: Tensor, total: Tensor | None) -> Tensor:
        pack, outputs = tile.pack, []
        by_slot = x.view(-1, pack.tokens, x.shape[1])
        numbers = torch.arange(len(x), device=x.device).view(-1, pack.tokens)
        carried = {
            tap: pack.carried[tap].expand(len(pack.stream), -1, -1)[tile.slots]
            for tap in self._taps & pack.carried.keys()
        }
        for number, (tokens, length) in enumerate(pack.runs()):
            entering = {**carried, self._entering: by_slot}
            values = {tap: each[:, tokens].unflatten(1, (-1, length)) for tap, each in entering.items()}
            start, states = (pack.cache.lengths[number], pack.cache.states[number]) if pack.cache else (0, None)
            edit = partial(self._edit, setup.edits, tile, numbers[:, tokens].flatten(), values)
            run_steps(self._steps, torch_ops.TABLE, setup.weights, values, np.arange(length) + start, states, edit)
            for step in (step for step in self._steps if step.tap in carried):
                carried[step.tap][:, tokens] = values[step.tap].flatten(1, 2)
            outputs.append(values[self._steps[-1].tap].flatten(1, 2))
        output = torch.cat(outputs, dim=1).flatten(0, 1)
        return output if total is None else total.add_(output)

    def _edit(
        self, edits: Editor, tile: Tile, rows: Tensor, values: dict[str, Any], call: Any, value: Tensor
    ) -> Tensor:
        part, neurons = self._parts.get(call.step.tap), edits.neurons(call.step.tap)
        if isinstance(edits, Patches) and isinstance(call.step.op, ExpertSum):
            value = _with_experts_patched(edits, tile, int(rows[0]), call, value)
        if not (part or neurons):
            return value
        flat = (value := value.contiguous()).view(len(rows), -1)
        for neuron in neurons:
            edits.apply(neuron, tile, flat.narrow(1, neuron.index, 1), rows=rows)
        if part is None:
            return value
        if part.kind != "expert":
            for index, columns in enumerate(flat.chunk(part.count or 1, dim=1)):
                edits.apply(Site(part.tap, index), tile, columns, rows=rows)
            return value
        if isinstance(edits, Patches):
            return value
        (reader,) = self._graph.readers[part.tap]
        assert isinstance(reader.op, Routed)
        experts = torch_ops.expert_uses(reader.op, values[reader.inputs[1]])
        uses, rows = flat.view(len(experts), -1), rows.repeat_interleave(reader.op.used)
        for expert in experts.unique().tolist():
            edits.apply(Site(part.tap, expert), tile, own := uses[experts == expert], rows=rows[experts == expert])
            uses[experts == expert] = own
        return value


def _with_experts_patched(patches: Patches, tile: Tile, first_token: int, call: Any, value: Tensor) -> Tensor:
    """Takes the step that sums the experts, and its value."""
    op, sites = call.step.op, (Site(call.step.inputs[0], each) for each in range(len(call.step.unbiased_weights)))
    if needed := [site for site in sites if patches.needs(site, tile)]:
        experts = torch_ops.expert_uses(op, call.inputs[1])
        added, value = torch_ops.expert_terms(op, call, *call.inputs).flatten(0, -2), value.contiguous()
        for site in needed:
            uses = (experts == site.index).nonzero().flatten()
            patches.swap_expert(site, tile, value.flatten(0, -2), added[uses], uses // op.used, first_token)
    return value
