"""Fits a sweep into its memory: the sizes of parts and tiles, and waves where not all branches fit at once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from logitproof.ablation.sweep.fused import QUERY_ROWS, whole_blocks
from logitproof.ablation.sweep.sublayers import Sublayer
from logitproof.ablation.sweep.terms import Demand
from logitproof.ablation.sweep.tiles import even_slices
from logitproof.ablation.task import Task
from logitproof.engines.executor import batches
from logitproof.engines.streamed.device import Device
from logitproof.graph.graph import Graph
from logitproof.graph.operators import ExpertProduct
from logitproof.graph.rope import Rope
from logitproof.model.model import NativeModel

_LEAST_TILE_ROWS, _LEAST_MATRIX_ELEMENTS = 64, 2**20


@dataclass(frozen=True)
class Sizes:
    matrix_rows: int
    vocabulary_rows: int
    tile_rows: int
    demands: tuple[Demand, ...]

    @property
    def in_parts(self) -> bool:
        return any(demand.in_parts for demand in self.demands)

    @property
    def part_width(self) -> int:
        return max(self.vocabulary_rows, *(demand.part_width for demand in self.demands))


@dataclass(frozen=True)
class Wave:
    packs: list[list[int]]
    """Each lists the numbers of its prompts."""
    branches: slice


@dataclass(frozen=True)
class Plan:
    sizes: Sizes
    waves: list[Wave]
    room: int
    """Bytes that this plan needs. Resuming with at least this much gives the same plan."""
    tile_bytes: int


def make_plan(
    model: NativeModel, sublayers: Sequence[Sublayer], task: Task, branches: int, room: int, device: Device
) -> Plan:
    """Starts from the sizes that the device likes best, and halves them until the branches get half of the room."""
    matrix_elements, tile_rows = device.matrix_elements, device.tile_rows
    lengths = [len(prompt) for prompt in task.prompts]
    graph, longest, tokens = model.graph, max(lengths), sum(lengths)
    routed = [(step, step.op.used) for step in graph.steps if isinstance(step.op, ExpertProduct)]
    used = max((used for _, used in routed), default=0)
    # Each expert sees only its share of a tile.
    tile_rows *= min([4, *(len(step.unbiased_weights) // used for step, used in routed)]) if routed else 1
    widest_mean = max([graph.width, *(graph.widths[step.tap] // used for step, used in routed)])
    results = 16 * (branches + 1) * tokens + 16 * branches * widest_mean
    carried = sum(graph.widths[tap] for tap in graph.carried_taps)
    shared = 1 + (_counterfactual_slots(graph, used) if task.ablation == "patch" else 0)
    options = []
    while True:
        sizes = sizes_for(graph, sublayers, matrix_elements, min(tile_rows, (branches + 1) * tokens))
        fixed = results + _weight_bytes(model, sizes) + _tile_bytes(model, sizes, lengths)
        streams = 3 if sizes.in_parts else 1 if graph.streams == 1 else graph.streams + 1
        row = 4 * (streams * graph.width + carried) + 12 * used + 100
        least = fixed + (shared + 1) * longest * row
        options.append((least, sizes, (room - fixed) // row))
        if least <= room and (2 * fixed <= room or fixed + (branches + shared) * tokens * row <= room):
            break
        if tile_rows <= _LEAST_TILE_ROWS and matrix_elements <= _LEAST_MATRIX_ELEMENTS:
            options.sort(key=lambda option: -option[0])
            break
        tile_rows = max(tile_rows // 2, _LEAST_TILE_ROWS)
        matrix_elements = max(matrix_elements // 2, min(matrix_elements, _LEAST_MATRIX_ELEMENTS))
    least, sizes, rows = options[-1]
    if least > room:
        raise device.too_small("this sweep", least)
    waves = _waves(lengths, branches, shared, rows, sizes.tile_rows)
    at_ease = len(options) == 1 and rows >= (branches + shared) * tokens
    taken = fixed + (branches + shared) * tokens * row if at_ease else room
    return Plan(sizes, waves, taken, _tile_bytes(model, sizes, lengths))


def _counterfactual_slots(graph: Graph, used: int) -> int:
    """Counts the memory of the counterfactual's run and of what it records in one sublayer, in units of a branch's."""
    parts = {part.tap for part in graph.parts}
    recorded = max(sum(graph.widths[step.tap] for step in steps if step.tap in parts) for steps in graph.sublayers)
    return 1 + used + math.ceil(recorded / graph.width)


def _waves(lengths: Sequence[int], branches: int, shared: int, rows: int, tile_rows: int) -> list[Wave]:
    """Splitting the prompts repeats no arithmetic. Splitting the branches repeats the `shared` runs."""
    waves, length_of = [], lengths.__getitem__
    for group in batches(sorted(range(len(lengths)), key=length_of), length_of, rows // (branches + shared)):
        packs, slots = batches(group, length_of, tile_rows), rows // sum(map(length_of, group))
        waves += [Wave(packs, each) for each in even_slices(0, branches, slots - shared)]
    return waves


def sizes_for(graph: Graph, sublayers: Sequence[Sublayer], matrix_elements: int, tile_rows: int) -> Sizes:
    rows = matrix_elements // graph.width
    # Several passes go over the logits of a tile.
    vocabulary_rows = min(graph.vocab_size, whole_blocks(rows), max(1024, tile_rows // 2))
    return Sizes(
        rows, vocabulary_rows, tile_rows, tuple(term.demand(rows) for each in sublayers for term in each.terms)
    )


def _weight_bytes(model: NativeModel, sizes: Sizes) -> int:
    """Counts a term's output matrix as it is stored, one part's four matrices, and the room to unpack one."""
    packed = (model.weights.lazy[name].stored.nbytes for demand in sizes.demands for name in demand.packed)
    floats = max(8 * model.graph.width * sizes.part_width, *(demand.weight_floats for demand in sizes.demands))
    return max(packed, default=0) + 4 * floats


def _tile_bytes(model: NativeModel, sizes: Sizes, lengths: Sequence[int]) -> int:
    rows = max(sizes.tile_rows, longest := max(lengths))
    queries = rows if rows > longest else min(longest, QUERY_ROWS)
    turns = 4 * max((op.head_size for op in model.graph.ops(Rope).values()), default=0) * sum(set(lengths))
    per_row = 4 * model.graph.width + 8 * sizes.part_width + max(demand.row_floats for demand in sizes.demands)
    scores = max(4 * queries * demand.score_heads + 2 * rows * demand.whole_score_heads for demand in sizes.demands)
    states = rows // min(lengths) * max(demand.prompt_floats for demand in sizes.demands)
    return turns + 4 * (rows * per_row + scores * longest + states)
