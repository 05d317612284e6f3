"""Gives a network of transformers random errors as large as an engine's rounding, and watches its choices."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from logitproof.engines.any_family.lazy_tensor import stored_types
from logitproof.engines.any_family.network import LazyNetwork
from logitproof.engines.any_family.values import token_axis, token_rows
from logitproof.engines.rounding import CACHE_LEVELS, Precision, Rounding, coarsest, product_precision
from logitproof.formats.stored import Array
from logitproof.formats.thresholds import threshold
from logitproof.verify.judges.noise import STEP_SIGMAS, Noise, angle_spread, cache_spread

_PRODUCTS = {"linear", "matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "einsum"}
# A recurrent layer subtracts sums of rates and multiplies their exponentials, which magnifies their last bits.
_ROUNDED = {"cumsum", "exp", "softmax", "sigmoid", "softplus"}
_ANGLES = {"cos": 0, "sin": 0, "polar": 1}
"""The functions of RoPE's angles, each with the place of the angles among its arguments."""


class Choices(TorchFunctionMode):  # type: ignore[misc]
    """Records each top-k choice of a stage, such as a router's or an indexer's."""

    def __init__(self) -> None:
        super().__init__()
        self.scores: list[Tensor] = []
        self.chosen: list[Tensor] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function.__name__ == "topk" and args[0].shape[:-1] == result[1].shape[:-1]:
            self.scores.append(args[0].clone())
            self.chosen.append(result[1].clone())
        return result

    @np.errstate(all="ignore")
    def near_ties(self, draws: Sequence["Choices"], tokens: int) -> Array:
        """Marks the tokens for which rounding as large as that of the `draws` could change a choice."""
        near = np.zeros(tokens, bool)
        for number, (scores, chosen) in enumerate(zip(self.scores, self.chosen, strict=True)):
            count, axis = chosen.shape[-1], token_axis((*scores.shape[:-1], 0), tokens)
            if axis is None or count == scores.shape[-1]:
                continue
            best, places = scores.topk(count + 1)
            moved = [(each.scores[number] - scores).gather(-1, places).nan_to_num(0, 0, 0) for each in draws]
            spread = torch.stack(moved).square().mean(dim=(0, -1)).sqrt()
            # Where even the last choice is masked, it does not matter which is taken.
            is_real = best[..., -1] > threshold("steps.masked_below")
            is_near = is_real & (best[..., -2] - best[..., -1] <= STEP_SIGMAS * 2**0.5 * spread)
            near |= token_rows(is_near.numpy(), axis).any(axis=1)
        return near


class RoundingErrors(Choices):
    """One draw of errors. It makes the `clean` run's choices, because another expert is no noise to allow for."""

    def __init__(self, noise: Noise, rounding: Rounding, clean: Choices, tokens: int) -> None:
        super().__init__()
        self._noise, self._rounding, self._clean, self._tokens = noise, rounding, clean, tokens

    @contextmanager
    def within(self, network: LazyNetwork) -> Iterator[None]:
        """Patches the network. ggml looks GELU up in a table of float16 numbers."""
        with self, ExitStack() as hooks:
            for module in network.gelus if self._rounding.like_ggml else ():
                hooks.enter_context(module.register_forward_pre_hook(lambda _, x: self._rounded(x[0], "float16")))
                hooks.enter_context(module.register_forward_hook(lambda _, __, x: self._rounded(x, "float16")))
            yield

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        if name in _PRODUCTS:
            return function(*self._factors(args), **kwargs)
        if name in _ROUNDED:
            return self._rounded(function(*args, **kwargs), "float32")
        if name in _ANGLES and args[(at := _ANGLES[name])].ndim > 1:
            return function(*args[:at], self._with_angle_errors(args[at]), **kwargs)
        if name == "topk" and len(self.chosen) < len(self._clean.chosen):
            chosen = self._clean.chosen[len(self.chosen)]
            if args[0].shape == self._clean.scores[len(self.chosen)].shape:
                self.scores.append(args[0].clone())
                self.chosen.append(chosen)
                return torch.return_types.topk((args[0].gather(-1, chosen), chosen.clone()))
        return function(*args, **kwargs)

    def _factors(self, args: Sequence[Any]) -> list[Any]:
        tensors = [each for each in args if isinstance(each, Tensor) and each.ndim > 1]
        rounding, types = self._rounding, frozenset[str]().union(*map(stored_types, tensors))
        activations = [each for each in tensors if not stored_types(each) and each.dtype == torch.float32]
        precision: Precision = rounding.products
        if types and rounding.like_ggml:
            precision = coarsest([precision, *map(product_precision, types)])
        elif not types and rounding.has_narrow_attention:
            # Which products are attention's is not known here, so all without a weight are rounded like those.
            precision = "bfloat16" if rounding.cache_type == "bf16" else "float16"
        changed = {id(each): self._rounded(each, precision) for each in activations}
        if not types and len(activations) == 2:
            changed |= self._in_attention(*(changed[id(each)] for each in activations), list(map(id, activations)))
        return [changed.get(id(each), each) for each in args]

    def _in_attention(self, first: Tensor, cached: Tensor, keys: Sequence[int]) -> dict[int, Tensor]:
        rounding = self._rounding
        are_probabilities = first.shape[-2:] == (self._tokens, self._tokens)
        if rounding.flash_attention and are_probabilities:
            # Flash attention on a CPU adds up the values in float16.
            growth = np.sqrt(
                np.arange(self._tokens, dtype=np.float32)[:, None] / threshold("noise.keys_for_flash_error")
            )
            first = torch.from_numpy(self._noise.of_rounding(first.numpy(), "float16", growth))
        if levels := CACHE_LEVELS.get(rounding.cache_type):
            heads = (cached if are_probabilities else cached.mT).numpy()
            spread = cache_spread(heads.reshape(-1, heads.shape[-1]), levels).reshape(heads.shape)
            noisy = torch.from_numpy(self._noise.of_size(heads, spread))
            cached = noisy if are_probabilities else noisy.mT
        return dict(zip(keys, (first, cached), strict=True))

    def _rounded(self, values: Tensor, precision: Precision) -> Tensor:
        if values.dtype != torch.float32 or not (values.ndim and values.numel()):
            return values
        noisy = self._noise.of_rounding(values.numpy(), coarsest([precision, self._rounding.everywhere]))
        return torch.from_numpy(noisy.astype(np.float32, copy=False))

    def _with_angle_errors(self, angles: Tensor) -> Tensor:
        """Each side rounds an angle in its own way, by more at a later position. The largest angle is the position."""
        positions = angles.abs().amax(dim=-1, keepdim=True).numpy()
        return torch.from_numpy(self._noise.of_size(angles.numpy(), positions * np.float32(angle_spread())))
