"""Steers a family with no native reference through hooks in transformers."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from logitproof.engines.transformers_loading import load_checkpoint
from logitproof.errors import InputError
from logitproof.formats.stored import Array
from logitproof.formats.vectors import FFN_WRITER, HOOKS, RESIDUAL
from logitproof.model.model import ModelFiles
from logitproof.steering.facts import Facts
from logitproof.steering.steerable import Prompts, Steerable, next_tokens


class HookedSteerable(Steerable):
    def __init__(self, model: ModelFiles) -> None:
        """Builds the network without weights, to see which sites it has."""
        self._model = model
        try:
            config = transformers.AutoConfig.from_pretrained(model.path, trust_remote_code=False)
            with torch.device("meta"):
                outline = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)
        except Exception as error:  # Its validators raise several unrelated types.
            raise InputError(f"{model.path}: transformers builds no language model of it: {error}") from error
        text, blocks = config.get_text_config(), self._blocks(outline)
        sites = tuple(site for site in HOOKS if all(_module_at(block, site) is not None for block in blocks))
        super().__init__(Facts(text.model_type, len(blocks), model.extent.width, getattr(text, "hc_mult", 1), sites))

    @cached_property
    def network(self) -> Any:
        return load_checkpoint(self._model.path, "eager")

    def capture(self, prompts: Prompts, site: str, layers: Collection[int]) -> dict[int, Array]:
        found: dict[int, list[Array]] = {layer: [] for layer in layers}

        def watch(at: str, layer: int, values: Tensor) -> None:
            if at == site and layer in found:
                shape = (-1, self.facts.streams_at(site), self.facts.width)
                found[layer].append(values.reshape(shape)[-1].numpy().copy())

        with self._hooked(watch):
            for prompt in prompts:
                self.network(input_ids=torch.tensor([prompt]), use_cache=False)
        return {layer: np.stack(rows) for layer, rows in found.items()}

    def probe(self, prompts: Prompts, every_position: bool = False) -> Array:
        with self._hooked():
            logits = (self.network(input_ids=torch.tensor([prompt]), use_cache=False).logits[0] for prompt in prompts)
            return np.concatenate([each[0 if every_position else -1 :].numpy().copy() for each in logits])

    def generate(self, prompts: Prompts, count: int, stop: Collection[int]) -> list[list[int]]:
        """Avoids transformers' own loop, which would take penalties and sampling from the checkpoint's config."""
        made = []
        with self._hooked():
            for prompt in prompts:
                tokens, fed, cache = list[int](), list(prompt), dict[str, Any]()
                while len(tokens) < count:
                    output = self.network(input_ids=torch.tensor([fed]), use_cache=True, **cache)
                    if (token := next_tokens(output.logits[0, -1:].numpy())[0]) in stop:
                        break
                    tokens.append(token)
                    names = [key for key in ("cache", "past_key_values", "cache_params") if key in output]
                    cache = {key: output[key] for key in names[:1]}
                    fed = [token] if cache else [*prompt, *tokens]
                made.append(tokens)
        return made

    def _blocks(self, network: Any) -> list[Any]:
        lists = (each for each in network.get_decoder().modules() if isinstance(each, torch.nn.ModuleList))
        if blocks := next((list(each) for each in lists if len(each) == self._model.extent.layers), None):
            return blocks
        raise InputError(f"{self._model.path}: transformers shows no list of its blocks to hook")

    @contextmanager
    def _hooked(self, watch: Callable[[str, int, Tensor], None] | None = None) -> Iterator[None]:
        def hook(site: str, layer: int, _: Any, __: Any, output: Any) -> Any:
            values = self._steer(site, layer, output[0] if isinstance(output, tuple) else output).contiguous()
            if watch:
                watch(site, layer, values)
            return (values, *output[1:]) if isinstance(output, tuple) else values

        blocks = self._blocks(self.network)
        with ExitStack() as hooks, torch.inference_mode():
            for layer, block in enumerate(blocks):
                for site in self.facts.sites:
                    hooks.enter_context(_module_at(block, site).register_forward_hook(partial(hook, site, layer)))
            yield


def _module_at(block: Any, site: str) -> Any:
    """Returns the module whose output is the site's value. If a norm follows the FFN, both writers are norms."""
    if site == RESIDUAL:
        return block
    names: tuple[str, ...] = ("mlp", "feed_forward") if site == FFN_WRITER else ("self_attn", "linear_attn", "attn")
    if hasattr(block, "post_feedforward_layernorm"):
        names = ("post_feedforward_layernorm" if site == FFN_WRITER else "post_attention_layernorm",)
    return next((getattr(block, name) for name in names if hasattr(block, name)), None)
