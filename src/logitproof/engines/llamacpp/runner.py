"""Runs a GGUF of any architecture in a process of the pinned llama.cpp, or of the user's own build."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np
import psutil
from gguf import GGMLQuantizationType

from logitproof.engines.cores import usable_cores
from logitproof.engines.feeds import PLAIN, Feed
from logitproof.engines.llamacpp.build import Build
from logitproof.engines.llamacpp.loading import Overrides, load
from logitproof.engines.llamacpp.node import NodeKey, Take
from logitproof.engines.llamacpp.process import (
    Process,
    Worker,
    gpus_of,
    llamacpp_installed,
    require_llamacpp,
    start_process,
)
from logitproof.engines.llamacpp.protocol import ContextSettings
from logitproof.engines.rounding import CACHE_LEVELS, Rounding
from logitproof.errors import BuildLoadError, EngineError, InputError, LoadError
from logitproof.formats.stored import Array
from logitproof.formats.traces import CacheType
from logitproof.model.model import ModelFiles
from logitproof.model.pooling import GGUF_POOLINGS

_SHIFT = 7


class Runner:
    def __init__(
        self, model: ModelFiles, cache_type: CacheType, flash_attention: bool = False, build: Build | None = None
    ) -> None:
        if build is None:
            require_llamacpp("the llamacpp backend")
        if model.gguf is None:
            raise InputError(f"{model.path}: llama.cpp runs GGUF files; make one with `logitproof convert`")
        self._model, self.file, self.build = model, model.gguf, build
        # llama.cpp quantizes the cached values only for flash attention.
        flash_attention |= cache_type in CACHE_LEVELS
        self._rounding = Rounding(like_ggml=True, cache_type=cache_type, flash_attention=flash_attention)
        self.worker: Process | None = None
        self._pooling, self._has_logits = 0, True
        self._first_row = 0
        """Where the last sequence started in the latest batch."""
        self.control: dict[int, Array] = {}
        """A control vector, by block, for the contexts that are emptied from now on."""
        self.overrides: Overrides = {}
        """The keys that the pinned build takes in place of the file's own, when it next loads the file."""
        self.gpus = gpus_of(build) if build else []

    def rounding(self, feed: Feed = PLAIN) -> Rounding:
        own = replace(self._rounding, cache_type="f16", flash_attention=True) if feed.defaults else self._rounding
        # A GPU's kernels may take any step in float16 or TF32, which has as many digits.
        return replace(own, everywhere="float16") if self.gpus else own

    def pool(self, kind: str, has_logits: bool) -> None:
        """Makes llama.cpp pool each prompt into one vector, which is the result of a model without logits."""
        self._pooling, self._has_logits = GGUF_POOLINGS[kind], has_logits

    def empty_context(self, capacity: int, feed: Feed = PLAIN) -> None:
        rounding = self.rounding(feed)
        settings = ContextSettings(
            capacity=capacity,
            batch=max(feed.chunks, default=capacity),
            sequences=2 if feed.beside else 1,
            cache_type=int(GGMLQuantizationType[rounding.cache_type.upper()]),
            flash_attention=-1 if feed.defaults else int(rounding.flash_attention),
            threads=usable_cores(),
            # A vector of one call's tokens would mean nothing.
            pooling=self._pooling if len(feed.chunks) < 2 else 0,
        )
        process = self.start()
        try:
            process.ask("empty_context", *settings)
        except EngineError as error:
            if rounding.has_quantized_cache and "could not create a context" in str(error):
                raise InputError(
                    f"llama.cpp cannot keep a {rounding.cache_type} KV cache for this model, because that takes heads "
                    "of a multiple of 32 values; choose another --cache-type"
                ) from error
            raise
        if self.build is None:
            # llama.cpp's buffer starts at block 1.
            rows = np.zeros(
                (self._model.extent.layers - 1 if self.control else 0, self._model.extent.width), np.float32
            )
            for layer, direction in self.control.items():
                rows[layer - 1] = direction
            process.ask("control", *rows.shape, payload=rows.tobytes())

    def decode(
        self,
        sequences: Sequence[Sequence[int]],
        start: int,
        watched: Collection[NodeKey] = (),
        take: Take = lambda *_: None,
        rows: Sequence[int] | None = None,
        *,
        drops_rows: bool = False,
    ) -> Array:
        """Hands each watched node to `take`, and returns the last sequence's logits at `rows`, or its vector.

        With `drops_rows`, llama.cpp makes no other logits, and its last nodes have no other rows.
        """
        process, rows = self.start(), range(len(sequences[-1])) if rows is None else rows
        process.decode(sequences, start, set(watched), take, set(rows) if drops_rows and self._has_logits else None)
        self._first_row = sum(map(len, sequences[:-1]))
        if not self._has_logits:
            return np.frombuffer(process.ask("pooled", len(sequences) - 1)[0], np.float32)[None]
        return self.read_logits(rows)

    def read_logits(self, rows: Sequence[int]) -> Array:
        """Returns some rows of the logits that the latest call has made of its last sequence."""
        if not rows:
            return np.empty((0, 0), np.float32)
        (content,) = self.start().ask("logits", *(self._first_row + row for row in rows))
        return np.frombuffer(content, np.float32).reshape(len(rows), -1)

    def feed(
        self,
        token_ids: Sequence[int],
        feed: Feed,
        watch: Callable[[int], tuple[Collection[NodeKey], Take]],
        rows: Array | None = None,
    ) -> Array | None:
        """Returns the logits at `rows` or else at the feed's outputs, or None if this model's cache cannot be shifted.

        `watch` takes the number of tokens in a call. With another sequence beside them, ours are the second half.
        """
        results = list(self.calls(token_ids, feed, watch, rows))
        return None if results[-1] is None else np.concatenate([each for each in results if each is not None])

    def calls(
        self,
        token_ids: Sequence[int],
        feed: Feed,
        watch: Callable[[int], tuple[Collection[NodeKey], Take]],
        rows: Array | None = None,
    ) -> Iterator[Array | None]:
        """Does the work of `feed`, and yields each call's logits. It ends with None if the cache cannot be shifted."""
        self.empty_context(feed.start + len(token_ids) + (2 * _SHIFT if feed.shifted else 0), feed)
        sequences, first = [token_ids[::-1], token_ids] if feed.beside else [token_ids], 0
        for size in feed.chunks:
            early = _SHIFT if feed.shifted and not first else 0
            chosen = [row for row in feed.outputs_between(first, first + size) if rows is None or first + row in rows]
            call = [each[first : first + size] for each in sequences]
            watched, take = watch(size * len(call))
            result = self.decode(call, feed.start + first + early, watched, take, chosen, drops_rows=bool(feed.outputs))
            if len(result):
                yield result
            if early:
                self.decode([token_ids[:2]], size + early)
                if not any(self.start().ask("shift", size + early, -early)[0]):
                    yield None
                    return
            first += size

    def logits(self, token_ids: Sequence[int]) -> Array:
        self.empty_context(len(token_ids))
        return self.decode([token_ids], 0)

    def encode(self, text: str, add_special: bool) -> list[int]:
        return self.start().tokenize(text, add_special=add_special, parse_special=True)

    def close(self) -> None:
        if self.worker:
            self.worker.close()

    def start(self) -> Process:
        """Returns the process, in which the file is loaded if it is not yet."""
        if self.worker is None or self.worker.closed:
            # Repacking gives the kernels that users run, but it copies the weights out of the mapped file.
            repack = sum(path.stat().st_size for path in self._model.files) < psutil.virtual_memory().total / 4
            self.worker = start_process(self.build)
            try:
                load(self.worker, self.file, vocabulary_only=False, repack=repack, overrides=self.overrides)
            except LoadError as error:
                if self.build is None:
                    raise
                # If the pinned build refuses the file too, its own error is raised here.
                if llamacpp_installed():
                    with Worker() as pinned:
                        load(pinned, self.file, vocabulary_only=False)
                raise BuildLoadError(str(error)) from error
        return self.worker


def usual_feeds(tokens: int, *, has_cache: bool, with_shift: bool) -> list[Feed]:
    """Returns short feeds whose calls read what earlier ones have cached, or none for a prompt too short to split."""

    def calls(most: int, *shares: float) -> tuple[int, ...]:
        count = min(tokens, most)
        singles = min(3, count - len(shares) - 1)
        sizes = [max(1, int(share * (count - singles))) for share in shares]
        return (*sizes, count - singles - sum(sizes), *[1] * singles) if has_cache else (count,)

    if tokens < 4:
        return []
    split = Feed(label="split across calls and then decoded token by token", chunks=calls(24, 0.6))
    beside = Feed(label="beside another sequence in each batch", chunks=calls(12), beside=True)
    # Flash attention has other kernels for 64 queries or more.
    defaults = Feed(label="with a float16 cache and flash attention", chunks=calls(72), defaults=True)
    shifted = Feed(label="after a context shift", chunks=calls(24, 0.6), shifted=True)
    if not has_cache:
        return [beside, defaults]
    feeds = [split, beside, defaults, _with_few_outputs(min(tokens, 16))]
    return [*feeds, shifted] if with_shift else feeds


def _with_few_outputs(tokens: int) -> Feed:
    """Makes three calls. They ask for no logits, for those of every other token, and for the last token's."""
    first, last = max(1, tokens // 8), tokens // 4
    return Feed(
        label="with the logits of only a few tokens asked for",
        chunks=(first, tokens - first - last, last),
        outputs=(*range(first + 1, tokens - last, 2), tokens - 1),
    )
