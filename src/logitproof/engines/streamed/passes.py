"""A forward and a backward pass that take all sequences through one sublayer before the next."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from logitproof.engines.streamed.device import Device
from logitproof.engines.streamed.shelf import Shelf
from logitproof.engines.streamed.weights import StreamedWeights, WeightObserver
from logitproof.errors import InputError
from logitproof.formats.scratch import scratch_folder
from logitproof.formats.sizes import format_size
from logitproof.formats.stored import Array
from logitproof.graph.graph import Graph
from logitproof.graph.runner import run_steps
from logitproof.graph.step import Step
from logitproof.graph.taps import EMBED_STAGE, TOKENS
from logitproof.graph.torch_ops import TABLE
from logitproof.locations import cache_folder
from logitproof.model.model import NativeModel
from logitproof.progress import progress_bar

_LOGITS_AT_ONCE = 2**23
# Autograd keeps an operator's intermediate values besides its result, and each gets a gradient.
_COPIES_OF_A_TAP = 5
_SLABS_AT_ONCE = 8


class TapObserver(Protocol):
    """Each of its methods also gets all values of the tap's sublayer."""

    taps: Collection[str]

    def value(self, tap: str, values: Mapping[str, Tensor]) -> None: ...

    def gradient(self, tap: str, gradient: Tensor, values: Mapping[str, Tensor], run: tuple[int, int]) -> None:
        """`run` holds the numbers of the sequence and of the draw."""


class StreamedPass:
    """Each of `sequences` holds token ids, on its last axis."""

    def __init__(self, model: NativeModel, sequences: Sequence[Array], device: Device, room: int, folder: Path) -> None:
        self._model, self._sequences, self._device = model, sequences, device
        self._weight_room, self._shelf = room // 2, Shelf(folder, device.place, room // 2)
        *self._parts, self._head = _parts(model.graph)

    def forward(self, keep: bool, observer: TapObserver | None = None) -> None:
        """Runs all but the head. The backward pass needs each part's inputs to be kept."""
        graph = self._model.graph
        with progress_bar("Forward pass", len(self._parts)) as advance, torch.no_grad():
            for steps in self._parts:
                weights, live = self._weights(), graph.live_after[steps[-1].tap]
                for number in range(len(self._sequences)):
                    values = self._run(steps, weights, number, self._inputs(steps, number))
                    for tap in (step.tap for step in steps if observer and step.tap in observer.taps):
                        assert observer
                        observer.value(tap, values)
                    for tap in live & {step.tap for step in steps}:
                        self._shelf[tap, number] = values[tap].contiguous()
                    for tap in () if keep else values.keys() - live:
                        self._shelf.discard((tap, number))
                advance(1)

    def outputs(self, positions: slice) -> Iterator[Array]:
        """The logits at those positions of each sequence, a few rows at a time, or each one's pooled vector."""
        weights = self._weights()
        for number in range(len(self._sequences)):
            inputs = self._inputs(self._head, number)
            for rows in self._head_rows(number, positions):
                with torch.no_grad():
                    values = self._run(self._head, weights, number, {tap: x[..., rows, :] for tap, x in inputs.items()})
                yield values[self._head[-1].tap].cpu().numpy()

    def backward(
        self,
        after_part: Callable[[], None] = lambda: None,
        *,
        weight_observer: WeightObserver | None = None,
        tap_observer: TapObserver | None = None,
        draws: int = 1,
        positions: slice = slice(None),
        at_logits: Callable[[int, Tensor], Iterator[Tensor]] | None = None,
    ) -> None:
        """Draws gradients g such that a small change d of any value costs half the expectation of (g · d)².

        The cost is the KL of the predictions, summed over `positions`, or the cosine distance of a pooled vector.
        For another cost, `at_logits` takes a sequence's number and its logits, and yields the gradients there.
        """
        random = np.random.default_rng(0)
        at_logits = at_logits or (lambda _, logits: _gradients_at_logits(logits, random))
        with progress_bar("Backward pass", len(self._parts) + 1) as advance, torch.enable_grad():
            for steps in (self._head, *reversed(self._parts)):
                weights = self._weights(weight_observer)
                for number in range(len(self._sequences)):
                    inputs = self._inputs(steps, number)
                    inputs = {tap: x.detach().requires_grad_(x.is_floating_point()) for tap, x in inputs.items()}
                    if steps is self._head:
                        self._back_through_head(weights, number, inputs, random, draws, positions, at_logits)
                    else:
                        self._back_through(steps, weights, number, inputs, tap_observer, draws)
                del weights
                after_part()
                advance(1)

    def _back_through_head(
        self,
        weights: StreamedWeights,
        number: int,
        inputs: dict[str, Tensor],
        random: np.random.Generator,
        draws: int,
        positions: slice,
        at_logits: Callable[[int, Tensor], Iterator[Tensor]],
    ) -> None:
        for rows in self._head_rows(number, positions):
            values = self._run(self._head, weights, number, {tap: x[..., rows, :] for tap, x in inputs.items()})
            if "logits" in values:
                output, gradients = values["logits"], at_logits(number, values["logits"].detach())
            else:
                output = torch.nn.functional.normalize(values["pooled"], dim=-1)
                gradients = (_signs(output.shape, random).to(output) for _ in range(draws))
            for draw, gradient in zip(range(draws), gradients, strict=False):
                output.backward(gradient, retain_graph=draw + 1 < draws)
                self._shelve_gradients(inputs, number, draw)

    def _back_through(
        self,
        steps: Sequence[Step],
        weights: StreamedWeights,
        number: int,
        inputs: dict[str, Tensor],
        observer: TapObserver | None,
        draws: int,
    ) -> None:
        values = self._run(steps, weights, number, inputs)
        taps = [x.tap for x in steps if (x.tap, number, 0) in self._shelf and values[x.tap].requires_grad]
        watched = [x.tap for x in steps if observer and x.tap in observer.taps and values[x.tap].requires_grad]
        found: dict[str, Tensor] = {}
        for tap in watched:
            values[tap].register_hook(partial(found.__setitem__, tap))
        for draw in range(draws):
            gradients = [self._shelf[tap, number, draw] for tap in taps]
            torch.autograd.backward([values[tap] for tap in taps], gradients, retain_graph=draw + 1 < draws)
            self._shelve_gradients(inputs, number, draw)
            while observer and found:
                with torch.no_grad():
                    observer.gradient(*found.popitem(), values, (number, draw))
        for step in steps:
            for key in ((step.tap, number), *((step.tap, number, draw) for draw in range(draws))):
                self._shelf.discard(key)

    def _shelve_gradients(self, inputs: dict[str, Tensor], number: int, draw: int) -> None:
        for tap, x in inputs.items():
            if x.grad is not None:
                key = tap, number, draw
                self._shelf[key], x.grad = self._shelf[key] + x.grad if key in self._shelf else x.grad, None

    def _head_rows(self, number: int, positions: slice) -> list[slice]:
        if "logits" not in self._model.graph:
            return [slice(None)]
        token_ids = self._sequences[number]
        first, end, _ = positions.indices(token_ids.shape[-1])
        step = max(1, _LOGITS_AT_ONCE // self._model.graph.vocab_size // math.prod(token_ids.shape[:-1]))
        return [slice(at, min(at + step, end)) for at in range(first, end, step)]

    def _weights(self, observer: WeightObserver | None = None) -> StreamedWeights:
        return StreamedWeights(self._model.weights, self._device, self._weight_room, observer)

    def _inputs(self, steps: Sequence[Step], number: int) -> dict[str, Tensor]:
        made = {TOKENS, *(step.tap for step in steps)}
        return {tap: self._shelf[tap, number] for step in steps for tap in step.inputs if tap not in made}

    def _run(
        self, steps: Sequence[Step], weights: StreamedWeights, number: int, inputs: dict[str, Tensor]
    ) -> dict[str, Any]:
        values: dict[str, Any] = {TOKENS: (token_ids := self._sequences[number]), **inputs}
        run_steps(steps, TABLE, weights, values, np.arange(token_ids.shape[-1]), None, lambda _, value: value)
        return values


@contextmanager
def streamed_pass(
    model: NativeModel, sequences: Sequence[Array], device: Device, budget: int | None
) -> Iterator[StreamedPass]:
    """`budget` is for the whole process on a CPU, and for the card on a GPU."""
    needed = require_memory(model.graph, max(sequences, key=np.size).shape, device, budget)
    budget = budget or max(device.default_budget(), needed)
    with scratch_folder(cache_folder()) as folder, device.computing(budget, gradients=True):
        # Half of what is left is slack for the allocator.
        yield StreamedPass(model, sequences, device, (budget - needed) // 2, folder)


def require_memory(graph: Graph, shape: tuple[int, ...], device: Device, budget: int | None) -> int:
    """Returns the bytes that a pass needs for token ids of that shape."""

    def floats(steps: Sequence[Step]) -> int:
        return math.prod(shape[:-1]) * sum(math.prod(graph.tap_shape(step.tap, shape[-1])) for step in steps)

    largest = max(_LOGITS_AT_ONCE, *map(floats, _parts(graph)[:-1]))
    needed = device.overhead() + 4 * (_COPIES_OF_A_TAP * largest + _SLABS_AT_ONCE * device.matrix_elements)
    if budget and budget < needed:
        # The process's own size varies a little from one start to the next.
        least = format_size(1.05 * needed)
        raise InputError(f"a pass over {shape[-1]} tokens does not fit in {format_size(budget)}; give it {least}")
    return needed


def _parts(graph: Graph) -> list[list[Step]]:
    """The embedding, each sublayer, and the head."""
    head = [step for step in graph.by_stage[graph.layers] if step.tap != "pooled" or "logits" not in graph]
    return [graph.by_stage[EMBED_STAGE], *graph.sublayers, head]


def _gradients_at_logits(logits: Tensor, random: np.random.Generator) -> Iterator[Tensor]:
    """Random ones whose covariance is the Hessian of the KL.

    The gradient of a drawn token's log-probability has that covariance too, but it varies far more from draw to draw.
    """
    if not logits.isfinite().all():
        raise InputError("the logits are not finite on this text, so the model has a damaged weight; verify it")
    probabilities = logits.softmax(dim=-1)
    roots = probabilities.sqrt()
    while True:
        signed = _signs(logits.shape, random).to(logits.device).to(roots.dtype).mul_(roots)
        yield signed.addcmul_(probabilities, signed.sum(dim=-1, keepdim=True), value=-1)


def _signs(shape: Sequence[int], random: np.random.Generator) -> Tensor:
    bits = np.unpackbits(np.frombuffer(random.bytes(math.prod(shape) // 8 + 1), np.uint8), count=math.prod(shape))
    return torch.from_numpy(2 * bits.view(np.int8) - 1).view(*shape)
