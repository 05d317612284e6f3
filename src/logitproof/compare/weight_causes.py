"""Compares all of a GGUF's weights with their source, and names what the weights show outright."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from logitproof.compare.comparison import Comparison
from logitproof.compare.findings import Finding, finding
from logitproof.compare.weights import WeightMatch, compare_weight
from logitproof.errors import InputError
from logitproof.formats.stored import Array, block_size
from logitproof.model.model import Model
from logitproof.model.taps import role_of
from logitproof.model.weights import Weight
from logitproof.progress import progress_bar

_UNEXPLAINED = ("unknown", "tensor_corrupt")


@dataclass(frozen=True)
class _Suspect:
    weight: str
    cause: str
    evidence: str


def compare_weights(source: Model, file: Model) -> tuple[list[Comparison], list[Finding]]:
    comparisons, suspects = [], []
    names = list(source.stored_weights() | file.stored_weights())
    with progress_bar("Comparing weights", len(names)) as advance:
        for name in names:
            if name in source.weights and name in file.weights:
                match = compare_weight(name, source.weights.lazy[name], file.weights.lazy[name])
                comparisons.append(match.comparison)
                if not match.comparison.within_limit:
                    suspects.append(_Suspect(name, *_explain(name, source, file, match)))
            else:
                suspects += _lone_bias(name, source, file)
            advance(1)
    _refuse_another_model(source, file, suspects)
    return comparisons, _findings(file, suspects)


def nonfinite_weights(file: Model) -> list[Finding]:
    """The one fault of a file's weights that shows without its source."""
    weights = file.stored_weights()
    suspects = []
    with progress_bar("Scanning weights", len(weights)) as advance:
        for name, weight in weights.items():
            if count := sum(int(np.count_nonzero(~np.isfinite(chunk))) for chunk in weight.chunks()):
                suspects.append(_Suspect(name, *_nonfinite(count)))
            advance(1)
    return _findings(file, suspects)


def _nonfinite(count: int) -> tuple[str, str]:
    return "nonfinite", f"{count} of its weights decode to NaN or infinity."


def _lone_bias(name: str, source: Model, file: Model) -> list[_Suspect]:
    if not (source if name in source.weights else file).weights[name].any():
        return []
    if name in source.weights:
        return [_Suspect(name, "tensor_missing", "The source has this bias and the file does not.")]
    return [_Suspect(name, "unknown", "The file has this bias and the source does not.")]


def _explain(name: str, source: Model, file: Model, match: WeightMatch) -> tuple[str, str]:
    original, stored = source.weights.lazy[name], file.weights.lazy[name]
    seen = match.comparison.difference.actual
    if count := seen.nan_count + seen.inf_count:
        return _nonfinite(count)
    if name == "logits" and source.spec.tied_head != file.spec.tied_head:
        if file.spec.tied_head:
            return (
                "output_head",
                "The source has an output head of its own, but the file reuses the embedding.",
            )
        return "output_head", "The source reuses its embedding as the output head, but the file has another."
    if role_of(name) in ("q", "k") and (evidence := _reordering(name, original, stored)):
        return "rope_pairing", evidence
    if role_of(name).endswith("norm"):
        for offset in (1, -1):
            if _fits(name, original, stored, offset=offset):
                return "norm_offset", f"It is the source's weight {offset:+d}."
    if match.gain and _fits(name, original, stored, gain=match.gain):
        return "tensor_scaled", f"It is the source's weight times {match.gain:.5g}."
    rows, type_name = stored.stored.row_count, stored.stored.type
    if 0 < match.rows_over < rows / 2:
        place = f"{match.rows_over} of {rows} rows, first row {match.comparison.position}"
        return "tensor_corrupt", f"It differs beyond {type_name}'s rounding in {place}."
    return (
        "unknown",
        f"It differs by {match.comparison.relative_error:.3g} of its length, beyond {type_name}'s rounding.",
    )


def _fits(name: str, original: Weight, stored: Weight, gain: float = 1, offset: float = 0) -> bool:
    """Whether the stored weight is an honest copy of the changed original."""
    changed = (chunk * np.float32(gain) + np.float32(offset) for chunk in original.chunks())
    comparison = compare_weight(name, original, stored, changed).comparison
    # The change itself rounds in float32, which an exact type's limits leave no room for.
    return comparison.within_limit or comparison.relative_error < 4 * float(np.finfo(np.float32).eps)


def _reordering(name: str, original: Weight, stored: Weight) -> str | None:
    if _fits(name, original, Weight(stored.stored)):
        return (
            "Its rows are in the source's order, but GGUF's llama architecture rotates neighbouring rows, "
            "so Q and K must be permuted. Convert again, for example with `logitproof convert`."
        )
    order = _nearest_rows(original.values(), stored.stored.rows().reshape(stored.shape))
    if len(set(order.tolist())) == len(order) and _fits(name, original, Weight(stored.stored, order)):
        return "It holds the source's rows in an order that pairs the wrong ones for RoPE. Convert again."
    return None


def _nearest_rows(original: Array, stored: Array) -> Array:
    if original.ndim == 1:
        return np.argsort(stored)[np.argsort(np.argsort(original))]
    with np.errstate(all="ignore"):
        nearest: Array = (2 * original @ stored.T - np.einsum("ij,ij->i", stored, stored)).argmax(axis=1)
    return nearest


def _refuse_another_model(source: Model, file: Model, suspects: list[_Suspect]) -> None:
    """A fine-tune can hide inside 4-bit rounding, but not inside the tensors that stay unquantized."""
    differing = {suspect.weight for suspect in suspects if suspect.cause in _UNEXPLAINED}
    weights = file.stored_weights()
    unquantized = {name for name, weight in weights.items() if block_size(weight.stored.type) == 1}
    for label, group in (("tensors", set(weights)), ("unquantized tensors", unquantized)):
        if (count := len(differing & group)) > len(group) / 2:
            raise InputError(
                f"{source.path} is another model than {file.path}: "
                f"{count} of {len(group)} {label} differ, and no conversion fault explains it"
            )


def _findings(file: Model, suspects: list[_Suspect]) -> list[Finding]:
    by_cause = defaultdict(list)
    for suspect in suspects:
        by_cause[suspect.cause].append(suspect)
    findings = []
    for cause, (first, *others) in by_cause.items():
        detail = f"{file.family.gguf_name(first.weight)}: {first.evidence}"
        if others:
            last = file.family.gguf_name(others[-1].weight)
            detail += f" Also in {last}." if len(others) == 1 else f" Also in {len(others)} more tensors, up to {last}."
        findings.append(finding("file", cause, detail, first.weight))
    return findings
