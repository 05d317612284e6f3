"""Runs a GGUF of any architecture in the worker."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import psutil
from gguf import GGMLQuantizationType

from logitproof.engines.cores import usable_cores
from logitproof.engines.llamacpp.loading import load
from logitproof.engines.llamacpp.nodes import Key, ScaleAndMask
from logitproof.engines.llamacpp.process import Worker, require_llamacpp
from logitproof.errors import InputError
from logitproof.formats.stored import Array
from logitproof.model.model import ModelFiles
from logitproof.model.pooling import GGUF_POOLINGS


class Runner:
    def __init__(self, model: ModelFiles, cache_type: str) -> None:
        require_llamacpp("the llamacpp backend")
        if model.gguf is None:
            raise InputError(f"{model.path}: llama.cpp runs GGUF files; make one with `logitproof convert`")
        self._model, self._file = model, model.gguf
        self.cache_type = GGMLQuantizationType[cache_type.upper()]
        self.worker: Worker | None = None
        self._pooling, self._has_logits = 0, True
        self.control: dict[int, Array] = {}
        """A control vector, by block, for the contexts that are emptied from now on."""

    def pool(self, kind: str, has_logits: bool) -> None:
        """From now on, llama.cpp also makes one vector of a prompt. That is the result of a model without logits."""
        self._pooling, self._has_logits = GGUF_POOLINGS[kind], has_logits

    def empty_context(self, capacity: int) -> None:
        self._running().call("empty_context", capacity, int(self.cache_type), usable_cores(), self._pooling)
        # llama.cpp's buffer starts at block 1.
        rows = np.zeros((self._model.extent.layers - 1 if self.control else 0, self._model.extent.width), np.float32)
        for layer, direction in self.control.items():
            rows[layer - 1] = direction
        self._running().call("control", rows)

    def decode(
        self,
        token_ids: Sequence[int],
        start: int,
        watched: Collection[Key],
        take: Callable[[Key, Array, ScaleAndMask | None], None],
    ) -> Array:
        """Hands each watched node to `take`, and returns the logits or an encoder's vector."""
        logits: list[Array] = []

        def on_item(item: tuple[Key | None, Array, Any]) -> None:
            key, values, softmax = item
            if key is None:
                logits.append(values)
            else:
                take(key, values, softmax)

        tokens = [int(token) for token in token_ids]
        self._running().call("decode", tokens, start, set(watched), self._has_logits, on_item=on_item)
        return logits.pop()

    def logits(self, token_ids: Sequence[int]) -> Array:
        self.empty_context(len(token_ids))
        return self.decode(token_ids, 0, (), lambda *_: None)

    def start(self) -> None:
        self._running()

    def close(self) -> None:
        if self.worker:
            self.worker.close()

    def _running(self) -> Worker:
        if self.worker is None or self.worker.closed:
            # Repacking gives the kernels that users run, but it copies the weights out of the mapped file.
            repack = sum(path.stat().st_size for path in self._model.files) < psutil.virtual_memory().total / 4
            self.worker = Worker()
            load(self.worker, self._file, vocabulary_only=False, repack=repack)
        return self.worker
