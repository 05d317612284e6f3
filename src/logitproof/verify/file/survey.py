"""Reads a large model's matrices for the file leg's passes, and does all other work on a slab while it is at hand.

That is the comparison with the source, with its order test, and the sketch by which the engine's products are judged.
"""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from logitproof.engines.cores import side_by_side, threads_of_a_worker
from logitproof.engines.shared_products import SharedProduct
from logitproof.engines.streamed.device import Device
from logitproof.engines.streamed.matrices import ROW_STEP, Matrix
from logitproof.formats.blocks import openmp_threads
from logitproof.formats.stored import Array
from logitproof.graph.sketch import Sketch
from logitproof.model.model import NativeModel
from logitproof.verify.file.weights.rounding import LEAST_BRIEF_WEIGHTS, WeightMatch, WeightMeter, WeightPair

FILE, SOURCE = 0, 1
"""The numbers of the two models."""


@dataclass(frozen=True)
class _Matrix:
    """All that is to be done with one of the file's matrices and with its source."""

    name: str
    inputs: dict[int, torch.Tensor]
    products: dict[int, Array]
    pair: WeightPair | None
    is_sketched: bool


class Survey:
    def __init__(self, file: NativeModel, source: NativeModel | None, *, sketches: bool) -> None:
        self._models, self._sketches = [file, source] if source else [file], sketches
        self._seen: set[str] = set()
        self.matches: dict[WeightPair, WeightMatch] = {}
        """The comparisons that need not be made again."""

    @contextmanager
    def multiplying(self) -> Iterator[SharedProduct]:
        """Yields a function that multiplies rows with the matrices whose names they have."""
        with Device("cpu").computing(), side_by_side() as pool:
            yield partial(self._multiply, pool)

    def _multiply(
        self, pool: Executor, inputs: Mapping[str, Mapping[int, Sequence[Array]]]
    ) -> dict[str, dict[int, Array]]:
        matrices = [self._planned(name, rows) for name, rows in inputs.items()]
        lazy = self._models[FILE].weights.lazy
        reading = [pool.map(partial(self._read, each), lazy[each.name].read_slabs()) for each in matrices]
        for matrix, slabs in zip(matrices, reading, strict=True):
            meter, sketch = next(slabs)
            for later_meter, later_sketch in slabs:
                if meter and later_meter:
                    meter.extend(later_meter)
                if sketch and later_sketch:
                    sketch += later_sketch
            if sketch:
                self._models[FILE].weights.keep_sketch(matrix.name, sketch)
            # A weight that differs is measured again in full.
            if matrix.pair and meter and (match := meter.match()).comparison.within_limit:
                self.matches[matrix.pair] = match
        return {each.name: each.products for each in matrices}

    def _planned(self, name: str, inputs: Mapping[int, Sequence[Array]]) -> _Matrix:
        file, is_new = self._models[FILE].weights, name not in self._seen
        self._seen.add(name)
        (height, width), products, padded = file.lazy[name].shape, {}, {}
        for model, runs in inputs.items():
            products[model] = np.empty((count := sum(map(len, runs)), height), np.float32)
            padded[model] = torch.from_numpy(np.concatenate([*runs, np.zeros((-count % ROW_STEP, width), np.float32)]))
        is_sketched = is_new and self._sketches and file.has_room_for_sketch(name)
        return _Matrix(name, padded, products, self._pair(name) if is_new else None, is_sketched)

    def _pair(self, name: str) -> WeightPair | None:
        # A packed matrix is held to its own levels, which a slab of values does not show.
        if len(self._models) == 1 or self._models[FILE].weights.lazy[name].stored.is_packed:
            return None
        file, source = self._models
        if name == "logits" and file.settings.tied_head and source.settings.tied_head:
            name = "embed"
        importance = bool(file.gguf and file.gguf.has_importance_matrix)
        return WeightPair(name, source.weights.lazy[name], file.weights.lazy[name], importance)

    def _read(self, matrix: _Matrix, rows: slice) -> tuple[WeightMeter | None, Sketch | None]:
        weights = [model.weights.lazy[matrix.name] for model in self._models]
        needed = {FILE, SOURCE} if matrix.pair else {FILE, *matrix.inputs}
        slabs = {model: weights[model].rows(rows) for model in needed}
        meter = sketch = None
        if matrix.pair:
            meter = WeightMeter(matrix.pair, brief=weights[FILE].size >= LEAST_BRIEF_WEIGHTS)
            meter.add(slabs[SOURCE], slabs[FILE])
        if matrix.is_sketched:
            sketch = Sketch.of_slab(slabs[FILE], rows, weights[FILE].shape[0])
        with openmp_threads(threads_of_a_worker()):
            for model, x in matrix.inputs.items():
                product = matrix.products[model]
                product[:, rows] = Matrix(torch.from_numpy(np.require(slabs[model], None, "A")))(x)[: len(product)]
        return meter, sketch
