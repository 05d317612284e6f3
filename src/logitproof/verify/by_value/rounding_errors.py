"""Runs a stage of transformers' network as it is, and again with random errors as large as an engine's rounding."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from logitproof.engines.any_family.lazy_tensor import LazyTensor, stored_types
from logitproof.engines.any_family.network import LazyNetwork
from logitproof.engines.any_family.values import token_axis, token_rows
from logitproof.engines.rounding import CACHE_LEVELS, Precision, Rounding, coarsest, product_precision
from logitproof.formats.stored import Array
from logitproof.formats.thresholds import threshold
from logitproof.verify.by_value.tensor_noise import TensorNoise
from logitproof.verify.judges.int8_rounding import RoundedRows
from logitproof.verify.judges.noise import STEP_SIGMAS, angle_spread, cache_spread
from logitproof.verify.tolerances import step_profile

LEAST_WEIGHTS_TO_ESTIMATE = 2**18
_PRODUCTS = {"linear", "matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "einsum"}
# A recurrent layer subtracts sums of rates and multiplies their exponentials, which magnifies their last bits.
_ROUNDED = {"cumsum", "exp", "sigmoid", "softplus"}
_ANGLES = {"cos": 0, "sin": 0, "polar": 1}
"""The functions of RoPE's angles, each with the place of the angles among its arguments."""


class CleanRun(TorchFunctionMode):  # type: ignore[misc]
    """Records each top-k choice, such as a router's or an indexer's, and each product with a large matrix."""

    def __init__(self) -> None:
        super().__init__()
        self.scores: list[Tensor] = []
        self.chosen: list[Tensor] = []
        self.products: list[tuple[Tensor, Tensor]] = []
        """Each product's input and its result."""
        self.is_recurrent = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **(kwargs or {})), function.__name__
        # The chunked form of a delta net sums its rates of decay.
        self.is_recurrent |= name == "cumsum" and result.is_floating_point()
        if name == "topk" and args[0].shape[:-1] == result[1].shape[:-1]:
            self.scores.append(args[0].clone())
            self.chosen.append(result[1].clone())
        elif _is_large_product(name, args):
            self.products.append((args[0].clone(), result.clone()))
        return result

    def near_ties(self, draws: Sequence["NoisyRun"], tokens: int) -> Array:
        """Marks the tokens for which rounding as large as that of the `draws` could change a choice."""
        near = np.zeros(tokens, bool)
        for number, (scores, chosen) in enumerate(zip(self.scores, self.chosen, strict=True)):
            count, axis = chosen.shape[-1], token_axis((*scores.shape[:-1], 0), tokens)
            noisy = [each.scores[number] for each in draws if len(each.scores) > number]
            if axis is None or count == scores.shape[-1] or not noisy:
                continue
            best, places = scores.topk(count + 1)
            moved = torch.stack([(each - scores).gather(-1, places[..., -2:]).nan_to_num(0, 0, 0) for each in noisy])
            spread = moved.square().mean(dim=(0, -1)).sqrt()
            # Where even the last choice is masked, it does not matter which is taken.
            is_real = best[..., -1] > threshold("steps.masked_below")
            is_near = is_real & (best[..., -2] - best[..., -1] <= STEP_SIGMAS * 2**0.5 * spread)
            near |= token_rows(is_near.numpy(), axis).any(axis=1)
        return near


class NoisyRun(TorchFunctionMode):  # type: ignore[misc]
    """One draw of errors. It makes the `clean` run's choices, because another expert is no noise to allow for."""

    def __init__(self, noise: TensorNoise, rounding: Rounding, clean: CleanRun, tokens: int) -> None:
        super().__init__()
        self._noise, self._rounding, self._clean, self._tokens = noise, rounding, clean, tokens
        self._products = iter(clean.products)
        self._unpaired: dict[int, Precision] = {}
        """The precision of each product whose result the engine has not shown, by that result's address."""
        self.scores: list[Tensor] = []

    def note_pair(self, value: Array) -> None:
        self._unpaired.pop(value.ctypes.data, None)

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
            return self._product(function, args, kwargs)
        if name in _ROUNDED:
            return self._rounded(function(*args, **kwargs), "float32")
        if name in _ANGLES and (angles := args[_ANGLES[name]]).ndim > 1:
            # Each side rounds an angle in its own way, by more at a later position. The largest angle is the position.
            spread = angles.abs().amax(dim=-1, keepdim=True) * angle_spread()
            return function(*args[: _ANGLES[name]], self._noise.of_size(angles, spread), **kwargs)
        if name == "topk" and [args[0].shape] == [x.shape for x in self._clean.scores[len(self.scores) :][:1]]:
            chosen = self._clean.chosen[len(self.scores)]
            self.scores.append(args[0].clone())
            return torch.return_types.topk((args[0].gather(-1, chosen), chosen.clone()))
        return function(*args, **kwargs)

    def _product(self, function: Any, args: Sequence[Any], kwargs: Any) -> Tensor:
        tensors = [each for each in args if isinstance(each, Tensor) and each.ndim > 1]
        rounding, types = self._rounding, frozenset[str]().union(*map(stored_types, tensors))
        if not types and len(tensors) == len(args) == 2 and self._tokens in (args[0].shape[-2], args[1].shape[-1]):
            return self._in_attention(function, *args)
        precision = coarsest([rounding.products, *map(product_precision, types if rounding.like_ggml else ())])
        result = self._with_rounded_inputs(function, args, kwargs, precision)
        if types:
            self._unpaired[result.data_ptr()] = precision
        return result

    def _with_rounded_inputs(self, function: Any, args: Sequence[Any], kwargs: Any, precision: Precision) -> Tensor:
        tensors = [each for each in args if isinstance(each, Tensor) and each.ndim > 1]
        if len(args) == len(tensors) == 2 and stored_types(args[0]):
            # With the matrix first, each token is a column.
            return function(args[0], self._rounded(args[1].mT, precision).mT, **kwargs)
        activations = {id(each) for each in tensors if not stored_types(each)}
        args = [self._rounded(each, precision) if id(each) in activations else each for each in args]
        x, result = next(self._products, (None, None)) if _is_large_product(function.__name__, args) else (None, None)
        if x is None or result is None or x.shape != args[0].shape:
            return function(*args, **kwargs)
        # The errors of many columns add up to a random one, whose size follows from the columns' lengths.
        energy = (args[0] - x).square_() @ args[1].content.column_energy() / result.shape[-1]
        return self._noise.of_size(result, energy.sqrt_()[..., None])

    def _in_attention(self, function: Any, first: Tensor, cached: Tensor) -> Tensor:
        """Which products are attention's is not known here, so all with a row or a column for each token count.

        An engine that shows no keys or values may apply their matrix to the queries and to the result instead.
        """
        are_shares = first.shape[-2:] == (self._tokens, self._tokens)
        moved = coarsest(["float32", *self._unpaired.values()])
        first = first if are_shares else self._rounded(first, moved)
        if self._rounding.has_narrow_attention:
            result = self._with_narrow_cache(function, first, cached, are_shares=are_shares)
        else:
            result = function(self._rounded(first, "float32"), self._rounded(cached, "float32"))
        return self._rounded(result, moved) if are_shares else result

    def _with_narrow_cache(self, function: Any, first: Tensor, cached: Tensor, *, are_shares: bool) -> Tensor:
        rounding = self._rounding
        precision: Precision = "bfloat16" if rounding.cache_type == "bf16" else "float16"
        first, cached = (self._rounded(each, precision) for each in (first, cached))
        if levels := CACHE_LEVELS.get(rounding.cache_type):
            heads = cached if are_shares else cached.mT
            spread = cache_spread(heads.reshape(-1, heads.shape[-1]).numpy(), levels)
            heads = self._noise.of_size(heads, torch.from_numpy(spread).reshape(heads.shape))
            cached = heads if are_shares else heads.mT
        if not (rounding.flash_attention and are_shares):
            return function(first, cached)
        # Flash attention on a CPU adds up the values in float16.
        growth = (1 + (first != 0).sum(dim=-1, keepdim=True) / threshold("noise.keys_for_flash_error")).sqrt()
        return self._noise.of_rounding(function(first, cached), "float16", growth)

    def _rounded(self, values: Tensor, precision: Precision) -> Tensor:
        return self._noise.of_rounding(values, coarsest([precision, self._rounding.everywhere]))


class GgmlRun(TorchFunctionMode):  # type: ignore[misc]
    """Rounds the input of each product with a quantized matrix to 8 bits, exactly as ggml does on a CPU."""

    def __init__(self, in_float16: Collection[int]) -> None:
        """`in_float16` are the places of the factors that it rounds in the products of attention."""
        super().__init__()
        self._in_float16 = in_float16

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__ in ("matmul", "__matmul__") and not any(map(stored_types, args)) and args[0].ndim == 4:
            args = [each.half().float() if at in self._in_float16 else each for at, each in enumerate(args)]
        if function.__name__ in ("linear", "addmm"):
            at = int(function.__name__ == "addmm")
            x, precisions = args[at], list(map(product_precision, stored_types(args[at + 1])))
            profile = step_profile(coarsest(["float32", *precisions]))
            if profile.emulation and x.numel() and x.shape[-1] % profile.block == 0:
                rounded = RoundedRows.of(
                    x.reshape(-1, x.shape[-1]).numpy(), profile.block, profile.emulation.scale_type
                )
                args = (*args[:at], x + torch.from_numpy(rounded.errors).reshape(x.shape), *args[at + 1 :])
        return function(*args, **(kwargs or {}))


def _is_large_product(name: str, args: Sequence[Any]) -> bool:
    is_with_matrix = name == "linear" and isinstance(args[1], LazyTensor) and len(args[1].content.shape) == 2
    return is_with_matrix and args[1].content.nbytes >= 4 * LEAST_WEIGHTS_TO_ESTIMATE
