"""Keeps a sweep's place on disk, so that an interrupted one goes on from there."""

import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import astuple, dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from logitproof.formats.files import replacing

SECONDS_BETWEEN_SAVES = 4.0
# However slow the disk, saving then takes at most 2% of the time.
_WORK_PER_SAVE = 50


@dataclass(frozen=True)
class ResumePoint:
    room: int
    """The memory that the plan was made for."""
    wave: int = 0
    step: int = 0
    """The next sublayer."""


class ResumeState:
    def __init__(self, path: Path | None) -> None:
        """The path must stand for the model, the prompts, the settings and the code."""
        self._path, self._due = path, time.monotonic() + SECONDS_BETWEEN_SAVES

    def place(self) -> ResumePoint | None:
        """Returns None if nothing was saved, or if the file was cut short, as by a loss of power."""
        with suppress(OSError, EOFError, ValueError):
            if self._path and self._path.stat().st_size == (header := np.load(self._path))[0]:
                return ResumePoint(*header[1:].tolist())
        return None

    def save_if_due(self, place: ResumePoint, tensors: Iterable[Tensor]) -> None:
        if self._path is None or (start := time.monotonic()) < self._due:
            return
        # A full disk costs the chance to resume, which is no reason to give up the sweep.
        with suppress(OSError), replacing(self._path) as scratch, scratch.open("wb") as file:
            np.save(file, [0, *astuple(place)])
            for tensor in tensors:
                np.save(file, tensor.cpu().numpy())
            size = file.tell()
            file.seek(0)
            np.save(file, [size, *astuple(place)])
        end = time.monotonic()
        self._due = end + SECONDS_BETWEEN_SAVES + _WORK_PER_SAVE * (end - start)

    def restore(self, tensors: Iterable[Tensor]) -> None:
        assert self._path
        with self._path.open("rb") as file:
            np.load(file)
            for tensor in tensors:
                tensor.copy_(torch.from_numpy(np.load(file)))
