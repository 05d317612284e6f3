"""Takes the tiles of a sweep from one residual stream to the next, whatever steps lie between."""

from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
from torch import Tensor

from logitproof.ablation.components import Site
from logitproof.ablation.sweep.fused import fused_term
from logitproof.ablation.sweep.terms import PlainSteps, RunSetup, Share, Term
from logitproof.ablation.sweep.tile_pool import ForEach, in_turn
from logitproof.ablation.sweep.tiles import DecodingCache, Pack, Tile
from logitproof.engines.streamed.matrices import normalized, uses_onednn
from logitproof.engines.streamed.weights import DeviceWeights
from logitproof.formats.stored import slices
from logitproof.graph import torch_ops
from logitproof.graph.graph import Graph
from logitproof.graph.operators import Add, Norm, RmsNorm, Unembed
from logitproof.graph.runner import Call, run_steps
from logitproof.graph.step import Step
from logitproof.graph.taps import EMBED_STAGE, TOKENS


def run_alone(step: Step, weights: DeviceWeights, x: Tensor, out: Tensor | None = None) -> Tensor:
    """Runs a norm, or another step that needs no positions."""
    if isinstance(step.op, RmsNorm) and step.op == RmsNorm(epsilon=step.op.epsilon):
        return normalized(x, weights[step.tap], step.op.epsilon, out)
    value = torch_ops.TABLE[type(step.op)](step.op, Call(step, (x,), weights, np.empty(0)), x)
    return value if out is None else out.copy_(value)


def embedded(
    graph: Graph,
    weights: DeviceWeights,
    prompts: Sequence[Sequence[int]],
    slots: int,
    *,
    spare: bool,
    cache: DecodingCache | None = None,
) -> Pack:
    """Makes a pack whose first slot holds the prompts' embeddings, with room for the values that are carried."""
    pack = Pack(list(map(len, prompts)), slots, graph.streams * graph.width, weights.device.place, spare=spare)
    pack.cache = cache
    starts, steps = cache.lengths if cache else [0] * len(prompts), graph.by_stage[EMBED_STAGE]
    for tap in graph.carried_taps:
        copies = 1 if graph.stage_of(tap) == EMBED_STAGE else slots
        pack.carried[tap] = pack.stream.new_zeros((copies, pack.tokens, graph.widths[tap]))
    kept = {graph.entering_stream: pack.stream, **pack.carried}
    by_prompt = {tap: values[0].split(list(pack.lengths)) for tap, values in kept.items()}
    for number, prompt in enumerate(map(np.asarray, prompts)):
        positions, states = starts[number] + np.arange(len(prompt)), cache.states[number] if cache else {}
        # A few rows at a time, because the system maps far more of the file than each row.
        for rows in slices(len(prompt), 16):
            values: dict[str, Any] = {TOKENS: prompt[rows]}
            run_steps(steps, torch_ops.TABLE, weights, values, positions[rows], states)
            for tap in kept.keys() & values.keys():
                by_prompt[tap][number][rows] = values[tap]
    return pack


def to_head(graph: Graph, weights: DeviceWeights, stream: Tensor) -> Tensor:
    """Turns the last residual stream into the rows that the output head takes, with the head's scale.

    The rows take the place of the stream's first columns.
    """
    steps = [step for step in graph.by_stage[graph.layers] if step.tap not in graph.outputs]
    rows = stream[:, : graph.width]
    if len(steps) == 1:
        run_alone(steps[0], weights, stream, out=rows)
    elif steps:
        values = {steps[0].inputs[0]: stream}
        run_steps(steps, torch_ops.TABLE, weights, values, np.empty(0))
        rows.copy_(values[steps[-1].tap])
    scale = next((op.scale for op in graph.ops(Unembed).values()), 1)
    return rows if scale == 1 else rows.mul_(scale)


def sublayers_of(graph: Graph) -> list["Sublayer"]:
    carried = set(graph.carried_taps)
    return [Sublayer(graph, steps, carried) for steps in graph.sublayers]


class Sublayer:
    """Adds a sum of terms to the stream, perhaps with a norm before or after. Any other form runs as one term."""

    def __init__(self, graph: Graph, steps: Sequence[Step], carried: set[str]) -> None:
        first, last, stream = steps[0], steps[-1], steps[0].inputs[0]
        taps = {step.tap for step in steps}
        parts = [part for part in graph.parts if part.tap in taps]
        self.name, self.multiplications = last.tap, graph.multiplications(steps)
        self.output: Site | None = None
        """What it adds to the stream, if it is of the usual form."""
        readers = [step for step in steps if stream in step.inputs]
        self._norm = first if isinstance(first.op, Norm) and readers == [first, last] else None
        # One that makes a carried value must run even for a branch that ablates its output.
        if not isinstance(last.op, Add) or last.inputs[0] != stream or taps & carried:
            self.terms: list[Term] = [PlainSteps(graph, steps, stream, parts)]
            return
        output, entering = graph[last.inputs[1]], first.tap if self._norm else stream
        self.output, self._post_norm = Site(output.tap), output if isinstance(output.op, Norm) else None
        self._scale, self.terms, pending = last.op.scale, [], [output.inputs[0] if self._post_norm else output.tap]
        while pending:
            end = graph[pending.pop(0)]
            its_steps = graph.behind(end.tap, {entering, *carried})
            inside = [part for part in parts if graph[part.tap] in its_steps and part.tap != output.tap]
            if end.op == Add() and all(part.tap != end.tap for part in inside):
                pending += end.inputs
            else:
                self.terms.append(
                    fused_term(graph, its_steps, inside) or PlainSteps(graph, its_steps, entering, inside)
                )

    def run(self, setup: RunSetup, tiles: Sequence[Tile], for_each: ForEach = in_turn) -> None:
        # A loop's variable would hold one part's weights while the next are unpacked, and a chain does not.
        shares = chain.from_iterable(term.shares(setup, tiles) for term in self.terms)
        if self.output is None or not tiles or tiles[0].pack.spare is None:
            for_each(partial(self._run_whole, setup, list(shares)), tiles)
            return
        for tile in tiles:
            if self._norm:
                run_alone(self._norm, setup.weights, tile.stream, out=tile.spare(0))
            else:
                tile.spare(0).copy_(tile.stream)
            tile.spare(1).zero_()
        for share in shares:
            for_each(partial(self._run_part, share), tiles)
            del share
        for tile in tiles:
            self._finish(setup, tile, self._sum(tile))

    def _run_whole(self, setup: RunSetup, shares: Sequence[Share], tile: Tile) -> None:
        if self.output is None:
            tile.stream.copy_(shares[0](tile, tile.stream, None))
            return
        x, total = run_alone(self._norm, setup.weights, tile.stream) if self._norm else tile.stream, None
        for share in shares:
            total = share(tile, x, total)
        self._finish(setup, tile, total)

    def _run_part(self, share: Share, tile: Tile) -> None:
        share(tile, tile.spare(0), self._sum(tile))

    def _sum(self, tile: Tile) -> Tensor:
        """Returns the accumulator, column-major where that is faster."""
        total = tile.spare(1)
        by_row = uses_onednn(total) or any(term.adds_by_row for term in self.terms)
        return total if by_row else total.view(total.shape[::-1]).T

    def _finish(self, setup: RunSetup, tile: Tile, output: Tensor) -> None:
        assert self.output
        for bias in (setup.weights.values(term.bias) for term in self.terms if term.bias):
            if bias is not None:
                output += bias
        if self._post_norm:
            run_alone(self._post_norm, setup.weights, output, out=output)
        setup.edits.apply(self.output, tile, output)
        tile.stream.add_(output, alpha=self._scale)
