"""Faults of the mask, the scale, the caps, the grouping of heads and the cache."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from logitproof.formats.stored import Array
from logitproof.graph.taps import role_of, tap_name
from logitproof.model.model import Model
from logitproof.verify.diagnosis.catalogue.symptom import Symptom
from logitproof.verify.diagnosis.faults import Change, Fault, respecifying, setting

FLOAT16_MAX = float(np.finfo(np.float16).max)


def usual_faults(symptom: Symptom) -> Iterator[Fault]:
    spec, roles = symptom.model.spec, symptom.roles
    if "scores" in roles:
        yield no_mask()
        yield no_mask(keeps_window=True)
        yield _one_key_ahead()
        yield from map(window, _likely_windows(symptom))
        usual = (spec.width / spec.heads, spec.head_size, spec.head_size**2, 1)
        scales = (spec.attention_scale, *(size**-0.5 for size in usual))
        yield setting("attention_scale", "It scales the scores by {}.", "attention_scale", scales)
        yield from _caps("score_cap", "scores", spec.score_cap)
    if "logits" in roles:
        yield from _caps("logit_cap", "logits", spec.logit_cap)
    if roles & {"scores", "context"}:
        yield from _head_maps(symptom.model)
    if roles & {"cache_k", "cache_v"}:
        yield swapped_cache_write()
    if roles & {"k", "v"}:
        yield Fault("kv_swap", "It takes K for V and V for K.", _swapped_projections)
    saturating = (("cache_k", "cache_v"), ("scores",), tuple(spec.products), tuple(spec.products.values()))
    yield from (_saturated(group) for group in (*saturating, tuple(spec.inputs)) if roles.intersection(group))


def rare_faults(symptom: Symptom) -> Iterator[Fault]:
    if "scores" in symptom.roles and (size := symptom.model.spec.window) and symptom.position >= size:
        yield from map(window, range(size + 2, size + 24))


def no_mask(keeps_window: bool = False) -> Fault:
    changes = {"causal": False} | ({} if keeps_window else {"window": None})
    return Fault("causal_mask", "It lets a token see later ones.", lambda *_: Change(changes), reads_ahead=True)


def _one_key_ahead() -> Fault:
    def mask(scores: Array, _: object) -> Array:
        return np.where(np.tri(scores.shape[1], k=1, dtype=bool), scores, -np.inf)

    change = Change({"causal": False}, edits={"scores": mask})
    return Fault("causal_mask", "It lets a token see the next one.", lambda *_: change, reads_ahead=True)


def window(size: int | None) -> Fault:
    """In a model that mixes local and global blocks, another size changes only the local ones."""

    def change(model: Model, stage: int, _: float) -> Change | None:
        spec = model.spec
        if size == spec.window_at(stage) or (
            size and size != spec.window and spec.window and not spec.window_at(stage)
        ):
            return None
        return Change({"window": size, "local_layers": frozenset({stage}), "local_rotary": spec.rotary_at(stage)})

    return Fault("sliding_window", f"Its window is {size} keys." if size else "It has no sliding window.", change)


def _likely_windows(symptom: Symptom) -> list[int | None]:
    """A window that is too short first shows at its own length."""
    size = symptom.model.spec.window
    sizes = [*((None, size + 1, size - 1, size, 2 * size) if size else ()), symptom.position]
    if (role := role_of(symptom.tap)) in ("scores", "probs"):
        last = symptom.actual[:, -1]
        sizes.append(int((last > -1e4 if role == "scores" else last > 0).any(axis=0).sum()))
    return [size for size in dict.fromkeys(sizes) if size != 0]


def _caps(field: str, what: str, cap: float | None) -> Iterator[Fault]:
    if cap:
        yield respecifying("softcap", f"It does not cap the {what}.", **{field: None})
    yield setting("softcap", f"It caps the {what} at {{}}.", field, (cap or 10, 3, 30, 50))


def _head_maps(model: Model) -> Iterator[Fault]:
    heads, kv_heads = np.arange(model.spec.heads), model.spec.kv_heads
    maps: dict[tuple[Any, ...], str] = {tuple(heads % kv_heads): f"key head h mod {kv_heads}"}
    for group in range(1, len(heads) + 1):
        for chosen in (heads // group % kv_heads, np.minimum(heads // group, kv_heads - 1)):
            maps.setdefault(tuple(chosen), f"a key head by groups of {group}")
    maps.setdefault(tuple(kv_heads - 1 - head for head in model.spec.head_map), "the key heads in reverse order")
    for head_map, description in maps.items():
        if head_map != model.spec.head_map:
            yield respecifying("gqa_mapping", f"Its query head h reads {description}.", head_map=head_map)


def swapped_cache_write() -> Fault:
    change = Change(edits={"cache_k": lambda _, seen: seen["v"], "cache_v": lambda _, seen: seen["k_rope"]})
    return Fault("kv_swap", "It writes K to V's cache and V to K's.", lambda *_: change)


def _swapped_projections(model: Model, stage: int, _: float) -> Change | None:
    lazy = model.weights.lazy
    names = [
        (tap_name(stage, ours + end), tap_name(stage, theirs + end))
        for ours, theirs in ("kv", "vk")
        for end in ("", ".bias")
    ]
    return Change(weights={ours: lazy[theirs] for ours, theirs in names if ours in lazy and theirs in lazy})


def _saturated(roles: tuple[str, ...]) -> Fault:
    def clip(value: Array, _: Mapping[str, Array]) -> Array:
        return np.where(np.isfinite(value), value.clip(-FLOAT16_MAX, FLOAT16_MAX), value)

    change = Change(edits=dict.fromkeys(roles, clip))
    return Fault("overflow", "It holds values in float16, and cuts them off at 65,504.", lambda *_: change)
