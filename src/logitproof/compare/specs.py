"""Compares a GGUF's Spec with its source's."""

import numpy as np

from logitproof.compare.findings import Finding, finding
from logitproof.errors import InputError
from logitproof.model.model import Model

# Converters compute Llama 3's factors in float32, each in its own order.
_FACTOR_ROUNDING = 1e-5

_SHAPE_FIELDS = ("layers", "width", "ffn_width", "vocab_size")
# The cause that a difference shows, and the first tap it reaches. The head is judged by its weights.
_FIELDS = {
    "norm_epsilon": ("norm_epsilon", "blk.0.attn_norm"),
    "heads": ("unknown", "blk.0.q_rope"),
    "rope_base": ("rope_base", "blk.0.q_rope"),
    "causal": ("causal_mask", "blk.0.scores"),
}


def require_same_shape(source: Model, file: Model) -> None:
    pairs = [(field, getattr(source.spec, field), getattr(file.spec, field)) for field in _SHAPE_FIELDS]
    for role, label in (("q", "query width"), ("k", "key width")):
        wanted, found = (model.weights.lazy[f"blk.0.{role}"].shape[0] for model in (source, file))
        pairs.append((label, wanted, found))
    if differing := [f"{field} {wanted} against {found}" for field, wanted, found in pairs if wanted != found]:
        raise InputError(f"{source.path} is another model than {file.path}: {', '.join(differing)}")


def compare_specs(source: Model, file: Model) -> list[Finding]:
    findings = []
    for field, (cause, tap) in _FIELDS.items():
        wanted, found = getattr(source.spec, field), getattr(file.spec, field)
        if wanted != found:
            detail = f"{field} is {_shown(found)} in the file and {_shown(wanted)} in the source."
            findings.append(finding("file", cause, detail, tap))
    wanted, found = np.array(source.spec.rope_factors), np.array(file.spec.rope_factors)
    if wanted.shape == found.shape and not np.allclose(found, wanted, rtol=_FACTOR_ROUNDING, atol=0):
        pair = int(np.abs(found / wanted - 1).argmax())
        detail = f"Rotary frequency {pair} is divided by {found[pair]:g} in the file, {wanted[pair]:g} in the source."
        findings.append(finding("file", "rope_scaling", detail, "blk.0.q_rope"))
    return findings


def _shown(value: object) -> str:
    return str(np.float32(value) if isinstance(value, float) else value)
