"""Compares a GGUF's Spec with its source's."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from logitproof.errors import InputError
from logitproof.families.decoder.settings import Spec
from logitproof.graph.rope import Rotary
from logitproof.graph.taps import tap_name
from logitproof.model.model import Model
from logitproof.results.findings import FileFault, finding

# Converters compute RoPE's factors and magnitude in float32, each in its own order.
_ROUNDING = 1e-5

_SHAPE_FIELDS = ("layers", "width", "ffn_width", "vocab_size", "experts", "qk_norm", "post_norms")
# The cause that a difference shows, and the first tap it reaches. The head is judged by its weights.
_FIELDS = {
    "embed_scale": ("tensor_scaled", "embed"),
    "norm_epsilon": ("norm_epsilon", "blk.0.attn_norm"),
    "attention_scale": ("attention_scale", "blk.0.scores"),
    "causal": ("causal_mask", "blk.0.scores"),
    "score_cap": ("softcap", "blk.0.scores"),
    "gating": ("router", "blk.0.routing"),
    "experts_used": ("router", "blk.0.routing"),
    "routing_normalized": ("router", "blk.0.routing"),
    "activation": ("activation", "blk.0.act"),
    "logit_cap": ("softcap", "logits"),
}


def require_same_shape(source: Model, file: Model) -> None:
    pairs = [(field, getattr(source.spec, field), getattr(file.spec, field)) for field in _SHAPE_FIELDS]
    for role, label in (("q", "query width"), ("k", "key width")):
        pairs.append((label, source.spec.tap_shape(role, 1)[1], file.spec.tap_shape(role, 1)[1]))
    if source.spec.qk_norm:
        pairs.append(("head_size", source.spec.head_size, file.spec.head_size))
    if differing := [f"{field} {wanted} against {found}" for field, wanted, found in pairs if wanted != found]:
        raise InputError(f"{source.path} is another model than {file.path}: {', '.join(differing)}")


def compare_specs(source: Model, file: Model) -> list[FileFault]:
    wanted, found = source.spec, file.spec
    faults = [
        _fault(cause, _both(field, getattr(found, field), getattr(wanted, field)), tap, {field: getattr(found, field)})
        for field, (cause, tap) in _FIELDS.items()
        if not _same(getattr(wanted, field), getattr(found, field))
    ]
    if wanted.heads != found.heads:
        changes = {field: getattr(found, field) for field in ("heads", "kv_heads", "head_size", "head_map", "rotary")}
        others = [fault for fault in faults if fault.finding.cause != "attention_scale"]
        return [*others, _fault("gqa_mapping", _both("heads", found.heads, wanted.heads), "blk.0.q_rope", changes)]
    return _merged([*faults, *_windows(wanted, found), *_rotaries(wanted, found)])


def _windows(wanted: Spec, found: Spec) -> Iterator[FileFault]:
    """A window that holds the whole context is none."""
    context = min(wanted.context_length, found.context_length)
    for layer in range(wanted.layers):
        ours, theirs = (spec.window_at(layer) for spec in (wanted, found))
        sizes = [min(size or context, context) for size in (ours, theirs)]
        # Which blocks are local also decides their RoPE.
        if sizes[0] != sizes[1] or (bool(ours) != bool(theirs) and wanted.local_rotary):
            changes = {"window": found.window, "local_layers": found.local_layers}
            fault = _fault("sliding_window", _both("The window", theirs, ours), tap_name(layer, "scores"), changes)
            yield replace(fault, finding=replace(fault.finding, position=min(sizes) if sizes[0] != sizes[1] else None))
            return


def _rotaries(wanted: Spec, found: Spec) -> Iterator[FileFault]:
    alike = [layer for layer in range(wanted.layers) if bool(wanted.window_at(layer)) == bool(found.window_at(layer))]
    split = wanted.local_rotary or found.local_rotary
    kinds = {bool(split) and layer in wanted.local_layers: layer for layer in reversed(alike if split else [0])}
    for local, layer in sorted(kinds.items(), key=lambda kind: kind[1]):
        for cause, detail, changed in _rotary_faults(wanted.rotary_at(layer), found.rotary_at(layer)):
            place = "In the blocks with a window: " if local else ""
            changes = {"local_rotary" if local else "rotary": changed}
            yield _fault(cause, place + detail, tap_name(layer, "q_rope"), changes)


def _rotary_faults(wanted: Rotary, found: Rotary) -> Iterator[tuple[str, str, Rotary]]:
    if wanted.base != found.base:
        yield "rope_base", _both("The RoPE base", found.base, wanted.base), wanted.with_base(found.base)
    rescaled = replace(found, base=wanted.base)
    if wanted.size != found.size:
        yield "rotary_dim", _both("The rotated part of a head", found.size, wanted.size), rescaled
        return
    # YaRN's factors follow from the base, which is not to be reported twice.
    wanted = wanted.with_base(found.base)
    for label, tokens in (("", 0), (" on a long prompt", 2**32)):
        ours, theirs = (np.array(each.factors_for(tokens)) for each in (wanted, found))
        if not np.allclose(theirs, ours, rtol=_ROUNDING, atol=0):
            pair = int(np.abs(theirs / ours - 1).argmax())
            yield "rope_scaling", _both(f"The divisor of frequency {pair}{label}", theirs[pair], ours[pair]), rescaled
            return
    if wanted.long_factors and found.long_factors and wanted.long_after != found.long_after:
        yield "rope_scaling", _both("LongRoPE's original context", found.long_after, wanted.long_after), rescaled
    elif not np.isclose(wanted.magnitude, found.magnitude, rtol=_ROUNDING, atol=0):
        yield "rope_scaling", _both("RoPE's magnitude", found.magnitude, wanted.magnitude), rescaled


def _merged(faults: list[FileFault]) -> list[FileFault]:
    """One for each cause."""
    merged: dict[str, FileFault] = {}
    for fault in faults:
        if (first := merged.setdefault(fault.finding.cause, fault)) is not fault:
            both = replace(first.finding, detail=f"{first.finding.detail} {fault.finding.detail}")
            merged[both.cause] = FileFault(both, {**first.spec, **fault.spec})
    return list(merged.values())


def _fault(cause: str, detail: str, tap: str, changes: dict[str, Any]) -> FileFault:
    return FileFault(finding("file", cause, detail, tap), changes)


def _same(wanted: object, found: object) -> bool:
    """Floats may differ in float32's last place."""
    if isinstance(wanted, float) and isinstance(found, float):
        return bool(np.isclose(wanted, found, rtol=2.0**-22, atol=0))
    return wanted == found


def _both(name: str, found: object, wanted: object) -> str:
    shown = [
        "none" if each is None else np.float32(each) if isinstance(each, float) else each for each in (found, wanted)
    ]
    return f"{name} is {shown[0]!s} in the file and {shown[1]!s} in the source."
