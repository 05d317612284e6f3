"""Holds transformers on a source against llama.cpp on its GGUF, block by block, with no knowledge of the family."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from logitproof.engines.rounding import CACHE_LEVELS, Precision, Rounding, coarsest, product_precision
from logitproof.formats.stored import Array
from logitproof.formats.thresholds import threshold
from logitproof.graph.taps import tap_name
from logitproof.results.comparison import Comparison
from logitproof.verify.judges.gain import drawn_gain, judged_by_gain, sure_gain
from logitproof.verify.judges.noise import (
    Noise,
    angle_spread,
    cache_spread,
    compare_to_noise,
    could_be_chance,
    multiples_of,
    token_energy,
)
from logitproof.verify.tolerances import span_profile, weight_profile


class BlockJudge:
    def __init__(
        self, network: Any, layers: int, types: Iterable[str], rounded: Iterable[str], importance: bool
    ) -> None:
        """`types` are the file's tensor types, and `rounded` those that lost bits. The coarsest sets the noise."""
        self._network, self.config = network, network.config
        lists = (each for each in network.get_decoder().modules() if isinstance(each, torch.nn.ModuleList))
        self._blocks: Any = next((each for each in lists if len(each) == layers), [])
        errors = [weight_profile(name, importance)[1].typical_limit for name in rounded]
        self._weight_error = threshold("blocks.weight_error_factor") * max(errors, default=0.0)
        self._of_weights, self._rounding = coarsest(map(product_precision, types)), Rounding()

    def logits(self, token_ids: Sequence[int]) -> Array:
        return self._run(token_ids, {}, None)["logits"]

    def judge(
        self,
        prompt: str,
        token_ids: Sequence[int],
        shown: Mapping[str, Array],
        rounding: Rounding,
        outputs: Sequence[int] = (),
    ) -> list[Comparison]:
        """Compares each block's output. Each block starts from llama.cpp's own output of the one before.

        `outputs` are the tokens that the logits have rows for, if they do not have all.
        """
        self._rounding = rounding

        def run(noise: Noise | None) -> dict[str, Array]:
            values = self._run(token_ids, shown, noise)
            return values | {"logits": values["logits"][list(outputs) or slice(None)]}

        profile, clean = span_profile(), run(None)
        columns = min(clean["logits"].shape[1], shown["logits"].shape[1])
        sides = {
            tap: (value[:, :columns], shown[tap][:, :columns]) if tap == "logits" else (value, shown[tap])
            for tap, value in clean.items()
        }
        energies: dict[str, list[Array]] = {tap: [] for tap in clean}
        gains: dict[str, list[float]] = {tap: [] for tap in clean}
        for seeds in (range(profile.draws), range(profile.draws, profile.draws_before_failing)):
            for seed in seeds:
                for tap, value in run(Noise(seed)).items():
                    energies[tap].append(token_energy(value - clean[tap]))
                    gains[tap].append(drawn_gain(tap, clean[tap], value))
            comparisons = [compare_to_noise(tap, prompt, *sides[tap], np.mean(energies[tap], axis=0)) for tap in clean]
            # transformers has the source's weights, and a quantizer's rounding does shrink those a little.
            if self._weight_error < profile.gain_limit:
                comparisons = [_with_gain(each, *sides[each.tap], gains[each.tap]) for each in comparisons]
            if not any(map(could_be_chance, comparisons)):
                break
        return comparisons

    def _run(self, token_ids: Sequence[int], shown: Mapping[str, Array], noise: Noise | None) -> dict[str, Array]:
        outputs: dict[str, Array] = {}

        def exchange(tap: str, module: Any, inputs: Any, output: Any) -> Any:
            stream = output[0] if isinstance(output, tuple) else output
            if tap not in shown or stream.shape != (1, *shown[tap].shape):
                return output
            ours, theirs = stream[0].numpy().copy(), shown[tap]
            outputs[tap] = noise.of_rounding(ours, "float32") if noise else ours
            replaced = torch.tensor(theirs)[None]
            return (replaced, *output[1:]) if isinstance(output, tuple) else replaced

        with ExitStack() as hooks, torch.inference_mode():
            for module in self._network.modules():
                if noise and (not list(module.children()) or list(module.parameters(recurse=False))):
                    hooks.enter_context(module.register_forward_pre_hook(partial(self._round_input, noise)))
                    hooks.enter_context(module.register_forward_hook(partial(self._round_output, noise)))
            for layer, block in enumerate(self._blocks):
                hooks.enter_context(block.register_forward_hook(partial(exchange, tap_name(layer, "resid_post"))))
            outputs["logits"] = self._network(torch.tensor([token_ids]), use_cache=False).logits[0].numpy()
        return outputs

    def _round_input(self, noise: Noise, module: Any, inputs: tuple[Any, ...]) -> Any:
        if not inputs or not _is_float(inputs[0]):
            return inputs
        precision = self._of_weights if _matrix(module) is not None else _precision_without_matrix(module)
        precision = coarsest([precision, self._rounding.everywhere])
        return torch.from_numpy(noise.of_rounding(inputs[0].numpy(), precision)), *inputs[1:]

    def _round_output(self, noise: Noise, module: Any, inputs: tuple[Any, ...], output: Any) -> Any:
        if isinstance(output, tuple) and "rotary" in type(module).__name__.lower():
            # The tables of cosines and sines, whose angles each side rounds in its own way.
            return tuple(_with_angle_errors(noise, each) if _is_float(each) else each for each in output)
        if not _is_float(output):
            return output
        values, matrix = noise.of_rounding(output.numpy(), _precision_without_matrix(module)), _matrix(module)
        if matrix is not None and self._rounding.has_narrow_attention:
            # Which products make the queries, keys and values is not known here, so all are rounded like them.
            levels = CACHE_LEVELS.get(self._rounding.cache_type)
            rows = values.reshape(-1, values.shape[-1])
            narrow: Precision = "bfloat16" if self._rounding.cache_type == "bf16" else "float16"
            factor = threshold("blocks.narrow_attention_factor")
            rounded = (
                noise.of_size(rows, cache_spread(rows, levels)) if levels else noise.of_rounding(rows, narrow, factor)
            )
            values = rounded.reshape(values.shape)
        if matrix is not None and self._weight_error:
            size = output.square().mean(dim=-1, keepdim=True).sqrt()
            if matrix.ndim == 2 and inputs and _is_float(inputs[0]) and inputs[0].shape[:-1] == output.shape[:-1]:
                size = size.maximum(inputs[0].norm(dim=-1, keepdim=True) * matrix.norm() / matrix.numel() ** 0.5)
            values = noise.of_size(values, self._weight_error * size.numpy())
        return torch.from_numpy(values)


def _with_gain(comparison: Comparison, expected: Array, actual: Array, drawn: Sequence[float]) -> Comparison:
    measured = replace(comparison, gain=sure_gain(comparison.tap, expected, actual))
    return judged_by_gain(measured, drawn, size=float(np.median(multiples_of(comparison))))


def _with_angle_errors(noise: Noise, table: Any) -> Any:
    position = np.arange(table.shape[-2], dtype=np.float32)[:, None] if table.ndim > 1 else 0
    return torch.from_numpy(noise.of_size(table.numpy(), position * angle_spread()))


def _precision_without_matrix(module: Any) -> Precision:
    """Returns float16 for GELU, which llama.cpp looks up in a table of float16 numbers."""
    return "float16" if "gelu" in type(module).__name__.lower() else "float32"


def _matrix(module: Any) -> Any:
    return next((each.detach() for each in module.parameters(recurse=False) if each.ndim > 1), None)


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype == torch.float32 and value.ndim > 0
