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
from logitproof.engines.transformers_loading import by_own_name, load_checkpoint, load_gguf, network_map
from logitproof.families.transforms import Reorder
from logitproof.formats.stored import Array
from logitproof.graph import operators as ops
from logitproof.graph.compression import Compress
from logitproof.graph.rope import Rope
from logitproof.graph.step import Step
from logitproof.graph.streams import WriteStreams
from logitproof.graph.taps import layer_of, tap_name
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
        self._map, self._offered = network_map(self.network, model), {model.graph.output}
        self._modules = by_own_name(model, dict(self.network.named_modules()), ending=".")
        self._visit: Show = lambda tap, value: None
        self._tokens, self._hooks = 0, list[Callable[[], Any]]()
        self._watch()

    def taps(self, cached: bool = False) -> tuple[str, ...]:
        """Returns the taps that hooks can reach. The others are local variables, such as those inside an expert."""
        return tuple(tap for tap in super().taps() if tap in self._offered)

    def module(self, weight: str, parent: bool = False) -> Any:
        """Returns the module that holds the weight, or that module's parent. A bare parameter has only a parent."""
        name = self._map.module(weight)
        return self._modules.get((name.rpartition(".")[0] if parent else name) + ".")

    def block(self, layer: int | None) -> Any:
        return self._modules[f"{self.model.family.blocks}.{layer}."]

    def _forward(self, token_ids: Sequence[int], visit: Visit, wanted: frozenset[str], start: int | None) -> None:
        def show(tap: str, value: Tensor) -> None:
            if tap in wanted:
                visit(tap, value.float().numpy())

        self._visit, self._tokens = show, len(token_ids)
        with ExitStack() as hooks, torch.inference_mode():
            # Registered last, they see what any other hook has made of a value.
            for register in self._hooks:
                hooks.enter_context(register())
            if "logits" in self.model.graph:
                show("logits", self.network(torch.tensor([token_ids]), use_cache=False).logits[0])
                return
            # transformers leaves the pooling to its caller.
            rows, kind = (
                self.network(torch.tensor([token_ids])).last_hidden_state[0],
                self.model.graph.ops(ops.Pool)["pooled"].kind,
            )
            show("pooled", {"mean": rows.mean(dim=0), "cls": rows[0], "last": rows[-1]}[kind][None])

    def _watch(self) -> None:
        graph, stacks = self.model.graph, self.model.stacks(self._map).values()
        columns = {name: rows for stack in stacks if len(stack.members) > 1 for name, rows in stack.rows().items()}
        for name, (_, transform) in (member for stack in stacks for member in stack.members.items()):
            if name in columns and isinstance(transform, Reorder):
                columns[name] = columns[name][transform.order(len(columns[name]))]
        weighted = (step for step in graph.steps[:-1] if step.weights and isinstance(step.op, ops.Linear | ops.Norm))
        modules = {step: module for step in weighted if (module := self.module(step.tap))}
        # transformers has a row for each group of tokens there, and not for each token.
        modules = {step: each for step, each in modules.items() if not isinstance(graph[step.inputs[0]].op, Compress)}
        entering = {step: step.inputs[0] for step in modules}
        for step, module in modules.items():
            if "Gated" in type(module).__name__:
                # A recurrent layer's norm and its gate are one module, whichever comes first.
                entering[step], context = (tap_name(layer_of(step.tap), role) for role in ("scan", "context"))
                self._hook(module, partial(self._show_output, None), context)
            elif step.role == "router" and not isinstance(module, torch.nn.Linear):
                self._hook(module, self._show_routing, step.tap, graph.readers[step.tap][0].tap)
            else:
                self._hook(module, partial(self._show_output, columns.get(step.tap)), step.tap)
        for step in graph.steps:
            if isinstance(step.op, ops.Scores):
                self._watch_attention(step)
            elif isinstance(step.op, WriteStreams) and step.role == "resid_post":
                self._hook(self.block(layer_of(step.tap)), partial(self._show_output, None), step.tap)
            elif isinstance(step.op, ops.ExpertSum):
                self._watch_experts(step)
        # A value that is no module's output may be the input of one.
        for step, tap in entering.items():
            if graph[tap].role == "context_in_turns":
                tap = graph[tap].inputs[0]
            if tap not in self._offered:
                self._offered.add(tap)
                self._hooks.append(partial(modules[step].register_forward_pre_hook, partial(self._show_input, tap)))

    def _watch_attention(self, scores: Step) -> None:
        graph, op = self.model.graph, scores.op
        assert isinstance(op, ops.Scores)
        queries, keys, probs = scores.inputs[0], graph[scores.inputs[1]].inputs[0], graph.readers[scores.tap][0]
        # With sinks, the softmax is given other numbers than the scores.
        taps = {"probs": probs.tap} | ({} if probs.weights else {"scores": scores.tap})
        if isinstance(graph[queries].op, Rope):
            taps |= {} if op.growth else {"queries": queries}
            taps |= {"keys": keys} if layer_of(keys) == layer_of(queries) else {}
        self._offered |= set(taps.values())
        projection = next(step for step in graph.origins(queries) if isinstance(step.op, ops.Linear))
        self.module(projection.tap, parent=True).show_value = lambda name, value: self._visit(taps.get(name, ""), value)

    def _watch_experts(self, total: Step) -> None:
        self._hook(self.module(total.weights[0], parent=True), partial(self._show_output, None), total.tap)
        output, shared, router = (tap_name(layer_of(total.tap), role) for role in ("ffn_out", "shared_up", "router"))
        owner = self._map.module(router).rpartition(".")[0]
        if output not in self._offered and self._map.module(shared).startswith(f"{owner}."):
            self._hook(self.module(router, parent=True), partial(self._show_output, None), output)

    def _hook(self, module: Any, hook: Callable[..., None], *taps: str) -> None:
        self._offered |= set(taps)
        self._hooks.append(partial(module.register_forward_hook, partial(hook, *taps)))

    def _show_output(self, columns: Array | None, tap: str, module: Any, inputs: Any, output: Tensor) -> None:
        # By the time of a norm over each head, Gemma 3 has turned the view to put the heads first, and Qwen has not.
        turned = output.ndim == 4 and inputs[0].stride(1) < inputs[0].stride(2)
        rows = (output.transpose(1, 2) if turned else output).reshape(self._tokens, -1)
        self._visit(tap, rows if columns is None else rows[:, columns])

    def _show_input(self, tap: str, module: Any, inputs: tuple[Tensor, ...]) -> None:
        self._visit(tap, inputs[0].reshape(self._tokens, -1))

    def _show_routing(self, router: str, routing: str, module: Any, inputs: Any, output: tuple[Tensor, ...]) -> None:
        logits, shares, chosen = output
        self._visit(router, logits)
        self._visit(routing, torch.zeros_like(logits).scatter(1, chosen, shares.to(logits.dtype)))


def _watched_attention(module: Any, query: Tensor, key: Tensor, *arguments: Any, **options: Any) -> Any:
    attend, show = sys.modules[type(module).__module__].eager_attention_forward, getattr(module, "show_value", None)
    if show is None:
        return attend(module, query, key, *arguments, **options)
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
