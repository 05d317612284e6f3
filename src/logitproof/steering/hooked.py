"""Steers a family with no native reference through hooks in transformers."""

from collections.abc import Collection
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from logitproof.engines.any_family.passes import logits_of, states_after
from logitproof.engines.any_family.tapped import TappedNetwork, TapVisit
from logitproof.engines.executor import batches
from logitproof.formats.stored import Array
from logitproof.formats.vectors import HOOKS
from logitproof.graph.taps import tap_name
from logitproof.model.model import ModelFiles
from logitproof.steering.facts import ROLES, Facts
from logitproof.steering.steerable import TOKENS_AT_ONCE, Prompts, Steerable, next_tokens
from logitproof.verify.network.opening import open_network


class HookedSteerable(Steerable):
    def __init__(self, model: ModelFiles, source: ModelFiles | None = None) -> None:
        network = TappedNetwork(*open_network(model, source), model)
        layers, taps = network.outline.layers, set(network.taps())
        sites = tuple(site for site in HOOKS if {tap_name(layer, ROLES[site]) for layer in range(layers)} <= taps)
        family = network.lazy.config.get_text_config().model_type
        super().__init__(Facts(family, layers, network.outline.width, network.streams, sites))
        self._network, self._lazy, self.notes = network, network.lazy, network.notes

    def capture(self, prompts: Prompts, site: str, layers: Collection[int]) -> dict[int, Array]:
        found: dict[int, list[Array]] = {layer: [] for layer in layers}

        def keep(layer: int, rows: Tensor) -> Tensor:
            rows = self._steered_rows(site, layer, rows)
            found[layer].append(rows[-1].reshape(-1, self.facts.width).numpy().copy())
            return rows

        visits = self._visits() | {tap_name(layer, ROLES[site]): partial(keep, layer) for layer in layers}
        with self._network.visiting(visits):
            for batch in batches(prompts, len, TOKENS_AT_ONCE):
                states_after(self._lazy, batch, depth=max(layers) + 1)
        return {layer: np.stack(rows) for layer, rows in found.items()}

    def probe(self, prompts: Prompts, every_position: bool = False) -> Array:
        last = 0 if every_position else 1
        passes = (logits_of(self._lazy, batch, last) for batch in batches(prompts, len, TOKENS_AT_ONCE))
        with self._network.visiting(self._visits()):
            return np.concatenate([logits.numpy().copy() for each in passes for logits in each])

    def generate(self, prompts: Prompts, count: int, stop: Collection[int]) -> list[list[int]]:
        """Avoids transformers' own loop, which would take penalties and sampling from the checkpoint's config."""
        made = []
        with self._network.visiting(self._visits()), torch.no_grad():
            for prompt in prompts:
                tokens, fed, cache = list[int](), list(prompt), dict[str, Any]()
                while len(tokens) < count:
                    output = self._lazy.module(input_ids=torch.tensor([fed]), use_cache=True, **cache)
                    if (token := next_tokens(output.logits[0, -1:].numpy())[0]) in stop:
                        break
                    tokens.append(token)
                    names = [key for key in ("cache", "past_key_values", "cache_params") if key in output]
                    cache = {key: output[key] for key in names[:1]}
                    fed = [token] if cache else [*prompt, *tokens]
                made.append(tokens)
        return made

    def _visits(self) -> dict[str, TapVisit]:
        places = ((vector.hook, layer) for vector in self._bound for layer in vector.directions)
        return {tap_name(layer, ROLES[site]): partial(self._steered_rows, site, layer) for site, layer in places}

    def _steered_rows(self, site: str, layer: int, rows: Tensor) -> Tensor:
        return self._steer(site, layer, rows.unflatten(1, (-1, self.facts.width))).flatten(1)
