"""Takes a step that is a product apart into one product for each weight, so that experts need no other rules."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from logitproof.families.decoder.settings import Spec
from logitproof.formats.stored import Array
from logitproof.graph.numpy_ops import largest
from logitproof.graph.taps import role_of


@dataclass(frozen=True)
class Product:
    weight: str
    tokens: Array | slice
    x: Array
    share: Array
    """What each token's result is multiplied by."""
    slot: Array | int = 0
    """Which of the tap's equal runs of columns it is added to."""


def products_of(spec: Spec, tap: str, seen: Mapping[str, Array]) -> Iterator[Product]:
    role = role_of(tap)
    x = seen[spec.products[role]]
    if not spec.is_expert_role(role):
        yield Product(tap, slice(None), x, np.ones(len(x), np.float32))
        return
    chosen = largest(seen["routing"], spec.experts_used)
    for expert in np.unique(chosen):
        tokens, slots = np.nonzero(chosen == expert)
        if role == "ffn_out":
            rows = x.reshape(*chosen.shape, -1)[tokens, slots]
            yield Product(f"{tap}.{expert}", tokens, rows, seen["routing"][tokens, expert])
        else:
            yield Product(f"{tap}.{expert}", tokens, x[tokens], np.ones(len(tokens), np.float32), slots)
