"""A family: how one kind of model maps to a Spec and to weight names, in both directions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from logitproof.formats.gguf_reader import GGUFFile
from logitproof.formats.gguf_writer import Plain
from logitproof.formats.stored import Array
from logitproof.model.spec import Spec
from logitproof.model.taps import layer_of, role_of


@dataclass(frozen=True)
class Config:
    """What a checkpoint's `config.json` says."""

    spec: Spec
    biased_roles: frozenset[str]
    unread_keys: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Family:
    architecture: str
    """GGUF's `general.architecture`."""
    model_types: tuple[str, ...]
    """transformers' `model_type`."""
    names: Mapping[str, tuple[str, str]]
    """For each role, its module in the checkpoint and its tensor in GGUF; `{}` is the block."""
    adjacent_rope: bool
    """Whether GGUF stores Q and K for rotating neighbours, where the source rotates the two halves."""
    from_config: Callable[[Path], Config]
    from_gguf: Callable[[GGUFFile], Spec]
    to_config: Callable[[Spec, frozenset[str]], dict[str, Any]]
    to_gguf: Callable[[Spec], tuple[dict[str, Plain], dict[str, Array]]]
    """The metadata, and the tensors that belong to the Spec instead of the weights."""

    def module(self, weight: str) -> str:
        return self._stem(weight, 0)

    def checkpoint_name(self, weight: str) -> str:
        return self._stem(weight, 0) + _suffix(weight)

    def gguf_name(self, weight: str) -> str:
        return self._stem(weight, 1) + _suffix(weight)

    def gguf_order(self, spec: Spec, role: str) -> Array | None:
        """Where GGUF keeps each source row of a weight, and llama.cpp each column of a tap."""
        heads = {"q": spec.heads, "k": spec.kv_heads}.get(role.removesuffix("_rope"))
        if heads is None or not self.adjacent_rope:
            return None
        return np.arange(heads * spec.head_size).reshape(heads, -1, 2).swapaxes(1, 2).ravel()

    def _stem(self, weight: str, side: int) -> str:
        return self.names[role_of(weight)][side].format(layer_of(weight))


def _suffix(weight: str) -> str:
    return ".bias" if weight.endswith(".bias") else ".weight"
