"""Compares the tensors of a family with no native reference, as far as the gguf package can pair their names.

A converter may change a tensor in any way, but it changes that tensor alike in every block. So the change is learned
from the blocks themselves, and a difference counts only where the same tensor of most blocks then matches, or where
most rows of the tensor itself do.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import gguf
import numpy as np

from logitproof.errors import InputError
from logitproof.families.places import PREDICTION
from logitproof.families.qwen35 import Qwen35
from logitproof.formats.safetensors_reader import read_checkpoint_tensors
from logitproof.formats.stored import ALL_ROWS, Array, Rows, StoredTensor, TensorView, is_decodable
from logitproof.formats.thresholds import threshold
from logitproof.graph.taps import layer_of
from logitproof.graph.weights import HeldWeight, Weight
from logitproof.model.checkpoint import text_model_name
from logitproof.model.model import ModelFiles
from logitproof.progress import progress_bar
from logitproof.verify.file.weights.pairing import order_of_rounded, rounded_source, within_both_roundings
from logitproof.verify.file.weights.prediction import uncompared_prediction
from logitproof.verify.file.weights.relations import UNEXPLAINED, Partners, explain, nearest_rows
from logitproof.verify.file.weights.rounding import WeightMatch, WeightPair, compare_weight
from logitproof.verify.file.weights.suspects import Suspect, weight_faults
from logitproof.verify.legs import LegReport

ARCHITECTURES = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
_BLOCKS_TO_LEARN_FROM = 3
_MOST_ROWS_TO_MATCH = 2**14
_FUSED_EXPERTS = re.compile(r".*\.layers\.(\d+)\.(?:mlp|feed_forward)\.experts\.(gate_up|down)_proj")
_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)(\..*)")
_IN_BLOCK = re.compile(r"model\.layers\.(\d+)\.(.*)\.weight")
_PREDICTION_NAMES = {str(source): str(stored) for source, stored in PREDICTION.values()}

_Member = tuple[StoredTensor, StoredTensor]
"""A source's tensor, and the file's."""
Layout = Callable[[StoredTensor, StoredTensor], Weight | None]
"""Takes a source's tensor and the file's, and gives the first as a converter would store it. None if shapes forbid."""


def compare_generic_weights(source: ModelFiles, file: ModelFiles) -> LegReport:
    """Compares the tensors that can be paired, and reports the others as not checked."""
    kinds, importance = _kinds(source, file), file.header.has_importance_matrix
    plain = {stored.name: Weight(each) for kind in kinds for each, stored in kind if each.shape == stored.shape}
    report, partners, suspects, excused = LegReport(), Partners(plain), [], 0
    layouts: list[Layout] = []
    judged: list[WeightMatch] = []
    with progress_bar("Comparing weights", len(kinds)) as advance:
        for kind in kinds:
            layout = _learned_layout(kind[:_BLOCKS_TO_LEARN_FROM], importance, layouts)
            if layout not in layouts:
                layouts.append(layout)
            matches = [compare_weight(pair) if pair else None for pair in _pairs(kind, layout, importance)]
            kept = sum(bool(match and match.comparison.within_limit) for match in matches)
            usually_kept = kept >= threshold("weights.usually_kept") * len(kind)
            for member, match in zip(kind, matches, strict=True):
                if match and not match.comparison.within_limit:
                    pair = next(_pairs([member], layout, importance))
                    assert pair
                    cause, evidence = explain(pair, match, partners, [])
                    damaged_table = cause == "tensor_corrupt" and not pair.name.startswith("blk.")
                    everywhere = (
                        damaged_table
                        or cause in ("block_layout", "zeroed")
                        or (cause, layout) == ("norm_offset", _plus_one)
                    )
                    # RWKV's converter halves the weights of later blocks, and NaN is reported apart.
                    if cause in ("tensor_scaled", "nonfinite") or not (usually_kept or everywhere):
                        continue
                    if cause in UNEXPLAINED and within_both_roundings(pair, match, importance):
                        excused += 1
                    else:
                        suspects.append(Suspect.by_name(pair.name, cause, evidence))
                judged += [match] if match else []
            advance(1)
    report.comparisons = [match.comparison for match in judged]
    report.add(order_of_rounded(judged))
    paired, matching = sum(map(len, kinds)), sum(each.within_limit for each in report.comparisons)
    if paired > threshold("weights.most_unmatched") and not matching:
        raise InputError(f"{source.path} is another model than {file.path}: none of {paired} tensors is the same")
    report.faults = weight_faults(suspects, file.extent)
    outcome = "all match" if matching == len(report.comparisons) else f"{matching} match"
    report.summary.append(
        f"{len(report.comparisons)} tensors were compared with the source, and {outcome} within rounding."
    )
    if excused:
        report.inconclusive(rounded_source(excused))
    report.add(uncompared_prediction(file, {each.tap for each in report.comparisons}))
    if unpaired := len(file.header.tensors) - len(report.comparisons):
        report.skip(f"{unpaired} tensors that a converter may change, beyond what the prompts reach of them.")
    return report


@dataclass(frozen=True, eq=False, kw_only=True)
class _StackedExperts(StoredTensor):
    """The matrices that a checkpoint keeps apart for each expert, as the one tensor that a GGUF makes of them."""

    experts: Sequence[StoredTensor]

    def raw(self, rows: Rows = ALL_ROWS) -> Array:
        numbers, own_rows = np.divmod(np.arange(self.row_count)[rows], self.shape[1])
        raw = np.empty((len(numbers), self.nbytes // self.row_count), np.uint8)
        for number in np.unique(numbers):
            raw[numbers == number] = self.experts[number].raw(own_rows[numbers == number])
        return raw


def _source_tensors(source: ModelFiles) -> Iterator[tuple[str, StoredTensor]]:
    """Yields each with its name in a plain text model, in which the blocks that predict further tokens come last."""
    experts: dict[str, dict[int, StoredTensor]] = defaultdict(dict)
    for stored_name, tensor in read_checkpoint_tensors(source.path).items():
        name = text_model_name(stored_name).removeprefix("bert.")
        # Most families that keep these blocks apart name them as Qwen does.
        for pattern, replacement in Qwen35.renames.items():
            name = re.sub(pattern, replacement.format(layers=source.extent.layers), name)
        if expert := _ONE_EXPERT.fullmatch(name):
            experts[expert[1] + expert[3]][int(expert[2])] = tensor
        else:
            yield name, tensor
    for name, by_number in experts.items():
        first, parts = by_number[min(by_number)], [by_number[number] for number in sorted(by_number)]
        if len(first.shape) == 2 and all((each.type, each.shape) == (first.type, first.shape) for each in parts):
            shape, nbytes = (len(parts), *first.shape), len(parts) * first.nbytes
            stacked = (first.name, first.type, shape, first.path, first.offset, nbytes, first.converted_from)
            yield name, _StackedExperts(*stacked, experts=parts)


def _kinds(source: ModelFiles, file: ModelFiles) -> list[list[_Member]]:
    """Returns each of the source's tensors beside the file's, grouped by what they are in their blocks."""
    architecture = ARCHITECTURES.get(file.header.architecture)
    if architecture is None or architecture not in gguf.MODEL_TENSORS:
        return []
    blocks = 1 + max((layer_of(name) or 0 for name in file.header.tensors), default=0)
    names, sources = gguf.get_tensor_name_map(architecture, max(blocks, file.extent.layers)), defaultdict(list)
    for name, tensor in _source_tensors(source):
        in_block = _IN_BLOCK.fullmatch(name)
        if fused := _FUSED_EXPERTS.fullmatch(name):
            for part in fused[2].split("_"):
                sources[f"blk.{fused[1]}.ffn_{part}_exps.weight"].append((name, tensor))
        elif in_block and in_block[2] in _PREDICTION_NAMES:
            sources[f"blk.{in_block[1]}.{_PREDICTION_NAMES[in_block[2]]}.weight"].append((name, tensor))
        elif tensor.type in ("F32", "F16", "BF16"):
            # llama.cpp's converter gives a router's bias the usual ending.
            usual = name.replace("e_score_correction_bias", "e_score_correction.bias")
            sources[str(names.get_name(usual, (".weight", ".bias")))].append((name, tensor))
    kinds = defaultdict(list)
    for name, stored in file.header.tensors.items():
        if len(sources[name]) == 1 and is_decodable(stored.type):
            ((source_name, tensor),) = sources[name]
            if is_decodable(tensor.type):
                kinds[re.sub(r"\d+", "", f"{name} {source_name}")].append((tensor, stored))
    # A bias is best put in the order that was learned from its matrix.
    return sorted(kinds.values(), key=lambda kind: -len(kind[0][1].shape))


def _pairs(kind: Sequence[_Member], layout: Layout, importance: bool) -> Iterator[WeightPair | None]:
    """Yields the pairs one at a time, because a transposed tensor is held in memory."""
    for source, stored in kind:
        laid_out = layout(source, stored)
        yield WeightPair(stored.name, laid_out, Weight(stored), importance) if laid_out else None


def _learned_layout(kind: Sequence[_Member], importance: bool, known: Sequence[Layout]) -> Layout:
    """Returns the first layout that fits these tensors, or else the plain one. Those in `known` fitted other kinds."""

    def fitting(layout: Layout, offset: float = 0) -> int:
        pairs = filter(None, _pairs(kind, layout, importance))
        return sum(compare_weight(pair, offset=offset).comparison.within_limit for pair in pairs)

    # No converter adds 2 to a gain, so that is the 1 added twice.
    for plain, offset in ((_as_stored, 0), (_plus_one, 0), (_plus_one, 1)):
        if fitting(plain, offset):
            return plain
    halves: list[Layout] = [partial(_half, side, interleaved) for side in (0, 1) for interleaved in (True, False)]
    for layout in (_transposed, *halves) if kind[0][1].name.startswith("blk.") else ():
        if fitting(layout):
            return layout
    # An order of rows always fits the tensor that it was learned from, so it takes a second one to confirm it.
    return next((layout for layout in chain(known, _row_orders(kind)) if fitting(layout) > 1), _as_stored)


def _row_orders(kind: Sequence[_Member]) -> Iterator[Layout]:
    """Yields the orders of rows that the tensors suggest. A fused QKV is often regrouped, and Q and K permuted."""
    for source, stored in kind if len(kind) > 1 else ():
        if source.shape == stored.shape and len(stored.shape) <= 2 and stored.shape[0] <= _MOST_ROWS_TO_MATCH:
            order = nearest_rows(Weight(stored).values(), Weight(source).values())
            if len(set(order.tolist())) == len(order):
                yield partial(_reordered, order)


def _plus_one(source: StoredTensor, stored: StoredTensor) -> Weight | None:
    """Adds 1 to a norm's gain, which some checkpoints store without it."""
    return Weight(source, offset=1.0) if source.shape == stored.shape and stored.name.endswith("norm.weight") else None


def _as_stored(source: StoredTensor, stored: StoredTensor) -> Weight | None:
    return Weight(source) if source.shape == stored.shape else None


def _transposed(source: StoredTensor, stored: StoredTensor) -> Weight | None:
    """Transposes a matrix that has a column for each output, as GPT-2's do."""
    if len(source.shape) < 2 or (*source.shape[:-2], *source.shape[:-3:-1]) != stored.shape:
        return None
    held = Weight(source).values().swapaxes(-1, -2).reshape(-1, stored.shape[-1])
    return HeldWeight(replace(source, shape=stored.shape), held=held)


def _half(side: int, interleaved: bool, source: StoredTensor, stored: StoredTensor) -> Weight | None:
    """Takes the gate's or the up projection's rows from experts that hold both."""
    if len(stored.shape) != 3 or source.shape != (stored.shape[0], 2 * stored.shape[1], stored.shape[2]):
        return None
    rows = np.arange(source.row_count)
    chosen = rows[side::2] if interleaved else rows.reshape(stored.shape[0], 2, -1)[:, side].ravel()
    return Weight(replace(TensorView.of(source, chosen), shape=stored.shape))


def _reordered(order: Array, source: StoredTensor, stored: StoredTensor) -> Weight | None:
    return Weight(source, order) if source.shape == stored.shape and stored.shape[0] == len(order) else None
