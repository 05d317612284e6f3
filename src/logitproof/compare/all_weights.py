"""Compares all of a GGUF's weights with their source."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from logitproof.compare.comparison import Comparison
from logitproof.compare.findings import FileFault, finding
from logitproof.compare.relations import SIXTEEN_BIT_ERROR, Partners, explain, nonfinite
from logitproof.compare.weights import WeightMatch, WeightPair, compare_weight
from logitproof.errors import InputError
from logitproof.formats.stored import block_size
from logitproof.model.model import Model, ModelFiles
from logitproof.model.taps import expert_of, order_of, tap_of
from logitproof.model.weights import Weight
from logitproof.progress import progress_bar

_LOCAL_CAUSES = ("transposed", "tensor_scaled", "tensor_corrupt", "nonfinite")
_FEW = 2


@dataclass(frozen=True)
class Suspect:
    weight: str
    tensor: str
    """The file's name for it."""
    cause: str
    evidence: str


@dataclass(frozen=True)
class WeightsReport:
    comparisons: list[Comparison]
    faults: list[FileFault]
    doubts: list[str]
    """Why the absence of findings would not be a pass."""


def compare_weights(source: Model, file: Model) -> WeightsReport:
    importance = has_importance_matrix(file)
    matches, suspects = _compare_all(source, file, importance)
    doubts = []
    quantized = {name for name, weight in file.stored_weights().items() if block_size(weight.stored.type) > 1}
    if not importance and len(_unexplained(suspects) & quantized) > len(quantized) / 4:
        # Older quantizers did not record their importance matrix. That is no ground to fail a file, nor to pass it.
        lenient = _compare_all(source, file, importance=True)
        if len(_unexplained(lenient[1]) & quantized) <= len(quantized) / 4:
            matches, suspects = lenient
            doubts.append("Why the weights are rounded as if with an importance matrix, when the file declares none.")
    far = {match.comparison.tap for match in matches if match.comparison.relative_error > SIXTEEN_BIT_ERROR}
    _refuse_another_model(source, file, _unexplained(suspects) & far)
    coarse = {match.comparison.difference.actual.type for match in matches if not match.conclusive}
    doubts += [f"Damage to single {name} rows: that type's honest error is as large." for name in sorted(coarse)]
    return WeightsReport([match.comparison for match in matches], weight_faults(suspects), doubts)


def has_importance_matrix(file: ModelFiles) -> bool:
    return bool(file.gguf and any(key.startswith("quantize.imatrix.") for key in file.gguf.fields))


def _compare_all(source: Model, file: Model, importance: bool) -> tuple[list[WeightMatch], list[Suspect]]:
    matches, suspects = [], []
    names = list(source.stored_weights() | file.stored_weights())
    partners = Partners(source.stored_weights())
    orders = [order for role in "qk" if (order := file.family.gguf_order(file.spec, role)) is not None]
    with progress_bar("Comparing weights", len(names)) as advance:
        for name in names:
            if name in source.weights and name in file.weights:
                pair = WeightPair(name, source.weights.lazy[name], file.weights.lazy[name], importance)
                matches.append(match := compare_weight(pair))
                if not match.comparison.within_limit:
                    explanation = _wrong_head(name, source, file) or explain(pair, match, partners, orders)
                    suspects.append(Suspect(name, file.family.gguf_name(name), *explanation))
            else:
                suspects += _lone_bias(name, source, file)
            advance(1)
    return matches, suspects


def _unexplained(suspects: list[Suspect]) -> set[str]:
    return {suspect.weight for suspect in suspects if suspect.cause in ("unknown", "tensor_corrupt")}


def nonfinite_weights(weights: Mapping[str, Weight], place: Callable[[str], str] = str) -> list[FileFault]:
    """The one fault of a file's weights that shows without its source."""
    suspects = []
    with progress_bar("Scanning weights", len(weights)) as advance:
        for name, weight in weights.items():
            if count := sum(int(np.count_nonzero(~np.isfinite(chunk))) for chunk in weight.chunks()):
                suspects.append(Suspect(place(name), weight.stored.name, *nonfinite(count)))
            advance(1)
    return weight_faults(suspects)


def _lone_bias(name: str, source: Model, file: Model) -> list[Suspect]:
    if not (source if name in source.weights else file).weights[name].any():
        return []
    if name in source.weights:
        return [
            Suspect(
                name, file.family.gguf_name(name), "tensor_missing", "The source has this bias and the file does not."
            )
        ]
    return [Suspect(name, file.family.gguf_name(name), "unknown", "The file has this bias and the source does not.")]


def _wrong_head(name: str, source: Model, file: Model) -> tuple[str, str] | None:
    if name != "logits" or source.spec.tied_head == file.spec.tied_head:
        return None
    if file.spec.tied_head:
        return "output_head", "The source has an output head of its own, but the file reuses the embedding."
    return "output_head", "The source reuses its embedding as the output head, but the file has another."


def _refuse_another_model(source: Model, file: Model, differing: set[str]) -> None:
    """A fine-tune can hide inside 4-bit rounding, but not inside the tensors that stay unquantized."""
    weights = file.stored_weights()
    unquantized = {name for name, weight in weights.items() if block_size(weight.stored.type) == 1}
    for label, group in (("tensors", set(weights)), ("unquantized tensors", unquantized)):
        if (count := len(differing & group)) > len(group) / 2:
            raise InputError(
                f"{source.path} is another model than {file.path}: "
                f"{count} of {len(group)} {label} differ, and no conversion fault explains it"
            )


def weight_faults(suspects: Sequence[Suspect]) -> list[FileFault]:
    """One for each cause, except that a few tensors which are each wrong on their own are each a fault."""
    by_cause = defaultdict(list)
    swapped = {suspect.weight for suspect in suspects if suspect.cause == "tensor_swapped"}
    for suspect in suspects:
        # An embedding and a head that were exchanged are one fault.
        by_cause["tensor_swapped" if suspect.cause == "output_head" and "embed" in swapped else suspect.cause].append(
            suspect
        )
    groups = []
    for cause, group in by_cause.items():
        tensors = list(dict.fromkeys(each.tensor for each in group))
        apart = cause in _LOCAL_CAUSES and len(tensors) <= _FEW
        groups += [[each for each in group if each.tensor == tensor] for tensor in tensors] if apart else [group]
    return [_fault(group) for group in groups]


def _fault(group: list[Suspect]) -> FileFault:
    first = min(group, key=lambda each: order_of(tap_of(each.weight)))
    others = list(dict.fromkeys(each.tensor for each in group if each.tensor != first.tensor))
    expert = "" if expert_of(first.weight) is None else f", expert {expert_of(first.weight)}"
    detail = f"{first.tensor}{expert}: {first.evidence}"
    if others:
        detail += (
            f" Also in {others[0]}."
            if len(others) == 1
            else f" Also in {len(others)} more tensors, up to {others[-1]}."
        )
    return FileFault(finding("file", first.cause, detail, first.weight), weights=tuple(each.weight for each in group))
