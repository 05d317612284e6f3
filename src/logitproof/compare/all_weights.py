"""Compares all of a GGUF's weights with their source."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from logitproof.compare.comparison import Comparison
from logitproof.compare.findings import Finding, finding
from logitproof.compare.relations import SIXTEEN_BIT_ERROR, explain, nonfinite
from logitproof.compare.weights import WeightMatch, WeightPair, compare_weight
from logitproof.errors import InputError
from logitproof.formats.stored import block_size
from logitproof.model.model import Model
from logitproof.progress import progress_bar


@dataclass(frozen=True)
class _Suspect:
    weight: str
    cause: str
    evidence: str


@dataclass(frozen=True)
class WeightsReport:
    comparisons: list[Comparison]
    findings: list[Finding]
    doubts: list[str]
    """Why the absence of findings would not be a pass."""


def compare_weights(source: Model, file: Model) -> WeightsReport:
    importance = bool(file.gguf and any(key.startswith("quantize.imatrix.") for key in file.gguf.fields))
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
    return WeightsReport([match.comparison for match in matches], _findings(file, suspects), doubts)


def _compare_all(source: Model, file: Model, importance: bool) -> tuple[list[WeightMatch], list[_Suspect]]:
    matches, suspects = [], []
    names = list(source.stored_weights() | file.stored_weights())
    with progress_bar("Comparing weights", len(names)) as advance:
        for name in names:
            if name in source.weights and name in file.weights:
                pair = WeightPair(name, source.weights.lazy[name], file.weights.lazy[name], importance)
                matches.append(match := compare_weight(pair))
                if not match.comparison.within_limit:
                    suspects.append(_Suspect(name, *(_wrong_head(name, source, file) or explain(pair, match))))
            else:
                suspects += _lone_bias(name, source, file)
            advance(1)
    return matches, suspects


def _unexplained(suspects: list[_Suspect]) -> set[str]:
    return {suspect.weight for suspect in suspects if suspect.cause in ("unknown", "tensor_corrupt")}


def nonfinite_weights(file: Model) -> list[Finding]:
    """The one fault of a file's weights that shows without its source."""
    weights = file.stored_weights()
    suspects = []
    with progress_bar("Scanning weights", len(weights)) as advance:
        for name, weight in weights.items():
            if count := sum(int(np.count_nonzero(~np.isfinite(chunk))) for chunk in weight.chunks()):
                suspects.append(_Suspect(name, *nonfinite(count)))
            advance(1)
    return _findings(file, suspects)


def _lone_bias(name: str, source: Model, file: Model) -> list[_Suspect]:
    if not (source if name in source.weights else file).weights[name].any():
        return []
    if name in source.weights:
        return [_Suspect(name, "tensor_missing", "The source has this bias and the file does not.")]
    return [_Suspect(name, "unknown", "The file has this bias and the source does not.")]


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
