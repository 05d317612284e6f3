"""Judges every weight of a file against a checkpoint, through the learned map, and names what has no partner."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from logitproof.errors import InputError
from logitproof.formats.stored import StoredTensor, is_decodable
from logitproof.formats.thresholds import threshold
from logitproof.graph.taps import expert_of, layer_of, role_of
from logitproof.graph.weights import Weight
from logitproof.model.model import ModelFiles
from logitproof.results.findings import Differences, FileFault
from logitproof.verify.file.weights.learned.changes import JOINED
from logitproof.verify.file.weights.learned.learned_map import LearnedMap, learn_map
from logitproof.verify.file.weights.learned.learning import is_rope_table
from logitproof.verify.file.weights.learned.lines import squeezed
from logitproof.verify.file.weights.learned.pairs import tensor_of, weight_pairs
from logitproof.verify.file.weights.learned.sources import EMBEDDING, HEAD
from logitproof.verify.file.weights.pairing import Pairing, compare_pairs, other_head
from logitproof.verify.file.weights.prediction import uncompared_prediction
from logitproof.verify.file.weights.relations import ALL_ZEROS, lost_cause
from logitproof.verify.file.weights.rounding import WeightPair
from logitproof.verify.file.weights.scan import scan_weights
from logitproof.verify.file.weights.suspects import LOST, Suspect, boundary_after, weight_faults
from logitproof.verify.legs import LegReport

_NAMES_SHOWN = 6
_OF_PREDICTION = re.compile(r"\.nextn\.(enorm|hnorm|eh_proj)\.")


def compare_learned_weights(source: ModelFiles, file: ModelFiles) -> LegReport:
    learned, stored = learn_map(source, file), file.header.tensors
    _refuse_another_model(learned, source, file)
    pairs = [pair for name, weight in learned.in_file_layout.items() for pair in weight_pairs(weight, stored[name])]
    if HEAD in learned.lacking:
        pairs.append(WeightPair(HEAD, learned.lacking[HEAD], Weight(stored[EMBEDDING])))
    head = other_head(source_is_tied=learned.own_head is not None, file_is_tied=HEAD in learned.lacking)

    def suspect(name: str, cause: str, evidence: str) -> Suspect:
        # A converter that drops a block which predicts further tokens may leave zeros in its place.
        if evidence == ALL_ZEROS and _predicts(name, file):
            cause = "tensor_missing"
        place = boundary_after(name) if expert_of(name) is None else f"{boundary_after(name)}.{expert_of(name)}"
        return Suspect(place, tensor_of(name), cause, evidence)

    lacking = _lacking(learned, file)
    partners = {pair.name: pair.source for pair in pairs}
    report = compare_pairs(Pairing(pairs, partners, suspect, lacking, other_head=head), source, file)
    if changes := _describe_changes(learned):
        report.summary.append(f"The conversion was learned from the values: {changes}.")
    accounted_for = {*learned.in_file_layout, *(each.tensor for each in lacking)}
    report.add(uncompared_prediction(file, accounted_for - _never_confirmed(learned, file)))
    left = [stored[name] for name in stored if name not in accounted_for and not _predicts(name, file)]
    unjudged = {name: Weight(x) for name, x in stored.items() if name in learned.only_in_file and is_decodable(x.type)}
    report.faults += [each for each in scan_weights(unjudged, file.extent, boundary_after).faults if not each.warning]
    report.add(_without_partner(left, learned.only_in_source))
    return report


def lost_everywhere(source: ModelFiles, file: ModelFiles, refusal: str) -> list[FileFault]:
    """Reports the kind of tensor that llama.cpp's refusal asks for, if the source has it and no block of the file."""
    if not (asked := re.search(r"'(\S+)' not found", refusal)):
        return []
    names = [name for name in learn_map(source, file).guessed if _kind(name) == _kind(asked[1])]
    return weight_faults([Suspect.by_name(name, lost_cause(role_of(name)), LOST) for name in names], file.extent)


def _refuse_another_model(learned: LearnedMap, source: ModelFiles, file: ModelFiles) -> None:
    stored = file.header.tensors
    matrices = [name for name, each in stored.items() if _is_matrix(each) and is_decodable(each.type)]
    if len(matrices) > threshold("weights.most_unmatched") and not learned.shares_matrices:
        raise InputError(
            f"{source.path} is another model than {file.path}: none of {len(matrices)} matrices is the same"
        )


def _lacking(learned: LearnedMap, file: ModelFiles) -> list[Suspect]:
    suspects, stored = [], file.header.tensors
    for name, wanted in learned.lacking.items():
        if name in stored:
            cause = "transposed" if squeezed(wanted.shape) == squeezed(stored[name].shape)[::-1] else "metadata"
            evidence = f"Its shape is {stored[name].shape}, and the source's {wanted.shape}."
            suspects.append(Suspect.by_name(name, cause, evidence))
        elif name != HEAD and not _is_shared(name, file) and any(each.any() for each in wanted.chunks()):
            suspects.append(Suspect.by_name(name, lost_cause(role_of(name)), LOST))
    # No prompt would miss what a block needs to predict further tokens.
    lost = [name for name in learned.guessed if _OF_PREDICTION.search(name) and layer_of(name) in map(layer_of, stored)]
    return suspects + [Suspect.by_name(name, "tensor_missing", LOST) for name in lost if name not in learned.lacking]


def _never_confirmed(learned: LearnedMap, file: ModelFiles) -> set[str]:
    """Returns the changed tensors of the blocks that no prompt runs, unless the running blocks have the same change."""
    changed = [(each, change) for name, change in learned.changes.items() for each in learned.file_tensors[name]]
    running = {(_kind(name), change.description) for name, change in changed if not _predicts(name, file)}
    return {
        name
        for name, change in changed
        if _predicts(name, file) and (_kind(name), change.description) not in running
        if change.description != JOINED and not (change.offset and change.description in dict(running).values())
    }


def _is_shared(name: str, file: ModelFiles) -> bool:
    """Says whether the file declares that this block takes its keys and values from an earlier one."""
    sharing = file.header.metadata.get(f"{file.header.architecture}.attention.shared_kv_layers")
    is_sharing = isinstance(sharing, int) and (layer_of(name) or 0) >= file.extent.layers - sharing
    return is_sharing and role_of(name).startswith(("attn_k", "attn_v"))


def _without_partner(in_file: Sequence[StoredTensor], in_source: Sequence[str]) -> Differences:
    differences = Differences()
    if tables := [each.name for each in in_file if is_rope_table(each.name)]:
        differences.skip(f"The values of {_listed(tables)}, which come from the config: only the prompts show them.")
    others = [each for each in in_file if each.name not in tables]
    if constant := [each.name for each in others if _is_constant_vector(each)]:
        differences.skip(f"The constant {_listed(constant)}, which the source lacks: only the prompts show its effect.")
    if unpaired := [each.name for each in others if each.name not in constant]:
        differences.inconclusive(
            f"{len(unpaired)} of the file's tensors, for which no partner was found in the source: {_listed(unpaired)}."
        )
    if in_source:
        differences.skip(
            f"{len(in_source)} of the source's tensors, which the file does not hold: {_listed(in_source)}. "
            "Where the text model needs one, the prompts show that."
        )
    return differences


def _describe_changes(learned: LearnedMap) -> str:
    by_description: dict[str, list[str]] = defaultdict(list)
    for name, change in learned.changes.items():
        by_description[change.description] += learned.file_tensors[name]
    return "; ".join(f"{_listed(names)} {description}" for description, names in by_description.items())


def _listed(names: Iterable[str]) -> str:
    """Lists each kind of tensor once."""
    kinds = list(dict.fromkeys(map(_kind, names)))
    more = f" and {len(kinds) - _NAMES_SHOWN} more kinds" if len(kinds) > _NAMES_SHOWN else ""
    return ", ".join(kinds[:_NAMES_SHOWN]) + more


def _kind(name: str) -> str:
    """Puts a star for the numbers of blocks and experts."""
    return re.sub(r"(?<=\.)\d+(?=\.)", "*", name).removesuffix(".weight")


def _predicts(name: str, file: ModelFiles) -> bool:
    return (layer_of(name) or 0) >= max(file.extent.layers, 1)


def _is_matrix(tensor: StoredTensor) -> bool:
    return len(squeezed(tensor.shape)) > 1


def _is_constant_vector(tensor: StoredTensor) -> bool:
    return not _is_matrix(tensor) and is_decodable(tensor.type) and bool(np.ptp(tensor.rows()) == 0)
