"""Runs PyTorch's table forward and backward on the executor, with a sublayer as its block."""

import math
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from logitproof.engines.executor import block_by_block
from logitproof.engines.streamed.activations import ActivationStore
from logitproof.engines.streamed.device import Device
from logitproof.engines.streamed.weights import DeviceWeights, WeightObserver
from logitproof.errors import InputError
from logitproof.formats.scratch import scratch_folder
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
    """Runs some sequences together. Each holds token ids, on its last axis."""

    def __init__(self, model: NativeModel, sequences: Sequence[Array], device: Device, room: int, folder: Path) -> None:
        self._graph, self._sequences = model.graph, sequences
        self._weights = DeviceWeights(model.weights, device, room // 2)
        self._store = ActivationStore(folder, device.place, room // 2)
        *self._parts, self._head = _parts(model.graph)

    def forward(self, *, keep: bool, observer: TapObserver | None = None) -> None:
        """Runs all but the head. The backward pass needs each part's inputs to be kept."""

        def run_part(steps: Sequence[Step], number: int) -> None:
            values = self._run(steps, number, self._inputs(steps, number))
            live = self._graph.live_after[steps[-1].tap]
            for step in steps:
                if observer and step.tap in observer.taps:
                    observer.value(step.tap, values)
                if step.tap in live:
                    self._store[step.tap, number] = values[step.tap].contiguous()
            for tap in () if keep else values.keys() - live:
                self._store.discard((tap, number))

        with torch.no_grad():
            self._execute("Forward pass", self._parts, run_part)

    def outputs(self, positions: slice) -> Iterator[Array]:
        """Yields the logits at those positions of each sequence, a few rows at a time, or each one's pooled vector."""
        with self._weights.cache.for_one_block():
            for number in range(len(self._sequences)):
                for values in self._run_head(number, self._inputs(self._head, number), positions):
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

        def back_through_head(number: int, inputs: dict[str, Tensor]) -> None:
            for values in self._run_head(number, inputs, positions):
                if "logits" in values:
                    output, gradients = values["logits"], at_logits(number, values["logits"].detach())
                else:
                    output = torch.nn.functional.normalize(values["pooled"], dim=-1)
                    gradients = (_signs(output.shape, random).to(output) for _ in range(draws))
                for draw, gradient in zip(range(draws), gradients, strict=False):
                    _send_back([output], [gradient], retain_graph=draw + 1 < draws)
                    self._store_gradients(inputs, number, draw)

        def run_part(steps: Sequence[Step], number: int) -> None:
            stored = self._inputs(steps, number)
            inputs = {tap: x.detach().requires_grad_(x.is_floating_point()) for tap, x in stored.items()}
            if steps is self._head:
                back_through_head(number, inputs)
            else:
                self._back_through(steps, number, inputs, tap_observer, draws)

        self._weights.observer = weight_observer
        with torch.enable_grad():
            self._execute("Backward pass", [self._head, *reversed(self._parts)], run_part, after_part)
        self._weights.observer = None

    def _execute(
        self,
        label: str,
        parts: Sequence[Sequence[Step]],
        run_part: Callable[[Sequence[Step], int], None],
        after_part: Callable[[], None] = lambda: None,
    ) -> None:
        def one_pass(number: int) -> Generator[None]:
            for steps in parts:
                run_part(steps, number)
                yield

        passes = {number: one_pass(number) for number in range(len(self._sequences))}
        with progress_bar(label, len(parts)) as advance:
            for _ in block_by_block(passes, [self._weights.cache]):
                self._weights.cache.release()
                after_part()
                advance(1)

    def _back_through(
        self, steps: Sequence[Step], number: int, inputs: dict[str, Tensor], observer: TapObserver | None, draws: int
    ) -> None:
        values = self._run(steps, number, inputs)
        taps = [x.tap for x in steps if (x.tap, number, 0) in self._store and values[x.tap].requires_grad]
        watched = [x.tap for x in steps if observer and x.tap in observer.taps and values[x.tap].requires_grad]
        found: dict[str, Tensor] = {}
        for tap in watched:
            values[tap].register_hook(partial(found.__setitem__, tap))
        for draw in range(draws):
            gradients = [self._store[tap, number, draw] for tap in taps]
            _send_back([values[tap] for tap in taps], gradients, retain_graph=draw + 1 < draws)
            self._store_gradients(inputs, number, draw)
            while observer and found:
                with torch.no_grad():
                    observer.gradient(*found.popitem(), values, (number, draw))
        for step in steps:
            for key in ((step.tap, number), *((step.tap, number, draw) for draw in range(draws))):
                self._store.discard(key)

    def _store_gradients(self, inputs: dict[str, Tensor], number: int, draw: int) -> None:
        for tap, x in inputs.items():
            if x.grad is not None:
                key = tap, number, draw
                self._store[key], x.grad = self._store[key] + x.grad if key in self._store else x.grad, None

    def _run_head(self, number: int, inputs: dict[str, Tensor], positions: slice) -> Iterator[dict[str, Any]]:
        """Yields the head's values for a few positions at a time. Pooling takes all positions at once."""
        *batch, length = self._sequences[number].shape
        first, end, _ = positions.indices(length)
        step = max(1, _LOGITS_AT_ONCE // self._graph.vocab_size // math.prod(batch))
        parts = [slice(at, min(at + step, end)) for at in range(first, end, step)]
        for rows in parts if "logits" in self._graph else [slice(None)]:
            yield self._run(self._head, number, {tap: x[..., rows, :] for tap, x in inputs.items()})

    def _inputs(self, steps: Sequence[Step], number: int) -> dict[str, Tensor]:
        made = {TOKENS, *(step.tap for step in steps)}
        return {tap: self._store[tap, number] for step in steps for tap in step.inputs if tap not in made}

    def _run(self, steps: Sequence[Step], number: int, inputs: dict[str, Tensor]) -> dict[str, Any]:
        values: dict[str, Any] = {TOKENS: (token_ids := self._sequences[number]), **inputs}
        run_steps(steps, TABLE, self._weights, values, np.arange(token_ids.shape[-1]))
        return values


@contextmanager
def streamed_pass(model: NativeModel, sequences: Sequence[Array], device: Device) -> Iterator[StreamedPass]:
    spare = require_memory(model.graph, max(sequences, key=np.size).shape, device)
    with scratch_folder(cache_folder()) as folder, device.computing(gradients=True):
        # Half of what is left is slack for the allocator.
        yield StreamedPass(model, sequences, device, spare // 2, folder)


def streamed_outputs(
    model: NativeModel, sequences: Sequence[Array], device: Device, positions: slice = slice(None)
) -> Iterator[Array]:
    with streamed_pass(model, sequences, device) as passing:
        passing.forward(keep=False)
        yield from passing.outputs(positions)


def require_memory(graph: Graph, shape: tuple[int, ...], device: Device) -> int:
    """Returns the bytes of the budget that a pass over token ids of that shape leaves for its caches."""

    def floats(steps: Sequence[Step]) -> int:
        return math.prod(shape[:-1]) * sum(math.prod(graph.tap_shape(step.tap, shape[-1])) for step in steps)

    largest = max(_LOGITS_AT_ONCE, *map(floats, _parts(graph)[:-1]))
    needed = 4 * (_COPIES_OF_A_TAP * largest + _SLABS_AT_ONCE * device.matrix_elements)
    spare = device.budget - device.overhead() - needed
    # The estimate is generous, so only a budget that the user gave is held to it.
    if device.memory and spare < 0:
        raise device.too_small(f"a pass over {shape[-1]} tokens", needed + needed // 10)
    return max(0, spare)


def _parts(graph: Graph) -> list[list[Step]]:
    """Cuts the steps into the embedding, each sublayer, and the head."""
    head = [step for step in graph.by_stage[graph.layers] if step.tap != "pooled" or "logits" not in graph]
    return [graph.by_stage[EMBED_STAGE], *graph.sublayers, head]


def _send_back(values: Sequence[Tensor], gradients: Sequence[Tensor], *, retain_graph: bool) -> None:
    """Starts from scalars, because autograd imports SymPy to check the shape of any gradient that it is handed."""
    products = [each.flatten() @ gradient.flatten() for each, gradient in zip(values, gradients, strict=True)]
    torch.autograd.backward(products, retain_graph=retain_graph)


def _gradients_at_logits(logits: Tensor, random: np.random.Generator) -> Iterator[Tensor]:
    """Yields random gradients whose covariance is the Hessian of the KL.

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
