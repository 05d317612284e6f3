"""The catalogue of faults. Each is a changed spec, weight or edit, so the reference has no branch for any."""

from dataclasses import dataclass, field, replace

import numpy as np

from logitproof.backends import numpy_operators as op
from logitproof.backends.base import Edit
from logitproof.formats.stored import Array
from logitproof.model.model import Model
from logitproof.model.taps import tap_name


@dataclass(frozen=True)
class Fault:
    cause: str
    model: Model
    edits: dict[str, Edit] = field(default_factory=dict)
    """They assume a pass that starts at position 0."""


def transposed(model: Model, weight: str) -> Fault:
    return Fault("transposed", replace(model, weights=model.weights.replaced(weight, model.weights[weight].T)))


def ignored_head(model: Model) -> Fault:
    return Fault("output_head", replace(model, weights=model.weights.replaced("logits", model.weights["embed"])))


def no_mask(model: Model) -> Fault:
    return Fault("causal_mask", replace(model, spec=replace(model.spec, causal=False)))


def changed_epsilon(model: Model, epsilon: float) -> Fault:
    return Fault("norm_epsilon", replace(model, spec=replace(model.spec, norm_epsilon=epsilon)))


def late_queries(model: Model, layer: int) -> Fault:
    """Q's positions are one too high. Moving K's alike would be harmless."""

    def turn_further(q: Array) -> Array:
        return op.rope(q, _angles(model, np.ones(len(q))))

    return Fault("position_offset", model, {tap_name(layer, "q_rope"): turn_further})


def adjacent_pairing(model: Model, layer: int) -> Fault:
    """RoPE turns neighbours together, where the source turns the two halves."""

    def pair_anew(rotated: Array) -> Array:
        angles = _angles(model, np.arange(len(rotated)))
        order = np.arange(rotated.shape[1]).reshape(-1, model.spec.head_size // 2, 2).swapaxes(1, 2).ravel()
        return op.rope(op.rope(rotated, -angles)[:, order], angles)[:, np.argsort(order)]

    return Fault("rope_pairing", model, {tap_name(layer, role): pair_anew for role in ("q_rope", "k_rope")})


def swapped_cache_write(model: Model, layer: int) -> Fault:
    fresh: dict[str, Array] = {}

    def remember(role: str) -> Edit:
        def edit(values: Array) -> Array:
            fresh[role] = values
            return values

        return edit

    def write(role: str) -> Edit:
        return lambda cache: np.concatenate([cache[: -len(fresh[role])], fresh[role]])

    edits = {"v": remember("v"), "k_rope": remember("k_rope"), "cache_k": write("v"), "cache_v": write("k_rope")}
    return Fault("kv_swap", model, {tap_name(layer, role): edit for role, edit in edits.items()})


def _angles(model: Model, positions: Array) -> Array:
    return op.rope_angles(positions, model.spec.rope_base, model.spec.rope_factors)
