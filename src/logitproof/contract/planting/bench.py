"""transformers with a source's config and a GGUF's weights, open to planted faults."""

import inspect
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from random import Random
from types import ModuleType
from typing import Any
from unittest.mock import patch

import transformers
from torch import Tensor

from logitproof.engines.transformers_backend import TransformersBackend
from logitproof.engines.transformers_loading import fill, network_map
from logitproof.graph.graph import Graph
from logitproof.graph.operators import Linear
from logitproof.graph.step import Step
from logitproof.graph.taps import layer_of, tap_name, tap_of
from logitproof.model.model import NativeModel

TOKENS = 40


@dataclass
class Bench:
    """Change `config` before touching `engine`."""

    source: NativeModel
    file: NativeModel
    random: Random
    patches: ExitStack = field(default_factory=ExitStack)
    declared: dict[str, str] = field(default_factory=dict)
    """The engine's trace will declare these."""

    @cached_property
    def _whole_config(self) -> Any:
        return transformers.AutoConfig.from_pretrained(self.source.path)

    @property
    def config(self) -> Any:
        return self._whole_config.get_text_config()

    @cached_property
    def engine(self) -> TransformersBackend:
        engine = TransformersBackend(self.source, self._whole_config)
        fill(engine.network.requires_grad_(False), self.file)
        return engine

    @property
    def graph(self) -> Graph:
        return self.source.graph

    def layers(self, role: str, test: Callable[[Any], object] = lambda _: True) -> list[int]:
        """Lists the blocks that have a step of that role whose operator passes the test."""
        taps = {layer: tap_name(layer, role) for layer in range(self.graph.layers)}
        return [layer for layer, tap in taps.items() if tap in self.graph and test(self.graph[tap].op)]

    def some(self, layers: list[int]) -> list[int]:
        """Chooses at random either all of the blocks or one of them."""
        return self.random.choice([layers, [self.random.choice(layers)]]) if layers else []

    def module(self, layer: int, weight: str, parent: bool = False) -> Any:
        return self.engine.module(tap_name(layer, weight), parent)

    def block(self, layer: int) -> Any:
        return self.engine.block(layer)

    @property
    def rotated_layers(self) -> list[int]:
        return self.layers("q_rope", lambda op: op.applied)

    def rope(self) -> tuple[dict[str, Any], list[int]]:
        """Returns the RoPE settings of the blocks without a window, and those blocks. Without RoPE, both are empty."""
        settings, layers = getattr(self.config, "rope_parameters", None) or {}, self.rotated_layers
        if "main" in settings:
            return settings["main"], layers
        if "full_attention" in settings:
            return settings["full_attention"], self.layers("scores", lambda op: not op.window)
        return settings, layers

    @property
    def rotates_like_llama(self) -> bool:
        """Says whether one function turns Q and K, with a cosine for each element."""
        # Where the `kernels` package is installed, it wraps that function and hides its signature.
        takes_both = "def apply_rotary_pos_emb(q, k," in inspect.getsource(self.code) and bool(self.rotated_layers)
        return takes_both and self.config.model_type != "gpt_oss" and not self.layers("latent")

    def change_matrix(
        self, change: Callable[[Tensor], Tensor], test: Callable[[Step, Tensor], bool] = lambda *_: True
    ) -> int | None:
        """Changes a whole matrix that chooses no experts or keys. `change` gets it with a row for each output."""
        found = []
        for stack in self.source.stacks(network_map(self.engine.network, self.source)).values():
            step = self.graph[tap_of(weight := next(iter(stack.members)))]
            is_plain = weight == step.tap and len(stack.members) == 1 and type(step.op) is Linear
            if is_plain and (layer := layer_of(weight)) is not None and not re.match("router|index|.*_mix", step.role):
                values = self.engine.module(weight).weight
                if test(step, values):
                    found.append((values.T if stack.place.by_column else values, layer))
        if not found:
            return None
        values, layer = self.random.choice(found)
        values.copy_(change(values.clone()))
        return layer

    def wrap(self, name: str, wrapper: Callable[..., Any]) -> None:
        """Replaces a function of the family's module. `wrapper` takes the original first."""
        original = getattr(self.code, name)
        self.patches.enter_context(
            patch.object(self.code, name, lambda *args, **options: wrapper(original, *args, **options))
        )

    def rotation(self, rotate: Callable[..., Any]) -> int | None:
        """Replaces the function that turns Q and K. `rotate` takes the original, Q, K, the cosines and the sines."""
        if not self.rotates_like_llama:
            return None
        self.wrap("apply_rotary_pos_emb", rotate)
        return self.rotated_layers[0]

    def round_cache(self, change: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]) -> None:
        """Changes the keys and values on their way into attention, in every block."""

        def attend(original: Any, module: Any, query: Tensor, *inputs: Tensor, **options: Any) -> Any:
            return original(module, query, *change(*inputs[:2]), *inputs[2:], **options)

        self.wrap("eager_attention_forward", attend)

    def attention(
        self, change: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]], layers: list[int]
    ) -> int | None:
        """Changes the keys, values and mask on their way into attention, in some of those blocks."""
        layers = self.some(layers)
        chosen = [self.module(layer, "q", parent=True) for layer in layers]

        def attend(original: Any, module: Any, query: Tensor, *inputs: Tensor, **options: Any) -> Any:
            key, value, mask = change(*inputs) if module in chosen else inputs
            with patch.object(module, "num_key_value_groups", query.shape[1] // key.shape[1], create=True):
                return original(module, query, key, value, mask, **options)

        self.wrap("eager_attention_forward", attend)
        return first(layers)

    @property
    def code(self) -> ModuleType:
        return sys.modules[type(self.engine.decoder).__module__]


EnginePlanter = Callable[[Bench], int | None]
"""Returns the first block affected, or None where the family cannot have the fault."""


def first(layers: Sequence[int]) -> int | None:
    return min(layers, default=None)
