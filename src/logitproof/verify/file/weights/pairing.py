"""Compares all of a file's weights with their source. Each is a checkpoint or a GGUF."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np
from gguf import GGMLQuantizationType, QuantError, dequantize, quantize

from logitproof.engines.cores import side_by_side
from logitproof.errors import InputError
from logitproof.formats.fields import FP8
from logitproof.formats.merged_tensors import is_merged
from logitproof.formats.stored import Array, StoredTensor
from logitproof.formats.tensor_types import TYPE_BY_NAME, is_quantized
from logitproof.formats.thresholds import threshold
from logitproof.graph.taps import role_of
from logitproof.graph.weights import Weight
from logitproof.model.model import ModelFiles, NativeModel
from logitproof.progress import progress_bar
from logitproof.results.difference import ratio
from logitproof.results.findings import Differences
from logitproof.verify.file.weights.merge_shares import MergeCheck, check_merge
from logitproof.verify.file.weights.order import judge_order
from logitproof.verify.file.weights.packed import is_optimized, judge_rounding
from logitproof.verify.file.weights.prediction import pair_prediction_blocks, uncompared_prediction
from logitproof.verify.file.weights.relations import ALL_ZEROS, UNEXPLAINED, Partners, explain, lost_cause
from logitproof.verify.file.weights.rounding import WeightMatch, WeightPair, compare_weight
from logitproof.verify.file.weights.suspects import Suspect, weight_faults
from logitproof.verify.legs import LegReport
from logitproof.verify.tolerances import weight_profile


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
    known: Mapping[WeightPair, WeightMatch] = field(default_factory=dict)
    """The comparisons that have been made already."""


def compare_weights(source: NativeModel, file: NativeModel, known: Mapping[WeightPair, WeightMatch] = {}) -> LegReport:
    predicting = pair_prediction_blocks(source, file)

    def suspect(name: str, cause: str, evidence: str) -> Suspect:
        # A converter that drops such a block may leave zeros in its place.
        if name in predicting.tensors and evidence == ALL_ZEROS:
            cause = "tensor_missing"
        if not file.gguf:
            return Suspect(
                name, (file if name in file.weights else source).weights.lazy[name].stored.name, cause, evidence
            )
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
    orders = {len(each.order): each.order for each in file.weights.lazy.values() if each.order is not None}
    head = other_head(source.settings.tied_head, file.settings.tied_head)
    pairing = Pairing(pairs, source.all_weights(), suspect, unpaired, list(orders.values()), head, known)
    report = compare_pairs(pairing, source, file)
    report.add(uncompared_prediction(file, {*predicting.tensors.values(), *(each.tensor for each in unpaired)}))
    if source.prediction_weights and not file.settings.prediction_layers:
        report.summary.append(
            "The file leaves out the source's blocks that predict further tokens, which no pass needs."
        )
    return report


def compare_pairs(pairing: Pairing, source: ModelFiles, file: ModelFiles) -> LegReport:
    report, importance = LegReport(), file.gguf.has_importance_matrix if file.gguf else is_optimized(pairing.pairs)
    merge = check_merge(pairing.pairs)
    matches, causes = _compare_all(pairing, merge, importance)
    quantized = {pair.name for pair in pairing.pairs if is_quantized(pair.stored.stored.type)}
    most_differing = threshold("weights.undeclared_importance") * len(quantized)
    if not importance and len(_unexplained(causes) & quantized) > most_differing:
        # Older quantizers did not record their importance matrix. That is no ground to fail a file, nor to pass it.
        lenient = _compare_all(pairing, merge, importance=True)
        if len(_unexplained(lenient[1]) & quantized) <= most_differing:
            matches, causes = lenient
            report.inconclusive(
                "Why the weights are rounded as if with an importance matrix, when the file declares none."
            )
    far = {name for name, x in matches.items() if x.comparison.relative_error > threshold("weights.sixteen_bit_error")}
    unexplained = _unexplained(causes)
    _refuse_another_model(source, file, pairing.pairs, unexplained & far)
    scaled = {name for name, (cause, _) in causes.items() if cause == "tensor_scaled"}
    biased = {x.name for x in pairing.pairs if x.name in scaled and _may_be_biased(x, matches[x.name])}
    suspected = (pair for pair in pairing.pairs if pair.name in unexplained | biased)
    if excused := {pair.name for pair in suspected if within_both_roundings(pair, matches[pair.name], importance)}:
        causes = {name: cause for name, cause in causes.items() if name not in excused}
        report.inconclusive(rounded_source(len(excused)))
    for name in sorted({match.comparison.difference.actual.type for match in matches.values() if not match.conclusive}):
        report.inconclusive(f"Damage to single {name} rows: that type's honest error is as large.")
    report.faults = weight_faults(
        [*(pairing.suspect(name, *cause) for name, cause in causes.items()), *pairing.unpaired], file.extent
    )
    report.faults = list(map(merge.with_remedy, report.faults))
    report.add(merge.notes)
    if file.gguf:
        report.add(order_of_rounded(matches.values()))
    else:
        report.add(judge_rounding(pairing.pairs, matches, optimized=importance))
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


def other_head(source_is_tied: bool, file_is_tied: bool) -> str | None:
    if source_is_tied == file_is_tied:
        return None
    if file_is_tied:
        return "The source has an output head of its own, but the file reuses the embedding."
    return "The source reuses its embedding as the output head, but the file has another."


def within_both_roundings(pair: WeightPair, match: WeightMatch, importance: bool) -> bool:
    """Says whether a quantized source and the file could each be an honest rounding of one more exact model."""
    if not _was_quantized(pair.source.stored):
        return False
    return match.worst_row <= math.hypot(_row_limit(pair.source, importance), _row_limit(pair.stored, importance))


def _row_limit(weight: Weight, importance: bool) -> float:
    """Returns the largest share of a row's length that rounding can have changed."""
    kind = weight.stored.rounded_as
    if kind in FP8:
        return threshold(f"weights.{kind}")
    if not weight.stored.is_packed or kind == "MXFP4":
        return weight_profile(kind, importance)[1].row_limit
    # No weight moves by more than half a step.
    shares = (
        ratio(np.linalg.norm(weight.levels(rows).steps, axis=1) / 2, np.linalg.norm(weight.rows(rows), axis=1))
        for rows in weight.read_slabs()
    )
    return max(float(np.max(each, where=each < 1, initial=0)) for each in shares)


def rounded_source(count: int) -> str:
    return (
        f"{count} tensors that differ by no more than the source's own quantization could explain. "
        "If the file was made from a more exact model, give that one as the source."
    )


def _compare_all(
    pairing: Pairing, merge: MergeCheck, importance: bool
) -> tuple[dict[str, WeightMatch], dict[str, tuple[str, str]]]:
    """Returns each pair's match, and the cause and the evidence for those that differ."""
    matches, causes, partners = {}, {}, Partners(pairing.source)
    pairs = [replace(each, importance=importance) for each in pairing.pairs]
    with progress_bar("Comparing weights", len(pairs)) as advance, side_by_side() as pool:
        # The passes make no allowance for the rounding of a merge.
        known = {pair: match for pair, match in pairing.known.items() if not is_merged(pair.source.stored)}
        compared = pool.map(lambda pair: merge.judged(pair.name, known.get(pair) or compare_weight(pair)), pairs)
        for pair, match in zip(pairs, compared, strict=True):
            is_exact = not match.comparison.within_limit and _may_be_biased(pair, match) and _is_plainly_rounded(pair)
            matches[pair.name] = match
            if pair.name in merge.causes:
                causes[pair.name] = merge.causes[pair.name]
            elif is_exact:
                matches[pair.name] = replace(match, comparison=replace(match.comparison, error=0.0, within_limit=True))
            elif not match.comparison.within_limit:
                is_head = pair.name in ("logits", "output.weight")
                head = ("output_head", pairing.other_head) if is_head and pairing.other_head else None
                causes[pair.name] = head or explain(pair, match, partners, list(pairing.orders))
            advance(1)
    return matches, causes


def _may_be_biased(pair: WeightPair, match: WeightMatch) -> bool:
    """Says whether rounding could cause the gain. A source with few levels has each one rounded alike everywhere."""
    name = pair.source.stored.rounded_as
    kind = TYPE_BY_NAME.get(name)
    bits = 8 * kind.block_bytes / kind.block if kind else int(name[-1]) if name.startswith("INT") else 8
    has_few_levels = bits <= threshold("weights.few_levels_bits")
    is_within_noise = abs(match.gain - 1) <= threshold("weights.most_bias") * match.comparison.relative_error
    return has_few_levels and is_quantized(pair.stored.stored.type) and is_within_noise


def _is_plainly_rounded(pair: WeightPair) -> bool:
    """Says whether the file holds the very values that the source's are rounded to, in a type that needs no search."""
    kind = GGMLQuantizationType.__members__.get(pair.stored.stored.type)
    with suppress(NotImplementedError, QuantError):
        chunks = zip(pair.source.chunks(), pair.stored.chunks(), strict=True)
        return kind is not None and all(np.array_equal(dequantize(quantize(x, kind), kind), y) for x, y in chunks)
    return False


def _unexplained(causes: Mapping[str, tuple[str, str]]) -> set[str]:
    return {name for name, (cause, _) in causes.items() if cause in UNEXPLAINED}


def _was_quantized(tensor: StoredTensor) -> bool:
    return tensor.is_packed or is_quantized(tensor.type)


def _refuse_another_model(
    source: ModelFiles, file: ModelFiles, pairs: Sequence[WeightPair], differing: set[str]
) -> None:
    """Refuses a source in which most unquantized tensors differ. In the others, a faulty quantizer would look alike."""
    exact = {
        pair.name for pair in pairs if not (_was_quantized(pair.source.stored) or _was_quantized(pair.stored.stored))
    }
    if len(differing & exact) > threshold("weights.another_model") * len(exact):
        counts = f"{len(differing)} of {len(pairs)} tensors"
        if len(differing) <= len(pairs) / 2:
            counts = f"{len(differing & exact)} of {len(exact)} unquantized tensors"
        raise InputError(
            f"{source.path} is another model than {file.path}: {counts} differ, and no conversion fault explains it"
        )
