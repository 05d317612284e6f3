"""Compares all of a GGUF's weights with their source, which is a checkpoint or another GGUF."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from logitproof.engines.cores import side_by_side
from logitproof.errors import InputError
from logitproof.formats.stored import Array, StoredTensor
from logitproof.formats.tensor_types import is_quantized
from logitproof.graph.taps import role_of
from logitproof.graph.weights import Weight
from logitproof.model.model import ModelFiles, NativeModel
from logitproof.progress import progress_bar
from logitproof.results.findings import Differences
from logitproof.verify.file.weights.order import judge_order
from logitproof.verify.file.weights.prediction import pair_prediction_blocks, uncompared_prediction
from logitproof.verify.file.weights.relations import ALL_ZEROS, SIXTEEN_BIT_ERROR, Partners, explain, lost_cause
from logitproof.verify.file.weights.rounding import WeightMatch, WeightPair, compare_weight
from logitproof.verify.file.weights.suspects import Suspect, weight_faults
from logitproof.verify.legs import LegReport
from logitproof.verify.tolerances import weight_profile

# Half a step of each 8-bit float, as a share of the value.
_FP8_ROUNDING = {"F8_E4M3": 2.0**-4, "F8_E5M2": 2.0**-3}


@dataclass(frozen=True)
class Pairing:
    """Which of the file's tensors stands for which of the source's."""

    pairs: Sequence[WeightPair]
    source: Mapping[str, Weight]
    """All of the source's weights, among which an exchanged one is looked for."""
    suspect: Callable[[str, str, str], Suspect]
    """Takes a pair's name, a cause and its evidence."""
    unpaired: Sequence[Suspect] = ()
    orders: Sequence[Array] = ()
    """The permutations that a converter applies to some weights of this file."""
    other_head: str | None = None
    """The evidence, where only one side reuses its embedding as the output head."""


def compare_weights(source: NativeModel, file: NativeModel) -> LegReport:
    predicting = pair_prediction_blocks(source, file)

    def suspect(name: str, cause: str, evidence: str) -> Suspect:
        # A converter that drops such a block may leave zeros in its place.
        if name in predicting.tensors and evidence == ALL_ZEROS:
            cause = "tensor_missing"
        return Suspect(name, predicting.tensors.get(name) or file.gguf_map.name(name), cause, evidence)

    pairs, unpaired = [], []
    for name in source.stored_weights() | file.stored_weights():
        if name in source.weights and name in file.weights:
            pairs.append(WeightPair(name, source.weights.lazy[name], file.weights.lazy[name]))
        elif name in source.weights and source.weights[name].any():
            unpaired.append(suspect(name, lost_cause(role_of(name)), "The source has this bias and the file does not."))
        elif name in file.weights and file.weights[name].any():
            unpaired.append(suspect(name, "unknown", "The file has this bias and the source does not."))
    pairs, unpaired = pairs + predicting.pairs, unpaired + predicting.unpaired
    orders = list(
        {len(each.order): each.order for each in file.weights.lazy.values() if each.order is not None}.values()
    )
    head = other_head(source.settings.tied_head, file.settings.tied_head)
    pairing = Pairing(pairs, {**source.stored_weights(), **source.prediction_weights}, suspect, unpaired, orders, head)
    report = compare_pairs(pairing, source, file)
    report.add(uncompared_prediction(file, {*predicting.tensors.values(), *(each.tensor for each in unpaired)}))
    if source.prediction_weights and not file.settings.prediction_layers:
        report.summary.append(
            "The file leaves out the source's blocks that predict further tokens, which no pass needs."
        )
    return report


def compare_pairs(pairing: Pairing, source: ModelFiles, file: ModelFiles) -> LegReport:
    report, importance = LegReport(), has_importance_matrix(file)
    matches, causes = _compare_all(pairing, importance)
    quantized = {pair.name for pair in pairing.pairs if is_quantized(pair.stored.stored.type)}
    if not importance and len(_unexplained(causes) & quantized) > len(quantized) / 4:
        # Older quantizers did not record their importance matrix. That is no ground to fail a file, nor to pass it.
        lenient = _compare_all(pairing, importance=True)
        if len(_unexplained(lenient[1]) & quantized) <= len(quantized) / 4:
            matches, causes = lenient
            report.inconclusive(
                "Why the weights are rounded as if with an importance matrix, when the file declares none."
            )
    far = {name for name, match in matches.items() if match.comparison.relative_error > SIXTEEN_BIT_ERROR}
    _refuse_another_model(source, file, pairing.pairs, _unexplained(causes) & far)
    unexplained = _unexplained(causes)
    suspected = (pair for pair in pairing.pairs if pair.name in unexplained)
    if excused := {pair.name for pair in suspected if within_both_roundings(pair, matches[pair.name], importance)}:
        causes = {name: cause for name, cause in causes.items() if name not in excused}
        report.inconclusive(rounded_source(len(excused)))
    for name in sorted({match.comparison.difference.actual.type for match in matches.values() if not match.conclusive}):
        report.inconclusive(f"Damage to single {name} rows: that type's honest error is as large.")
    report.faults = weight_faults(
        [*(pairing.suspect(name, *cause) for name, cause in causes.items()), *pairing.unpaired], file.extent
    )
    report.add(order_of_rounded(matches.values()))
    report.comparisons = [match.comparison for match in matches.values()]
    types = Counter(each.difference.actual.type for each in report.comparisons)
    listed = ", ".join(f"{count} {name}" for name, count in types.most_common())
    matching = sum(each.within_limit for each in report.comparisons)
    outcome = "all" if matching == len(matches) else matching
    report.summary.append(f"{len(matches)} tensors compared, {outcome} match the source within rounding ({listed}).")
    return report


def order_of_rounded(matches: Iterable[WeightMatch]) -> Differences:
    """Applies the order test to the weights that pass as rounded. The others are reported as faults."""
    rounded = [each for each in matches if each.comparison.within_limit]
    types = {each.comparison.difference.actual.type for each in rounded}
    return judge_order({each.comparison.tap: each.reversals for each in rounded}, types)


def has_importance_matrix(file: ModelFiles) -> bool:
    return bool(file.gguf and any(key.startswith("quantize.imatrix.") for key in file.gguf.fields))


def other_head(source_is_tied: bool, file_is_tied: bool) -> str | None:
    if source_is_tied == file_is_tied:
        return None
    if file_is_tied:
        return "The source has an output head of its own, but the file reuses the embedding."
    return "The source reuses its embedding as the output head, but the file has another."


def within_both_roundings(pair: WeightPair, match: WeightMatch, importance: bool) -> bool:
    """Whether a quantized source and the file could each be an honest rounding of one more exact model."""
    source = pair.source.stored
    if not _was_quantized(source):
        return False
    of_source = _FP8_ROUNDING.get(source.type_on_disk) or weight_profile(_rounded_as(source), importance)[1].row_limit
    return match.worst_row <= math.hypot(of_source, weight_profile(pair.stored.stored.type, importance)[1].row_limit)


def rounded_source(count: int) -> str:
    return (
        f"{count} tensors that differ by no more than the source's own quantization could explain. "
        "If the file was made from a more exact model, give that one as the source."
    )


def _compare_all(pairing: Pairing, importance: bool) -> tuple[dict[str, WeightMatch], dict[str, tuple[str, str]]]:
    """Each pair's match, and the cause and the evidence for those that differ."""
    matches, causes, partners = {}, {}, Partners(pairing.source)
    pairs = [replace(each, importance=importance) for each in pairing.pairs]
    with progress_bar("Comparing weights", len(pairs)) as advance, side_by_side() as pool:
        for pair, match in zip(pairs, pool.map(compare_weight, pairs), strict=True):
            matches[pair.name] = match
            if not match.comparison.within_limit:
                is_head = pair.name in ("logits", "output.weight")
                head = ("output_head", pairing.other_head) if is_head and pairing.other_head else None
                causes[pair.name] = head or explain(pair, match, partners, list(pairing.orders))
            advance(1)
    return matches, causes


def _unexplained(causes: Mapping[str, tuple[str, str]]) -> set[str]:
    return {name for name, (cause, _) in causes.items() if cause in ("unknown", "tensor_corrupt")}


def _rounded_as(tensor: StoredTensor) -> str:
    return "MXFP4" if tensor.converted_from == "MXFP4" else tensor.type


def _was_quantized(tensor: StoredTensor) -> bool:
    return tensor.converted_from is not None or is_quantized(tensor.type)


def _refuse_another_model(
    source: ModelFiles, file: ModelFiles, pairs: Sequence[WeightPair], differing: set[str]
) -> None:
    """Only the tensors that neither side quantized can tell: in the others, a faulty quantizer would look the same."""
    exact = {
        pair.name for pair in pairs if not (_was_quantized(pair.source.stored) or _was_quantized(pair.stored.stored))
    }
    if len(differing & exact) > len(exact) / 2:
        counts = f"{len(differing)} of {len(pairs)} tensors"
        if len(differing) <= len(pairs) / 2:
            counts = f"{len(differing & exact)} of {len(exact)} unquantized tensors"
        raise InputError(
            f"{source.path} is another model than {file.path}: {counts} differ, and no conversion fault explains it"
        )
