"""Steers a native family in the sweep's engine, so a quantized GGUF is used as it is and need not fit in memory."""

from collections.abc import Callable, Collection
from itertools import takewhile

import numpy as np
import torch
from torch import Tensor

from logitproof.ablation.components import Site
from logitproof.ablation.sweep.device import Device
from logitproof.ablation.sweep.matrices import Matrix, PackedWeight, vector
from logitproof.ablation.sweep.plan import grouped, sizes_for
from logitproof.ablation.sweep.sublayers import embedded, normalized, sublayer_at
from logitproof.ablation.sweep.tiles import KeyValueCache, Tile, slices
from logitproof.formats.stored import Array
from logitproof.formats.vectors import ATTENTION_WRITER, FFN_WRITER, RESIDUAL
from logitproof.graph.torch_ops import capped
from logitproof.model.model import Model
from logitproof.progress import progress_bar
from logitproof.steering.facts import native_facts
from logitproof.steering.steerable import Prompts, Steerable, next_tokens

Watch = Callable[[str, int, Tensor], None]

_WRITERS = {"attn": ATTENTION_WRITER, "ffn": FFN_WRITER}
_TOKENS_AT_ONCE = 2048


class _AtWriters:
    def __init__(self, visit: Watch) -> None:
        self._visit = visit

    def apply(self, site: Site, tile: Tile, values: Tensor, column: int = 0, rows: Tensor | None = None) -> None:
        if site.kind in _WRITERS:
            self._visit(_WRITERS[site.kind], site.layer, values)


class NativeSteerable(Steerable):
    def __init__(self, model: Model) -> None:
        super().__init__(native_facts(model))
        self._model, self._device = model, Device("cpu")
        self._sizes = sizes_for(model, self._device.matrix_elements, _TOKENS_AT_ONCE)

    def capture(self, prompts: Prompts, site: str, layers: Collection[int]) -> dict[int, Array]:
        found: dict[int, list[Array]] = {layer: [] for layer in layers}
        for batch in self._batches(prompts):

            def watch(at: str, layer: int, values: Tensor, batch: Prompts = batch) -> None:
                if at == site and layer in found:
                    found[layer].append(values[_last_rows(batch), None].numpy())

            self._stream(batch, watch, depth=max(layers) + 1)
        return {layer: np.concatenate(parts) for layer, parts in found.items()}

    def probe(self, prompts: Prompts, every_position: bool = False) -> Array:
        streams = ((self._stream(batch), _last_rows(batch)) for batch in self._batches(prompts))
        return self._logits(torch.cat([stream if every_position else stream[last] for stream, last in streams]))

    def generate(self, prompts: Prompts, count: int, stop: Collection[int]) -> list[list[int]]:
        cache, fed, made = KeyValueCache(len(prompts)), prompts, [list[int]() for _ in prompts]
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
        self, prompts: Prompts, watch: Watch | None = None, depth: int | None = None, cache: KeyValueCache | None = None
    ) -> Tensor:
        def visit(site: str, layer: int, values: Tensor) -> None:
            values.copy_(self._steer(site, layer, values))
            if watch:
                watch(site, layer, values)

        place = self._device.place
        with self._device.computing(0):
            pack = embedded(self._model, prompts, 1, self._sizes, place)
            pack.cache = cache
            for step in range(2 * (depth or self.facts.layers)):
                sublayer_at(self._model, step, self._sizes, place, _AtWriters(visit)).run([Tile(pack, slice(0, 1))])
                if step % 2:
                    visit(RESIDUAL, step // 2, pack.stream[0])
            if cache:
                cache.advance(pack.lengths)
            return pack.stream[0]

    def _logits(self, stream: Tensor) -> Array:
        spec, weights, place = self._model.spec, self._model.weights, self._device.place
        with self._device.computing(0):
            normed = normalized(stream, vector(weights, "final_norm", place), spec.norm_epsilon)
            slabs = slices(spec.vocab_size, self._sizes.vocabulary_rows)
            parts = [Matrix(PackedWeight(weights, "logits", place, slab).values())(normed) for slab in slabs]
            logits: Array = capped(torch.cat(parts, dim=1), spec.logit_cap).numpy()
        return logits


def _last_rows(prompts: Prompts) -> list[int]:
    return list((np.cumsum([len(prompt) for prompt in prompts]) - 1).tolist())
