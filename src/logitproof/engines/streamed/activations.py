"""Holds a pass's values and gradients between sublayers: in memory while there is room, and then on disk."""

from collections.abc import Hashable
from itertools import count
from pathlib import Path

import numpy as np
import torch
from torch import Tensor


class ActivationStore:
    def __init__(self, folder: Path, place: torch.device, room: int) -> None:
        self._folder, self._place, self._room = folder, place, room
        self._held: dict[Hashable, Tensor | Path] = {}
        self._numbers = count()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._held

    def __getitem__(self, key: Hashable) -> Tensor:
        held = self._held[key]
        return torch.from_numpy(np.load(held)).to(self._place) if isinstance(held, Path) else held

    def __setitem__(self, key: Hashable, values: Tensor) -> None:
        self.discard(key)
        if values.nbytes <= self._room:
            self._room -= values.nbytes
            self._held[key] = values
        else:
            self._held[key] = path = self._folder / f"{next(self._numbers)}.npy"
            np.save(path, values.cpu().numpy())

    def discard(self, key: Hashable) -> None:
        if isinstance(held := self._held.pop(key, None), Path):
            held.unlink()
        elif held is not None:
            self._room += held.nbytes
