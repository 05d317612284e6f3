"""transformers' own forward pass in float32, watched through hooks on the modules that hold the steps' weights."""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.masking_utils import eager_mask

from logitproof.engines.base import Backend, Visit
from logitproof.engines.transformers_loading import load_checkpoint, load_gguf, network_map
from logitproof.formats.stored import Array
from logitproof.graph import operators as ops
from logitproof.graph.rope import Rope
from logitproof.graph.step import Step
from logitproof.graph.taps import layer_of
from logitproof.model.model import NativeModel

Show = Callable[[str, Tensor], None]

_WATCHED = "logitproof_watched_eager"


class TransformersBackend(Backend):
    name = "transformers"

    def __init__(self, model: NativeModel, config: Any = None) -> None:
        """`config` stands in for a checkpoint's own."""
        super().__init__(model)
        transformers.AttentionInterface.register(_WATCHED, _watched_attention)
        transformers.AttentionMaskInterface.register(_WATCHED, eager_mask)
        self.network = load_gguf(model, _WATCHED) if model.gguf else load_checkpoint(model.path, _WATCHED, config)
        self.decoder = self.network.get_decoder()
        self._map, self._offered = network_map(self.network, model), {"logits"}
        self._visit: Show = lambda tap, value: None
        self._hooks: list[Callable[[], Any]] = []
        self._watch()

    def taps(self, cached: bool = False) -> tuple[str, ...]:
        """The others are local variables there, such as what happens inside an expert."""
        return tuple(tap for tap in super().taps() if tap in self._offered)

    def _forward(self, token_ids: Sequence[int], visit: Visit, wanted: frozenset[str], start: int | None) -> None:
        def show(tap: str, value: Tensor) -> None:
            if tap in wanted:
                visit(tap, value.float().numpy())

        self._visit = show
        with ExitStack() as hooks, torch.inference_mode():
            # Registered last, they see what any other hook has made of a value.
            for register in self._hooks:
                hooks.enter_context(register())
            show("logits", self.network(torch.tensor([token_ids]), use_cache=False).logits[0])

    def _module(self, weight: str, parent: bool = False) -> Any:
        names = self._map.module(weight).split(".")[1 : -1 if parent else None]
        return self.decoder.get_submodule(".".join(names))

    def _watch(self) -> None:
        graph, stacks = self.model.graph, self.model.stacks(self._map).values()
        columns = {name: rows for stack in stacks if len(stack.members) > 1 for name, rows in stack.rows().items()}
        modules = [step for step in graph.steps[:-1] if isinstance(step.op, ops.Linear | ops.Norm)]
        for step in modules:
            module, reader = self._module(step.tap), graph.readers[step.tap][0]
            if isinstance(reader.op, ops.Route):
                self._hook(module, _show_routing, step.tap, reader.tap)
                block_output = graph.by_stage[layer_of(step.tap) or 0][-1].inputs[1]
                self._hook(self._module(step.tap, parent=True), partial(_show_output, None), block_output)
            else:
                self._hook(module, partial(_show_output, columns.get(step.tap)), step.tap)
        # A value that is no module's output may be the input of one.
        for step in modules:
            if step.inputs[0] not in self._offered:
                self._offered.add(step.inputs[0])
                hook = partial(_show_input, self._show, step.inputs[0])
                self._hooks.append(partial(self._module(step.tap).register_forward_pre_hook, hook))
        for step in graph.steps:
            if isinstance(step.op, ops.Scores):
                self._watch_attention(step)

    def _watch_attention(self, scores: Step) -> None:
        graph = self.model.graph
        queries, keys = scores.inputs[0], graph[scores.inputs[1]].inputs[0]
        taps = {"scores": scores.tap, "probs": graph.readers[scores.tap][0].tap}
        taps |= {"queries": queries, "keys": keys} if isinstance(graph[queries].op, Rope) else {}
        self._offered |= set(taps.values())
        projection = next(step for step in graph.origins(queries) if isinstance(step.op, ops.Linear))
        attention = self._module(projection.tap, parent=True)
        attention.show_value = lambda name, value: self._show(taps.get(name, ""), value)

    def _hook(self, module: Any, hook: Callable[..., None], *taps: str) -> None:
        self._offered |= set(taps)
        self._hooks.append(partial(module.register_forward_hook, partial(hook, self._show, *taps)))

    def _show(self, tap: str, value: Tensor) -> None:
        self._visit(tap, value)


def _show_output(columns: Array | None, show: Show, tap: str, module: Any, inputs: Any, output: Tensor) -> None:
    # By the time of a norm over each head, Gemma has turned the view to put the heads first, and Qwen has not.
    turned = output.ndim == 4 and inputs[0].stride(1) < inputs[0].stride(2)
    rows = (output.transpose(1, 2) if turned else output)[0].flatten(1)
    show(tap, rows if columns is None else rows[:, columns])


def _show_input(show: Show, tap: str, module: Any, inputs: tuple[Tensor, ...]) -> None:
    show(tap, inputs[0][0])


def _show_routing(show: Show, router: str, routing: str, module: Any, inputs: Any, output: tuple[Tensor, ...]) -> None:
    logits, shares, chosen = output
    show(router, logits)
    show(routing, torch.zeros_like(logits).scatter(1, chosen, shares.to(logits.dtype)))


def _watched_attention(module: Any, query: Tensor, key: Tensor, *arguments: Any, **options: Any) -> Any:
    attend, show = sys.modules[type(module).__module__].eager_attention_forward, module.show_value
    show("queries", query[0].transpose(0, 1).flatten(1))
    show("keys", key[0].transpose(0, 1).flatten(1))
    with _SoftmaxInput() as watcher:
        context, probs = attend(module, query, key, *arguments, **options)
    # transformers masks by adding the lowest float.
    scores = watcher.scores[0]
    show("scores", scores.masked_fill(scores <= torch.finfo(scores.dtype).min / 2, -torch.inf))
    show("probs", probs[0])
    return context, probs


class _SoftmaxInput(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """The scores are a local variable there, so they are caught on their way into softmax."""

    scores: Tensor

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.nn.functional.softmax:
            self.scores = args[0]
        return function(*args, **(kwargs or {}))
