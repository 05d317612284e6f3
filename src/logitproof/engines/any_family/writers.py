"""Finds by value which of a block's modules write to the residual stream, and which of those mix the tokens."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from logitproof.formats.thresholds import threshold
from logitproof.graph.graph import PartKind

PROBE_TOKENS = 13
"""No other axis is likely to have this length, so it shows where a tensor keeps its tokens."""


@dataclass(frozen=True)
class Outlet:
    """A module's output, seen as one row for each token. Several streams lie side by side in a row."""

    module: Any
    token_axis: int

    def rows(self, output: Any) -> Tensor:
        return main_tensor(output).movedim(self.token_axis, 0).flatten(1)

    def holding(self, rows: Tensor, output: Any) -> Any:
        """Returns the output with these rows in place of its own."""
        shape = main_tensor(output).movedim(self.token_axis, 0).shape
        values = rows.reshape(shape).movedim(0, self.token_axis).clone(memory_format=torch.contiguous_format)
        return (values, *output[1:]) if isinstance(output, tuple | list) else values


@dataclass(frozen=True)
class ModuleCall:
    """Holds what a module took and gave on the probe."""

    outlet: Outlet
    taken: Tensor | None
    rows: Tensor


def main_tensor(value: Any) -> Any:
    return value[0] if isinstance(value, tuple | list) and value else value


def first_input(arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> Tensor | None:
    given = (*arguments, keywords.get("hidden_states"), *keywords.values())
    return next((each for each in given if isinstance(each, Tensor) and each.is_floating_point()), None)


def probe_prompts(vocab_size: int) -> tuple[list[int], list[int]]:
    """Returns two prompts that have only their last token in common."""
    ids = np.random.default_rng(0).integers(vocab_size, size=2 * PROBE_TOKENS - 1).tolist()
    return ids[:PROBE_TOKENS], ids[: PROBE_TOKENS - 2 : -1]


def recorded_calls(block: Any, width: int, run: Callable[[], None]) -> dict[str, ModuleCall]:
    """Runs the probe, and returns the calls whose output could be added to the stream. The block's own is named ""."""
    taken: dict[str, Tensor | None] = {}
    calls, counts = dict[str, ModuleCall](), Counter[str]()

    def before(name: str, _: Any, arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> None:
        values = first_input(arguments, keywords)
        taken[name] = None if values is None else values.clone()

    def after(name: str, module: Any, _: Any, output: Any) -> None:
        counts[name] += 1
        values = main_tensor(output)
        is_by_token = isinstance(values, Tensor) and values.is_floating_point() and PROBE_TOKENS in values.shape
        if is_by_token and values.numel() % (PROBE_TOKENS * width) == 0:
            outlet = Outlet(module, values.shape.index(PROBE_TOKENS))
            # Some blocks add to a module's output in place.
            calls[name] = ModuleCall(outlet, taken[name], outlet.rows(output).clone())

    with ExitStack() as hooks:
        for name, module in (("", block), *_children(block)):
            hooks.enter_context(module.register_forward_pre_hook(partial(before, name), with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(partial(after, name)))
        run()
    return {name: call for name, call in calls.items() if counts[name] == 1}


def writers_among(calls: Mapping[str, ModuleCall], entering: Tensor, leaving: Tensor, width: int) -> list[str]:
    """Returns the calls whose outputs add up with the block's input to its output, or none if it is no such sum.

    Each term may have a constant factor. Several streams are mixed anew at each token, so there the factors may vary.
    """

    def adds_up(terms: list[Tensor]) -> bool:
        wanted = leaving.double().unflatten(1, (-1, width)).mT
        columns = torch.cat([leaving[:, :0], *terms], dim=1).double().unflatten(1, (-1, width)).mT
        # Every token counts alike, though some have values a thousand times as large as the others'.
        lengths = wanted.norm(dim=(1, 2), keepdim=True).clamp(min=torch.finfo(torch.float32).tiny)
        wanted, columns = wanted / lengths, columns / lengths
        if leaving.shape[1] == width:
            wanted, columns = wanted.flatten(0, 1), columns.flatten(0, 1)
        basis = torch.linalg.qr(columns).Q
        error = (wanted - basis @ (basis.mT @ wanted)).norm() / len(leaving) ** 0.5
        return columns.shape[-1] < columns.shape[-2] and bool(error <= threshold("writers.sum_error"))

    kept = {name: call.rows for name, call in calls.items()}
    if not adds_up([entering, *kept.values()]):
        return []
    # Of two modules with the same output, such as a sublayer and its dropout, the earlier one stays.
    for name in reversed(list(calls)):
        others = {other: rows for other, rows in kept.items() if other != name}
        if adds_up([entering, *others.values()]):
            kept = others
    # A module that has added the stream itself, or a norm of the whole sum, leaves no use for the input.
    return [] if not kept or adds_up(list(kept.values())) else list(kept)


def mixing_writers(writers: Mapping[str, ModuleCall], run: Callable[[], None]) -> set[str]:
    """Returns the writers that read other tokens. `run` runs the block on the second probe.

    Each writer's last row is put back to the first probe's, so no later one inherits a difference.
    """
    mixing = set()

    def after(name: str, _: Any, __: Any, output: Any) -> Any:
        outlet, first = writers[name].outlet, writers[name].rows[-1:]
        rows = outlet.rows(output)
        if (rows[-1:] - first).norm() > threshold("writers.least_mixing") * first.norm():
            mixing.add(name)
        return outlet.holding(torch.cat([rows[:-1], first]), output)

    with ExitStack() as hooks:
        for name, call in writers.items():
            hooks.enter_context(call.outlet.module.register_forward_hook(partial(after, name)))
        run()
    return mixing


def kinds_of(writers: Mapping[str, ModuleCall], mixing: set[str], width: int) -> dict[str, PartKind | None]:
    """Calls each writer `attn`, `ffn` or neither. Two that read the same input, side by side, make one FFN."""
    names = [name for name, call in writers.items() if call.rows.shape[1] == width]
    first_mixer = next((number for number, name in enumerate(names) if name in mixing), 0)
    by_token = [name for name in (*names[first_mixer:], *names[:first_mixer]) if name not in mixing]
    kinds: dict[str, PartKind | None] = dict.fromkeys(writers)
    for name in names:
        if name in mixing:
            kinds[name] = "attn"
        elif name == by_token[0] or _take_the_same(writers[name], writers[by_token[0]]):
            kinds[name] = "ffn"
    return kinds


def _take_the_same(one: ModuleCall, other: ModuleCall) -> bool:
    return one.taken is not None and other.taken is not None and torch.equal(one.taken, other.taken)


def _children(module: Any) -> Iterator[tuple[str, Any]]:
    """Yields the modules that it calls itself, which include the members of its lists."""
    for name, child in module.named_children():
        if isinstance(child, torch.nn.ModuleList | torch.nn.ModuleDict):
            yield from ((f"{name}.{inner}", member) for inner, member in _children(child))
        else:
            yield name, child
