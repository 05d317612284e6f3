"""Steers a native family in the sweep's engine, so a quantized GGUF is used as it is and need not fit in memory."""

from collections.abc import Callable, Collection, Sequence
from itertools import takewhile

import numpy as np
import torch
from torch import Tensor

from logitproof.ablation.components import Neuron, Site
from logitproof.ablation.sweep.plan import grouped, sizes_for
from logitproof.ablation.sweep.sublayers import embedded, sublayers_of, to_head
from logitproof.ablation.sweep.terms import Workbench
from logitproof.ablation.sweep.tiles import DecodingCache, Pack, Tile, slices
from logitproof.engines.streamed.device import Device
from logitproof.engines.streamed.matrices import SweepWeights
from logitproof.formats.stored import Array
from logitproof.formats.vectors import RESIDUAL
from logitproof.graph.graph import Graph
from logitproof.graph.operators import Unembed
from logitproof.graph.taps import layer_of
from logitproof.graph.torch_ops import capped
from logitproof.model.model import NativeModel
from logitproof.progress import progress_bar
from logitproof.steering.facts import WRITERS, native_facts
from logitproof.steering.steerable import Prompts, Steerable, next_tokens

Watch = Callable[[str, int, Tensor], None]

_TOKENS_AT_ONCE = 2048


class _AtWriters:
    def __init__(self, graph: Graph, visit: Callable[[str, int, Tensor, Tensor | None], None]) -> None:
        self._visit, self._sites = visit, {part.tap: WRITERS[part.kind] for part in graph.parts if part.kind in WRITERS}

    def apply(self, site: Site, tile: Tile, values: Tensor, column: int = 0, rows: Tensor | None = None) -> None:
        if site.tap in self._sites:
            self._visit(self._sites[site.tap], layer_of(site.tap) or 0, values, rows)

    def neurons(self, tap: str) -> Sequence[Neuron]:
        return ()


class NativeSteerable(Steerable):
    def __init__(self, model: NativeModel, device: Device | None = None) -> None:
        super().__init__(native_facts(model))
        self._model, self._device = model, device or Device("cpu")
        self._budget = self._device.default_budget()
        self._sublayers = sublayers_of(model.graph)
        self._sizes = sizes_for(model.graph, self._sublayers, self._device.matrix_elements, _TOKENS_AT_ONCE)

    def capture(self, prompts: Prompts, site: str, layers: Collection[int]) -> dict[int, Array]:
        found: dict[int, list[Array]] = {layer: [] for layer in layers}
        for batch in self._batches(prompts):

            def watch(at: str, layer: int, values: Tensor, batch: Prompts = batch) -> None:
                if at == site and layer in found:
                    found[layer].append(values[_last_rows(batch)].unflatten(1, (-1, self.facts.width)).cpu().numpy())

            self._stream(batch, watch, depth=max(layers) + 1)
        return {layer: np.concatenate(parts) for layer, parts in found.items()}

    def probe(self, prompts: Prompts, every_position: bool = False) -> Array:
        streams = ((self._stream(batch), _last_rows(batch)) for batch in self._batches(prompts))
        return self._logits(torch.cat([stream if every_position else stream[last] for stream, last in streams]))

    def generate(self, prompts: Prompts, count: int, stop: Collection[int]) -> list[list[int]]:
        cache, fed, made = DecodingCache(len(prompts)), prompts, [list[int]() for _ in prompts]
        with progress_bar("Generating", count) as advance:
            while len(made[0]) < count and not all(set(stop).intersection(each) for each in made):
                tokens = next_tokens(self._logits(self._stream(fed, cache=cache)[_last_rows(fed)]))
                made, fed = [[*each, token] for each, token in zip(made, tokens, strict=True)], [[t] for t in tokens]
                advance(1)
        return [list(takewhile(lambda token: token not in stop, each)) for each in made]

    def _batches(self, prompts: Prompts) -> list[Prompts]:
        groups = grouped(range(len(prompts)), list(map(len, prompts)), _TOKENS_AT_ONCE)
        return [[prompts[number] for number in group] for group in groups]

    def _stream(
        self, prompts: Prompts, watch: Watch | None = None, depth: int | None = None, cache: DecodingCache | None = None
    ) -> Tensor:
        graph, written = self._model.graph, dict[tuple[str, int], Tensor]()

        def visit(site: str, layer: int, values: Tensor, rows: Tensor | None = None) -> None:
            streams = values.unflatten(1, (-1, graph.width))
            streams.copy_(self._steer(site, layer, streams))
            if watch and rows is not None:
                # Steps that are run one by one show a few prompts at a time.
                if (site, layer) not in written:
                    written[site, layer] = values.new_empty((pack.tokens, graph.width))
                whole = written[site, layer]
                whole[rows] = values
                values = whole
            if watch and (rows is None or rows[-1] == pack.tokens - 1):
                watch(site, layer, values)

        with self._device.computing(self._budget):
            pack = Pack(
                list(map(len, prompts)), 1, graph.streams * graph.width, self._device.place, self._sizes.in_parts
            )
            pack.cache, edits = cache, _AtWriters(graph, visit)
            embedded(graph, self._weights(), prompts, pack)
            for sublayer in self._sublayers:
                if (layer := graph.stage_of(sublayer.name)) == depth:
                    break
                sublayer.run(Workbench(self._weights(), edits, self._sizes.matrix_rows), [Tile(pack, slice(0, 1))])
                if sublayer.name == graph.by_stage[layer][-1].tap:
                    visit(RESIDUAL, layer, pack.stream[0])
            if cache:
                cache.advance(pack.lengths)
            return pack.stream[0]

    def _logits(self, stream: Tensor) -> Array:
        graph, weights = self._model.graph, self._weights()
        with self._device.computing(self._budget):
            normed = to_head(graph, weights, stream).contiguous()
            parts = [
                weights.matrix("logits", slab)(normed) for slab in slices(graph.vocab_size, self._sizes.vocabulary_rows)
            ]
            logits: Array = capped(torch.cat(parts, dim=1), graph.ops(Unembed)["logits"].cap).cpu().numpy()
        return logits

    def _weights(self) -> SweepWeights:
        return SweepWeights(self._model.weights, self._device.place)


def _last_rows(prompts: Prompts) -> list[int]:
    return list((np.cumsum([len(prompt) for prompt in prompts]) - 1).tolist())
