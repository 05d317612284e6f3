"""Steers a native family in the sweep's engine, so a quantized GGUF is used as it is and need not fit in memory."""

from collections.abc import Callable, Collection, Generator, Sequence
from functools import partial
from itertools import takewhile

import numpy as np
import torch
from torch import Tensor

from logitproof.ablation.components import Neuron, Site
from logitproof.ablation.sweep.plan import sizes_for
from logitproof.ablation.sweep.sublayers import embedded, sublayers_of, to_head
from logitproof.ablation.sweep.terms import RunSetup
from logitproof.ablation.sweep.tiles import DecodingCache, Tile
from logitproof.engines.executor import batches, run_to_end
from logitproof.engines.streamed.device import Device
from logitproof.engines.streamed.weights import DeviceWeights
from logitproof.formats.stored import Array, slices
from logitproof.formats.vectors import RESIDUAL
from logitproof.graph.graph import Graph
from logitproof.graph.operators import Unembed
from logitproof.graph.taps import layer_of
from logitproof.graph.torch_ops import capped
from logitproof.model.model import NativeModel
from logitproof.progress import progress_bar
from logitproof.steering.facts import WRITERS, native_facts
from logitproof.steering.steerable import TOKENS_AT_ONCE, Prompts, Steerable, next_tokens

Watch = Callable[[str, int, Tensor, Tensor | None], None]
"""Sees a site, its block, its values, and which rows of the batch these are if they are not all."""


class _AtWriters:
    """Shows `visit` what attention and the FFN add to the stream, at the places where a sweep makes its edits."""

    def __init__(self, graph: Graph, visit: Watch) -> None:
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
        self._weights = DeviceWeights(model.weights, self._device, self._device.budget, whole_matrices=True)
        self._sublayers = sublayers_of(model.graph)
        self._sizes = sizes_for(model.graph, self._sublayers, self._device.matrix_elements, TOKENS_AT_ONCE)

    def capture(self, prompts: Prompts, site: str, layers: Collection[int]) -> dict[int, Array]:
        found: dict[int, list[Array]] = {layer: [] for layer in layers}

        def watch(last_rows: list[int], at: str, layer: int, values: Tensor, rows: Tensor | None) -> None:
            if at == site and layer in found:
                last = values[last_rows if rows is None else torch.isin(rows, rows.new_tensor(last_rows))]
                found[layer].append(last.unflatten(1, (-1, self.facts.width)).cpu().numpy())

        for batch in batches(prompts, len, TOKENS_AT_ONCE):
            self._stream(batch, partial(watch, _last_rows(batch)), depth=max(layers) + 1)
        return {layer: np.concatenate(parts) for layer, parts in found.items()}

    def probe(self, prompts: Prompts, every_position: bool = False) -> Array:
        streams = ((self._stream(batch), _last_rows(batch)) for batch in batches(prompts, len, TOKENS_AT_ONCE))
        return self._logits(torch.cat([stream if every_position else stream[last] for stream, last in streams]))

    def generate(self, prompts: Prompts, count: int, stop: Collection[int]) -> list[list[int]]:
        cache, fed, made = DecodingCache(len(prompts)), prompts, [list[int]() for _ in prompts]
        with progress_bar("Generating", count) as advance:
            while len(made[0]) < count and not all(set(stop).intersection(each) for each in made):
                tokens = next_tokens(self._logits(self._stream(fed, cache=cache)[_last_rows(fed)]))
                made, fed = [[*each, token] for each, token in zip(made, tokens, strict=True)], [[t] for t in tokens]
                advance(1)
        return [list(takewhile(lambda token: token not in stop, each)) for each in made]

    def _stream(
        self, prompts: Prompts, watch: Watch | None = None, depth: int | None = None, cache: DecodingCache | None = None
    ) -> Tensor:
        """Returns the steered residual stream after `depth` blocks, or after all, with the prompts end to end."""
        graph = self._model.graph

        def visit(site: str, layer: int, values: Tensor, rows: Tensor | None = None) -> None:
            streams = values.unflatten(1, (-1, graph.width))
            streams.copy_(self._steer(site, layer, streams))
            if watch:
                watch(site, layer, values, rows)

        def steered_pass() -> Generator[Tensor]:
            setup = RunSetup(self._weights, _AtWriters(graph, visit), self._sizes.matrix_rows)
            pack = embedded(graph, self._weights, prompts, 1, spare=self._sizes.in_parts, cache=cache)
            yield pack.stream[0]
            for sublayer in self._sublayers:
                if (layer := graph.stage_of(sublayer.name)) == depth:
                    break
                sublayer.run(setup, [Tile(pack, slice(0, 1))])
                if sublayer.name == graph.by_stage[layer][-1].tap:
                    visit(RESIDUAL, layer, pack.stream[0])
                yield pack.stream[0]
            if cache:
                cache.advance(pack.lengths)

        with self._device.computing():
            return run_to_end({"batch": steered_pass()}, [self._weights.cache])["batch"]

    def _logits(self, stream: Tensor) -> Array:
        graph, weights = self._model.graph, self._weights
        with self._device.computing():
            normed = to_head(graph, weights, stream).contiguous()
            slabs = slices(graph.vocab_size, self._sizes.vocabulary_rows)
            logits = torch.cat([weights.matrix("logits", slab)(normed) for slab in slabs], dim=1)
            return np.asarray(capped(logits, graph.ops(Unembed)["logits"].cap).cpu())


def _last_rows(prompts: Prompts) -> list[int]:
    return list((np.cumsum([len(prompt) for prompt in prompts]) - 1).tolist())
