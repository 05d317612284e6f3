"""transformers' own forward pass in float32, watched through hooks."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.masking_utils import eager_mask
from transformers.models.llama.modeling_llama import eager_attention_forward

from logitproof.backends.base import Backend, Visit
from logitproof.errors import EngineError, InputError
from logitproof.model.model import Model
from logitproof.model.spec import grouped_heads
from logitproof.model.taps import role_of, tap_name

Show = Callable[[str, Tensor], None]

_WATCHED = "logitproof_watched_eager"
# Taps that are no module's output, but the input of the module that makes another.
_INPUT_OF = {"context": "attn_out", "resid_mid": "ffn_norm", "act": "ffn_out"}


class TransformersBackend(Backend):
    name = "transformers"

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        transformers.logging.disable_progress_bar()
        transformers.AttentionInterface.register(_WATCHED, _watched_attention)
        transformers.AttentionMaskInterface.register(_WATCHED, eager_mask)
        if not model.spec.causal or model.spec.head_map != grouped_heads(model.spec.heads, model.spec.kv_heads):
            raise InputError("the transformers backend runs only a causal mask and grouped heads")
        try:
            self.network = (_from_gguf(model) if model.gguf else _from_checkpoint(model)).eval()
        except Exception as error:  # Its validators raise several unrelated types.
            raise EngineError(f"transformers could not load {model.path}: {error}") from error

    def _forward(self, token_ids: Sequence[int], visit: Visit, wanted: frozenset[str], start: int | None) -> None:
        def show(tap: str, value: Tensor) -> None:
            if tap in wanted:
                visit(tap, value[0].numpy())

        def module(weight: str) -> Any:
            return self.network.get_submodule(self.model.family.module(weight))

        with ExitStack() as hooks, torch.inference_mode():
            for weight in self.model.spec.weight_shapes().keys() - {"logits"}:
                hooks.enter_context(module(weight).register_forward_hook(partial(_after, show, weight)))
            for layer, block in enumerate(self.network.model.layers):
                hooks.enter_context(block.register_forward_hook(partial(_after, show, tap_name(layer, "resid_post"))))
                for role, consumer in _INPUT_OF.items():
                    hook = partial(_before, show, tap_name(layer, role))
                    hooks.enter_context(module(tap_name(layer, consumer)).register_forward_pre_hook(hook))
            show("logits", self.network(torch.tensor([token_ids]), use_cache=False, show_tap=show).logits)


def _from_checkpoint(model: Model) -> Any:
    """Loaded by transformers itself, so that nothing of our reading of the files is involved."""
    return transformers.AutoModelForCausalLM.from_pretrained(
        model.path,
        dtype=torch.float32,
        attn_implementation=_WATCHED,
        use_safetensors=True,
        trust_remote_code=False,
    )


def _from_gguf(model: Model) -> Any:
    """Filled from our reader, because transformers' GGUF loader misreads some models."""
    biased = frozenset(role_of(name) for name in model.weights.lazy if name.endswith(".bias"))
    config = transformers.AutoConfig.for_model(**model.family.to_config(model.spec, biased))
    network = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32, attn_implementation=_WATCHED)
    for name, weight in model.stored_weights().items():
        network.get_parameter(model.family.checkpoint_name(name)).data = torch.tensor(weight.values())
    network.model.rotary_emb.inv_freq /= torch.tensor(model.spec.rope_factors)
    return network


def _after(show: Show, tap: str, module: Any, inputs: Any, output: Tensor) -> None:
    show(tap, output)


def _before(show: Show, tap: str, module: Any, inputs: tuple[Tensor, ...]) -> None:
    show(tap, inputs[0])


def _watched_attention(
    module: Any, query: Tensor, key: Tensor, *arguments: Any, show_tap: Show, **options: Any
) -> tuple[Tensor, Tensor]:
    layer = module.layer_idx
    show_tap(tap_name(layer, "q_rope"), query.transpose(1, 2).flatten(2))
    show_tap(tap_name(layer, "k_rope"), key.transpose(1, 2).flatten(2))
    with _SoftmaxInput() as watcher:
        context, probs = eager_attention_forward(module, query, key, *arguments, **options)
    # transformers masks by adding the lowest float.
    masked = watcher.scores <= torch.finfo(torch.float32).min / 2
    show_tap(tap_name(layer, "scores"), watcher.scores.masked_fill(masked, -torch.inf))
    show_tap(tap_name(layer, "probs"), probs)
    return context, probs


class _SoftmaxInput(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """The scores are a local variable there, so they are caught on their way into softmax."""

    scores: Tensor

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.nn.functional.softmax:
            self.scores = args[0]
        return function(*args, **(kwargs or {}))
