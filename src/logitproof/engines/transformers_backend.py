"""transformers' own forward pass in float32, watched through hooks."""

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
from logitproof.engines.transformers_loading import load_checkpoint, load_gguf
from logitproof.families.tensor_map import stacks
from logitproof.graph.taps import role_of, tap_name
from logitproof.model.model import Model

Show = Callable[[str, Tensor], None]

_WATCHED = "logitproof_watched_eager"


class TransformersBackend(Backend):
    name = "transformers"

    def __init__(self, model: Model, config: Any = None) -> None:
        """`config` stands in for a checkpoint's own."""
        super().__init__(model)
        transformers.AttentionInterface.register(_WATCHED, _watched_attention)
        transformers.AttentionMaskInterface.register(_WATCHED, eager_mask)
        self.network = load_gguf(model, _WATCHED) if model.gguf else load_checkpoint(model.path, _WATCHED, config)
        self.decoder = self.network.get_decoder()

    def taps(self, cached: bool = False) -> tuple[str, ...]:
        """What happens inside an expert is a local variable there."""
        hidden = ("gate", "up", "act") if self.model.spec.experts else ()
        return tuple(tap for tap in super().taps() if role_of(tap) not in hidden)

    def module(self, tap: str) -> Any:
        return self.decoder.get_submodule(self.model.family.module(tap).removeprefix("model."))

    def _forward(self, token_ids: Sequence[int], visit: Visit, wanted: frozenset[str], start: int | None) -> None:
        def show(tap: str, value: Tensor) -> None:
            if tap in wanted:
                visit(tap, value.float().numpy())

        spec = self.model.spec
        shapes = {
            weight: shape
            for weight, shape in spec.weight_shapes().items()
            if role_of(weight) not in ("logits", "router") and not spec.is_expert_role(role_of(weight))
        }
        # Taps that are no module's output, but the input of the module that makes another.
        inputs = {"resid_mid": "ffn_norm"} | {
            source: role
            for role, source in spec.products.items()
            if source == "context" or (source == "act" and not spec.experts)
        }
        with ExitStack() as hooks, torch.inference_mode():

            def after(module: Any, hook: Callable[..., None], *bound: Any) -> None:
                hooks.enter_context(module.register_forward_hook(partial(hook, show, *bound)))

            for stack in stacks(shapes, self.model.family.module).values():
                taps = list(stack.members)
                if role_of(taps[0]) in ("q_norm", "k_norm"):
                    after(self.module(taps[0]), _show_heads, taps[0])
                else:
                    widths = {tap: spec.tap_shape(role_of(tap), 1)[1] for tap in taps}
                    after(self.module(taps[0]), _show_output, widths)
            for layer, block in enumerate(self.decoder.layers):
                block.self_attn.show_tap = show
                after(block, _show_output, {tap_name(layer, "resid_post"): spec.width})
                if spec.experts:
                    after(block.mlp.gate, _show_routing, layer)
                    after(block.mlp, _show_output, {tap_name(layer, "ffn_out"): spec.width})
                for role, consumer in inputs.items():
                    hook = partial(_show_input, show, tap_name(layer, role))
                    hooks.enter_context(self.module(tap_name(layer, consumer)).register_forward_pre_hook(hook))
            show("logits", self.network(torch.tensor([token_ids]), use_cache=False).logits[0])


def _show_output(show: Show, widths: dict[str, int], module: Any, inputs: Any, output: Tensor) -> None:
    for tap, part in zip(widths, output[0].split(list(widths.values()), dim=-1), strict=True):
        show(tap, part)


def _show_input(show: Show, tap: str, module: Any, inputs: tuple[Tensor, ...]) -> None:
    show(tap, inputs[0][0])


def _show_heads(show: Show, tap: str, module: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    # Gemma has by now turned the view to put heads first, and Qwen has not.
    turned = inputs[0].stride(1) < inputs[0].stride(2)
    show(tap, (output.transpose(1, 2) if turned else output)[0].flatten(1))


def _show_routing(show: Show, layer: int, module: Any, inputs: Any, output: tuple[Tensor, ...]) -> None:
    logits, shares, chosen = output
    show(tap_name(layer, "router"), logits)
    show(tap_name(layer, "routing"), torch.zeros_like(logits).scatter(1, chosen, shares.to(logits.dtype)))


def _watched_attention(module: Any, query: Tensor, key: Tensor, *arguments: Any, **options: Any) -> Any:
    attend = sys.modules[type(module).__module__].eager_attention_forward
    layer, show = module.layer_idx, module.show_tap
    show(tap_name(layer, "q_rope"), query[0].transpose(0, 1).flatten(1))
    show(tap_name(layer, "k_rope"), key[0].transpose(0, 1).flatten(1))
    with _SoftmaxInput() as watcher:
        context, probs = attend(module, query, key, *arguments, **options)
    # transformers masks by adding the lowest float.
    scores = watcher.scores[0]
    show(tap_name(layer, "scores"), scores.masked_fill(scores <= torch.finfo(scores.dtype).min / 2, -torch.inf))
    show(tap_name(layer, "probs"), probs[0])
    return context, probs


class _SoftmaxInput(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """The scores are a local variable there, so they are caught on their way into softmax."""

    scores: Tensor

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.nn.functional.softmax:
            self.scores = args[0]
        return function(*args, **(kwargs or {}))
