"""Makes the random errors of `judges/noise.py` for PyTorch's tensors, fast enough for every value of a large model."""

import math
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from logitproof.engines.rounding import Precision
from logitproof.verify.judges.noise import STEP_SIGMAS, float32_spread
from logitproof.verify.tolerances import step_profile

_LEAST_POOL = 2**18


class TensorNoise:
    """Drawing numbers takes longer than the rest of a pass, so each error is a stretch of one long, fixed draw."""

    def __init__(self, seed: int, magnified: float = 1) -> None:
        self._random, self._magnified = np.random.default_rng(seed), magnified

    def unit(self, like: Tensor) -> Tensor:
        """Returns errors with a standard deviation of 1. They must not be changed in place."""
        pool = _pool(max(_LEAST_POOL, 2 ** math.ceil(math.log2(2 * like.numel() or 1))))
        first = int(self._random.integers(len(pool) - like.numel()))
        return pool[first : first + like.numel()].view(like.shape)

    def of_size(self, x: Tensor, spread: Tensor) -> Tensor:
        """What is not finite stays so."""
        return torch.addcmul(x, self.unit(x), spread.nan_to_num(0, 0, 0), value=self._magnified)

    def of_rounding(self, x: Tensor, precision: Precision, growth: Tensor | None = None) -> Tensor:
        if x.dtype != torch.float32 or not (x.ndim and x.numel()):
            return x
        if precision == "float32":
            return self.unit(x).mul(self._magnified * float32_spread(x.shape[-1])).add_(1).mul_(x)
        profile = step_profile(precision)
        blocks = x.abs().unflatten(-1, (-1, 1 if x.shape[-1] % profile.block else profile.block))
        sizes = blocks.amax(dim=-1, keepdim=True) if blocks.shape[-1] > 1 else blocks
        sizes = sizes.clamp(min=profile.smallest_normal).mul_(profile.limit / STEP_SIGMAS).nan_to_num_(0, 0, 0)
        # A zero is not rounded. Its sign is a mask that needs no cast and no new memory.
        spread = blocks.sign_().mul_(sizes).flatten(-2)
        return torch.addcmul(x, self.unit(x), spread if growth is None else spread.mul_(growth), value=self._magnified)


@lru_cache(maxsize=8)
def _pool(size: int) -> Tensor:
    return torch.rand(size, generator=torch.Generator().manual_seed(size)).sub_(0.5).mul_(12**0.5)
