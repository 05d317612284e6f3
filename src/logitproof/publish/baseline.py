"""Keeps a source's predictions on disk, so that it runs once however many files are compared with it."""

import math
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from logitproof.errors import InputError
from logitproof.formats.sizes import format_size
from logitproof.formats.stored import Array
from logitproof.progress import progress_bar
from logitproof.publish.chunks import counted_positions
from logitproof.results.vectors import cosine_distance

_VALUES_AT_ONCE = 2**21
# Its probability is zero in float32, and float16 holds it.
_LOWEST_LOGIT = -1000.0


@dataclass(frozen=True)
class Loss:
    """What a file loses against its source. Each array is `[chunks, positions]`."""

    distance: Array
    """KL(source ‖ file) in nats, or for an encoder the cosine distance of each chunk's vector."""
    same_top: Array | None = None
    perplexity: float | None = None

    @property
    def mean(self) -> float:
        return float(self.distance.mean())


class Baseline:
    def __init__(self, outputs: Iterable[Array], chunks: Array, vocab_size: int, folder: Path) -> None:
        """Only the first `vocab_size` logits count, because a checkpoint may pad its vocabulary."""
        self._path, self._vocab_size = folder / "baseline", vocab_size
        self._next_tokens = torch.from_numpy(chunks[:, 1:][:, counted_positions(chunks.shape[1])].copy())
        if (size := 2 * vocab_size * self._next_tokens.numel()) > shutil.disk_usage(folder).free:
            raise InputError(f"the source's predictions need {format_size(size)} in {folder.parent}; run fewer chunks")
        self._top, self._surprise = torch.empty_like(self._next_tokens), torch.empty(self._next_tokens.shape)
        with self._path.open("wb") as file:
            for rows, logits in self._in_pieces(outputs, "Running the source"):
                if logits.isnan().any() or not logits.amax(dim=-1).isfinite().all():
                    raise InputError("the source's logits are not finite on this text, so it has a damaged weight")
                largest, self._top.view(-1)[rows] = logits.max(dim=-1)
                self._surprise.view(-1)[rows] = self._surprise_of(logits.log_softmax(dim=-1), rows)
                # Counted from the largest, the logits that matter lose least to float16.
                file.write((logits - largest[:, None]).clamp_(min=_LOWEST_LOGIT).half().numpy().data)

    @property
    def perplexity(self) -> float:
        return _perplexity(self._surprise)

    def loss(self, outputs: Iterable[Array], label: str) -> Loss:
        kl, surprise, top = torch.empty_like(self._surprise), torch.empty_like(self._surprise), self._top.clone()
        with self._path.open("rb") as file:
            for rows, logits in self._in_pieces(outputs, label):
                stored = torch.from_numpy(np.fromfile(file, np.float16, logits.numel())).view(logits.shape)
                wanted, found = stored.double().log_softmax(dim=-1), logits.double().log_softmax(dim=-1)
                kl.view(-1)[rows] = (wanted.exp() * (wanted - found.clamp(min=_LOWEST_LOGIT))).sum(dim=-1)
                surprise.view(-1)[rows], top.view(-1)[rows] = self._surprise_of(found, rows), logits.argmax(dim=-1)
        kl = kl.double().nan_to_num(math.inf, math.inf).clamp(min=0)
        return Loss(kl.numpy(), (top == self._top).numpy(), _perplexity(surprise))

    def _in_pieces(self, outputs: Iterable[Array], label: str) -> Iterable[tuple[slice, Tensor]]:
        done = 0
        with progress_bar(label, self._next_tokens.numel()) as advance:
            for output in outputs:
                logits = torch.from_numpy(output)[:, : self._vocab_size]
                for piece in logits.split(max(1, _VALUES_AT_ONCE // self._vocab_size)):
                    yield slice(done, done := done + len(piece)), piece
                    advance(len(piece))
        assert done == self._next_tokens.numel()

    def _surprise_of(self, log_probabilities: Tensor, rows: slice) -> Tensor:
        return -log_probabilities.gather(-1, self._next_tokens.view(-1, 1)[rows])[:, 0]


class PooledBaseline:
    """Keeps an encoder's outputs, which are one vector for each chunk."""

    def __init__(self, outputs: Iterable[Array]) -> None:
        self._vectors = list(outputs)

    def loss(self, outputs: Iterable[Array], label: str) -> Loss:
        return Loss(np.array([[cosine_distance(*pair)] for pair in zip(self._vectors, outputs, strict=True)]))


def _perplexity(surprise: Tensor) -> float:
    return float(surprise.double().mean().exp())
