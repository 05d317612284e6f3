"""Gives a network of any family our taps: each block's output, and what its sublayers add to the residual stream."""

from collections import Counter
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from logitproof.engines.any_family.network import LazyNetwork
from logitproof.engines.any_family.passes import head_logits, states_after
from logitproof.engines.any_family.writers import (
    ModuleCall,
    Outlet,
    first_input,
    kinds_of,
    mixing_writers,
    probe_prompts,
    recorded_calls,
    writers_among,
)
from logitproof.engines.executor import run_to_end
from logitproof.errors import InputError
from logitproof.formats.stored import Array
from logitproof.graph.graph import Part
from logitproof.graph.outline import Outline
from logitproof.graph.taps import EMBED_STAGE, layer_of, role_of, tap_name
from logitproof.model.model import ModelFiles

TapVisit = Callable[[Tensor], Tensor | None]
"""Sees a tap as one row for each token, and may return other rows to put in their place."""

BLOCK_OUTPUT = "resid_post"
WHOLE_BLOCK = "block_out"
"""This is a block's output less its input. Only a block that is no sum of sublayers has it."""
_NAMED_ROLES = ("attn_out", "ffn_out", BLOCK_OUTPUT)


@dataclass(frozen=True)
class _Block:
    outlets: dict[str, Outlet]
    parts: list[Part]
    streams: int


class TappedNetwork:
    def __init__(self, lazy: LazyNetwork, notes: Sequence[str], model: ModelFiles) -> None:
        """Runs two short prompts, to find the taps. `notes` tell a report where the weights come from."""
        self.lazy, self.path, self._extent = lazy, model.path, model.extent
        blocks = run_to_end({"probe": self._probing()}, [lazy.cache])["probe"]
        self._outlets = {tap: outlet for block in blocks for tap, outlet in block.outlets.items()}
        self.streams = max(block.streams for block in blocks)
        self.outline = Outline(
            vocab_size=model.extent.vocab_size,
            width=model.extent.width,
            layers=len(blocks),
            context_length=model.extent.context_length,
            parts=tuple(part for block in blocks for part in block.parts),
        )
        self.notes = [*notes, *self._limits()]

    def taps(self) -> list[str]:
        """Returns the taps that mean what they do in a native family, in the order of computation."""
        return [tap for tap in self._outlets if role_of(tap) in _NAMED_ROLES]

    def _limits(self) -> list[str]:
        """Says which blocks have no sublayers of their own."""
        summed = {layer_of(part.tap) for part in self.outline.parts if role_of(part.tap) != WHOLE_BLOCK}
        if not (whole := [str(layer) for layer in range(self.outline.layers) if layer not in summed]):
            return []
        which = "Each block" if not summed else f"Block {', '.join(whole)}"
        return [f"{which} is offered only whole: its output is no sum of its input and its modules' outputs."]

    @contextmanager
    def visiting(self, visits: Mapping[str, TapVisit]) -> Iterator[None]:
        """Has every pass of the network visit these taps."""
        with ExitStack() as hooks:
            for tap, visit in visits.items():
                outlet = self._outlets[tap]
                if role_of(tap) == WHOLE_BLOCK:
                    visit = _visiting_the_change(outlet, visit, hooks)
                hooks.enter_context(outlet.module.register_forward_hook(partial(_visited, outlet, visit)))
            yield

    def trace(self, token_ids: Sequence[int], taps: Sequence[str]) -> dict[str, Array]:
        """Returns the values of those taps. The logits may be among them."""
        found: dict[str, Array] = {}

        def keep(tap: str, rows: Tensor) -> None:
            found[tap] = rows.numpy().copy()

        with self.visiting({tap: partial(keep, tap) for tap in taps if tap != "logits"}):
            (state,) = states_after(self.lazy, [token_ids], self.outline.layers)
        if "logits" in taps:
            keep("logits", head_logits(self.lazy, token_ids, state))
        return found

    def _probing(self) -> Generator[list[_Block]]:
        prompts, blocks = probe_prompts(self._extent.vocab_size), list[_Block]()
        states = [self.lazy.run_stage(prompt, EMBED_STAGE, None) for prompt in prompts]

        def run(number: int, layer: int) -> None:
            states[number] = self.lazy.run_stage(prompts[number], layer, states[number])

        for layer, module in enumerate(self.lazy.blocks):
            yield blocks
            calls = recorded_calls(module, self._extent.width, partial(run, 0, layer))
            blocks.append(self._block(layer, calls, partial(run, 1, layer)))
        yield blocks

    def _block(self, layer: int, calls: dict[str, ModuleCall], run_second_probe: Callable[[], None]) -> _Block:
        width = self._extent.width
        if (own := calls.pop("", None)) is None:
            raise InputError(f"{self.path}: block {layer} of transformers' network returns no residual stream")
        if not own.rows.isfinite().all():
            raise InputError(f"{self.path}: the model is not finite from block {layer} on; verify it")
        keeps_shape = own.taken is not None and own.taken.numel() == own.rows.numel()
        names = writers_among(calls, own.outlet.rows(own.taken), own.rows, width) if keeps_shape else []
        writers = {name: calls[name] for name in names}
        # The block's own last row is put back too, so that the next block starts from the first probe's.
        kinds = kinds_of(writers, mixing_writers(writers | {"": own}, run_second_probe), width)
        counts, outlets, parts = Counter(kinds.values()), {}, []
        for number, (name, kind) in enumerate(kinds.items()):
            tap = tap_name(layer, f"{kind}_out" if kind and counts[kind] == 1 else f"writer_{number}")
            outlets[tap] = writers[name].outlet
            parts.append(Part(kind, tap))
        if keeps_shape and not writers:
            outlets[tap_name(layer, WHOLE_BLOCK)] = own.outlet
            parts.append(Part(None, tap_name(layer, WHOLE_BLOCK)))
        return _Block(outlets | {tap_name(layer, BLOCK_OUTPUT): own.outlet}, parts, own.rows.shape[1] // width)


def _visited(outlet: Outlet, visit: TapVisit, _: Any, __: Any, output: Any) -> Any:
    rows = visit(outlet.rows(output))
    return None if rows is None else outlet.holding(rows, output)


def _visiting_the_change(outlet: Outlet, visit: TapVisit, hooks: ExitStack) -> TapVisit:
    """Turns a visit of what a block adds into a visit of its output."""
    entering: list[Tensor] = []

    def before(_: Any, arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> None:
        entering[:] = [outlet.rows(first_input(arguments, keywords)).clone()]

    def visit_output(rows: Tensor) -> Tensor | None:
        added = visit(rows - entering[0])
        return None if added is None else entering[0] + added

    hooks.enter_context(outlet.module.register_forward_pre_hook(before, with_kwargs=True))
    return visit_output
