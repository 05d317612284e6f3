"""Fast paths for the terms that most models have. Each is taken only where the steps are exactly what it computes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import takewhile

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from logitproof.ablation.components import Site
from logitproof.ablation.sweep.edits import Patches
from logitproof.ablation.sweep.terms import Demand, RunSetup, Share, Term
from logitproof.ablation.sweep.tiles import Tile
from logitproof.engines.streamed.matrices import Matrix, normalized, padded
from logitproof.formats.stored import Rows, slices
from logitproof.graph import operators as ops
from logitproof.graph import torch_ops
from logitproof.graph.graph import Graph, Part
from logitproof.graph.rope import Rope
from logitproof.graph.step import Step
from logitproof.layers.attention import grouped_heads

QUERY_ROWS = 128
"""Attention takes this many queries of a prompt at a time, so its memory does not grow with the square."""

_BLOCK = 256
_PROJECTIONS = [ops.Linear] * 3
_ATTENDING = [ops.Cache, ops.Cache, ops.Scores, ops.Softmax, ops.WeightedSum, ops.Linear]
_ATTENTIONS = [
    _PROJECTIONS + norms + ropes + _ATTENDING for norms in ([], [ops.RmsNorm] * 2) for ropes in ([], [Rope] * 2)
]


def fused_term(graph: Graph, steps: Sequence[Step], parts: Sequence[Part]) -> Term | None:
    """`parts` are those inside the term, which the fast path must be able to edit."""
    kinds = [ops.Activate if isinstance(step.op, ops.ClampedGlu) else type(step.op) for step in steps]
    edited = [(part.kind, part.tap) for part in parts]
    if kinds in _ATTENTIONS and edited == [("head", steps[-2].tap)] and (attention := Attention(graph, steps)).is_usual:
        return attention
    if kinds in ([ops.Linear] * inward + [ops.Activate, ops.Linear] for inward in (1, 2)) and not edited:
        return FeedForward(graph, steps) if steps[-2].inputs == tuple(step.tap for step in steps[:-2]) else None
    if kinds in (
        [ops.Linear, ops.Route, *[ops.ExpertProduct] * inward, ops.Activate, ops.ExpertSum] for inward in (1, 2)
    ):
        return RoutedExperts(graph, steps) if edited == [("expert", steps[-2].tap)] else None
    return None


def whole_blocks(matrix_rows: int) -> int:
    """Rounds down to a number of columns that is whole blocks in every quantized type."""
    return max(_BLOCK, matrix_rows // _BLOCK * _BLOCK)


class Attention(Term):
    """Runs ordinary attention a group of heads at a time."""

    def __init__(self, graph: Graph, steps: Sequence[Step]) -> None:
        self._steps, self._output, self.bias = steps, steps[-1].tap, f"{steps[-1].tap}.bias"
        self._scores = next(step.op for step in steps if isinstance(step.op, ops.Scores))
        self._norms = {step.tap: step.op for step in steps if isinstance(step.op, ops.RmsNorm)}
        ropes = {step.op for step in steps if isinstance(step.op, Rope)}
        self._rope = next((rope for rope in ropes if rope.applied), None)
        size, head_map = self._scores.head_size, self._scores.head_map
        self._kv_heads = graph.widths[steps[1].tap] // size
        self._group = len(head_map) // self._kv_heads
        # Each of Q, K and V must go from the same input through its own steps alone.
        ends = (steps[-4].inputs[0], steps[-4].inputs[1], steps[-2].inputs[1])
        paths = [list(takewhile(lambda step: step in steps, graph.origins(tap))) for tap in ends]
        self.is_usual = (
            [path[-1] for path in paths] == list(steps[:3])
            and [len(path) for path in paths] == [(len(steps) - 7) // 2, (len(steps) - 5) // 2, 2]
            and head_map == grouped_heads(len(head_map), self._kv_heads)
            and steps[-2].op == ops.WeightedSum(head_size=size, head_map=head_map)
            and all(graph.weight_shapes.get(tap) == (size,) and op.scale == 1 for tap, op in self._norms.items())
            and len(ropes) < 2
            and all(rope.head_size == size for rope in ropes)
        )

    def demand(self, matrix_rows: int) -> Demand:
        heads = (kv_heads := self._kv_heads_at_once(matrix_rows)) * self._group
        return Demand(kv_heads < self._kv_heads, heads * self._scores.head_size, (self._output,), score_heads=heads)

    def _kv_heads_at_once(self, matrix_rows: int) -> int:
        return min(self._kv_heads, max(1, matrix_rows // (self._group * self._scores.head_size)))

    def shares(self, setup: RunSetup, tiles: Sequence[Tile]) -> Iterator[Share]:
        weights, rope, size, context_tap = setup.weights, self._rope, self._scores.head_size, self._steps[-2].tap
        output, order = weights.packed(self._output), np.arange(size)
        if rope:
            # With each pair side by side, RoPE is one complex product in place. The scores do not depend on the order.
            order[: rope.size] = np.stack([order[each] for each in rope.partners], axis=1).ravel()
        norms = [(weights[tap][order], op.epsilon) for tap, op in self._norms.items()]
        turns = cache(lambda op, length: torch_ops.phases(op, torch.arange(length)).to(weights.device.place))

        sinks = weights.values(self._steps[-3].tap)

        def run(first_head: int, matrices: list[Matrix], tile: Tile, x: Tensor, total: Tensor | None) -> Tensor:
            slots = len(x) // tile.pack.tokens
            q, k, v = (matrix(x).view(slots, tile.pack.tokens, -1, size) for matrix in matrices[:3])
            for heads, (gain, epsilon) in zip((q, k), norms, strict=False):
                normalized(heads, gain, epsilon, out=heads)
            for number, (tokens, length) in enumerate(tile.pack.runs()):
                start = tile.pack.cache.lengths[number] if tile.pack.cache else 0
                prompts = [each[:, tokens].unflatten(1, (-1, length)) for each in (q, k, v)]
                if rope:
                    for heads in prompts[:2]:
                        _rotate(heads[..., : rope.size], turns(rope, start + length)[start:])
                if kept := tile.pack.cache:
                    prompts[1:] = (
                        kept.extended(number, f"{context_tap} {first_head} {at}", prompts[at]) for at in (1, 2)
                    )
                _attend(self._scores, sinks if sinks is None else sinks[first_head:][: q.shape[2]], *prompts)
            context = q.flatten(0, 1)
            for head in range(context.shape[1]):
                setup.edits.apply(Site(context_tap, first_head + head), tile, context[:, head])
            return matrices[3].added(context.flatten(1), total)

        def paired(first: int, last: int) -> Rows:
            return (size * np.arange(first, last)[:, None] + order).ravel()

        for keys in slices(self._kv_heads, self._kv_heads_at_once(setup.matrix_rows)):
            first, last = keys.start * self._group, keys.stop * self._group
            rows = paired(first, last), paired(keys.start, keys.stop), slice(keys.start * size, keys.stop * size)
            inward = map(weights.matrix, (step.tap for step in self._steps), rows)
            yield partial(run, first, [*inward, Matrix(output.columns(slice(first * size, last * size)))])


def _attend(op: ops.Scores, sinks: Tensor | None, queries: Tensor, keys: Tensor, values: Tensor) -> None:
    """Overwrites the queries with the context. Each tensor is `[slots, prompts, tokens, heads, size]`."""
    length, start = keys.shape[2], keys.shape[2] - queries.shape[2]
    q, k, v = (each.flatten(0, 1).transpose(1, 2) for each in (queries, keys, values))
    position = torch.arange(length, device=q.device)
    q = q * torch_ops.grown(op, position[start:])[:, None] if op.growth else q
    for rows in slices(length - start, QUERY_ROWS):
        seen = slice(max(0, start + rows.start + 1 - (op.window or length)), start + rows.stop if op.causal else length)
        hidden = torch_ops.hidden_keys(op, position[rows] + start, position[seen])
        if op.cap or sinks is not None:
            grouped = q[:, :, rows].unflatten(1, (k.shape[1], -1))
            scores = torch_ops.capped(grouped @ k[:, :, None, seen].mT * op.scale, op.cap)
            context = (scores.masked_fill_(hidden, -torch.inf).softmax(dim=-1) @ v[:, :, None, seen]).flatten(1, 2)
            if sinks is not None:
                context *= (scores.logsumexp(dim=-1, keepdim=True).flatten(1, 2) - sinks[:, None, None]).sigmoid()
        else:
            context = functional.scaled_dot_product_attention(
                q[:, :, rows], k[:, :, seen], v[:, :, seen], ~hidden, scale=op.scale, enable_gqa=True
            )
        queries[:, :, rows] = context.transpose(1, 2).unflatten(0, queries.shape[:2])


def _rotate(pairs: Tensor, turns: Tensor) -> None:
    pairs = pairs.unflatten(-1, (-1, 2))
    # A head of odd size cannot be seen as complex numbers where it lies.
    aligned = pairs if pairs.stride(-3) % 2 == 0 else pairs.clone(memory_format=torch.contiguous_format)
    torch.view_as_complex(aligned).mul_(turns)
    if aligned is not pairs:
        pairs.copy_(aligned)


class FeedForward(Term):
    """Runs an FFN a range of its neurons at a time."""

    def __init__(self, graph: Graph, steps: Sequence[Step]) -> None:
        self._steps, self._down, self.bias = steps, steps[-1], f"{steps[-1].tap}.bias"
        self._inward = [graph[tap] for tap in steps[-2].inputs]
        self._units = graph.weight_shapes[steps[-1].weights[0]][1]
        self._activate = next(step.op for step in steps if isinstance(step.op, ops.Activate))

    def demand(self, matrix_rows: int) -> Demand:
        units = whole_blocks(matrix_rows)
        return Demand(units < self._units, min(units, self._units), self._down.unbiased_weights)

    def shares(self, setup: RunSetup, tiles: Sequence[Tile]) -> Iterator[Share]:
        def run(unit: int, matrices: list[Matrix], tile: Tile, x: Tensor, total: Tensor | None) -> Tensor:
            act = self._activations(matrices, x)
            for neuron in setup.edits.neurons(self._steps[-2].tap):
                if 0 <= (column := neuron.index - unit) < act.shape[1]:
                    setup.edits.apply(neuron, tile, act.narrow(1, column, 1))
            return matrices[-1].added(act, total)

        return self._stretches(setup, run, 0)

    def _stretches(self, setup: RunSetup, run: Callable[..., Tensor], expert: int) -> Iterator[Share]:
        down = setup.weights.packed(self._down.weights[expert])
        for units in slices(self._units, whole_blocks(setup.matrix_rows)):
            inward = (setup.weights.matrix(step.weights[expert], units) for step in self._inward)
            yield partial(run, units.start, [*inward, Matrix(down.columns(units))])

    def _activations(self, matrices: list[Matrix], x: Tensor) -> Tensor:
        if isinstance(op := self._activate, ops.ClampedGlu):
            return torch_ops.clamped_glu(op, None, *(matrix(x, by_column=True) for matrix in matrices[:2]))
        activations = matrices[0](x, op.function, by_column=True)
        return activations.mul_(matrices[1](x, by_column=True)) if len(self._inward) > 1 else activations


class RoutedExperts(FeedForward):
    """Runs each expert that any token uses, a range of its neurons at a time."""

    adds_by_row = True

    def demand(self, matrix_rows: int) -> Demand:
        return replace(super().demand(matrix_rows), in_parts=True, row_floats=8 * len(self._down.unbiased_weights))

    def shares(self, setup: RunSetup, tiles: Sequence[Tile]) -> Iterator[Share]:
        router, route = setup.weights.matrix(self._steps[0].tap, slice(None)), self._steps[1]
        assert isinstance(route.op, ops.Route)
        call = torch_ops.TorchCall(route, (), setup.weights, np.empty(0))
        routes = {id(tile): _Routes(torch_ops.route(route.op, call, router(tile.spare(0)))) for tile in tiles}

        def run(expert: int, unit: int, matrices: list[Matrix], tile: Tile, x: Tensor, total: Tensor) -> Tensor:
            (rows, shares), site, output = routes[id(tile)].to(expert), Site(self._steps[-2].tap, expert), total[:0]
            if len(rows):
                act = self._activations(matrices, x[padded(rows)])
                if not isinstance(setup.edits, Patches):
                    setup.edits.apply(site, tile, act[: len(rows)], unit, rows)
                output = matrices[-1](act)[: len(rows)]
                bias = setup.weights.values(f"{self._down.weights[expert]}.bias")
                total.index_add_(0, rows, (output if bias is None or unit else output.add_(bias)).mul_(shares))
            if isinstance(setup.edits, Patches) and setup.edits.needs(site, tile):
                setup.edits.swap_expert(site, tile, total, output, rows)
            return total

        for expert in range(len(self._down.unbiased_weights)):
            if any(each.counts[expert] for each in routes.values()):
                yield from self._stretches(setup, partial(run, expert), expert)


class _Routes:
    def __init__(self, routing: Tensor) -> None:
        experts, rows = routing.T.nonzero(as_tuple=True)
        self.counts: list[int] = experts.bincount(minlength=routing.shape[1]).tolist()
        self._rows, self._shares = rows.clone(), routing[rows, experts, None]
        self._starts = np.cumsum([0, *self.counts])

    def to(self, expert: int) -> tuple[Tensor, Tensor]:
        chosen = slice(*self._starts[expert : expert + 2])
        return self._rows[chosen], self._shares[chosen]
