"""Pairs a checkpoint's tensors by name with those of the checkpoint it was made from, in a family without steps."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from logitproof.errors import InputError
from logitproof.formats.adapter_tensors import EMBEDDING_NAME, HEAD_NAME
from logitproof.formats.safetensors_reader import read_checkpoint_tensors
from logitproof.formats.stored import is_decodable
from logitproof.formats.thresholds import threshold
from logitproof.graph.weights import Weight
from logitproof.model.checkpoint import text_model_name
from logitproof.model.model import ModelFiles
from logitproof.verify.file.weights.folds import Fold, folded, vector_scales
from logitproof.verify.file.weights.pairing import Pairing, compare_pairs
from logitproof.verify.file.weights.rounding import WeightPair
from logitproof.verify.file.weights.suspects import LOST, Suspect, boundary_after_module
from logitproof.verify.legs import LegReport

_BLOCK = re.compile(r".*?\.\d+\.")
_FUSED_EXPERTS = re.compile(r"(.*\.experts)\.(gate_up|up|down)_proj")
# AWQ moves scales from the first matrix of each pair into the second.
_NEIGHBOURS = (("v_proj", "o_proj"), ("up_proj", "down_proj"), ("w3", "w2"))


def compare_by_name(
    source: ModelFiles, file: ModelFiles, keeps_results: Callable[[Mapping[str, Weight]], bool]
) -> LegReport:
    """`keeps_results` says whether the source computes the same once some of its tensors are exchanged."""
    own, theirs = _weights(source), _weights(file)
    names = _common_names(own, theirs)
    plain = [{names[name]: each for name, each in side.items()} for side in (own, theirs)]
    wanted, found = _unfused(plain[0], plain[1]), _unfused(plain[1], plain[0])
    for weights, others in ((wanted, found), (found, wanted)):
        embedding = next(filter(EMBEDDING_NAME.fullmatch, weights), None)
        if embedding and (head := next(filter(HEAD_NAME.fullmatch, others), None)):
            weights.setdefault(head, weights[embedding])
    alike = {name: each for name, each in wanted.items() if name in found and each.shape == found[name].shape}
    if threshold("weights.alike_one_in") * len(alike) < len(found):
        counts = f"only {len(alike)} of its {len(wanted)} tensors have the same name and shape there"
        raise InputError(f"{source.path} is another model than {file.path}, or is stored in another way: {counts}")
    changed = folded(_likely_folds(alike, found), alike, found)
    pairs = [_pair(name, changed.get(name, each), found[name]) for name, each in alike.items()]
    kinds, unpaired, left_out, strange = {_kind(name) for name in found}, [], [], []
    for name in sorted((wanted.keys() | found.keys()) - alike.keys()):
        block = _BLOCK.match(name)
        if name in wanted and name in found and wanted[name].size != found[name].size:
            shapes = f"Its shape is {found[name].shape}, and the source's {wanted[name].shape}."
            unpaired.append(_suspect(name, "metadata", shapes))
        elif name in found:
            # GPTQ's packers give every matrix a bias, of zeros where the model has none.
            if name in wanted or not name.endswith(".bias") or found[name].rows().any():
                strange.append(name)
        elif block and _kind(name) in kinds and any(each.startswith(block[0]) for each in found):
            unpaired.append(_suspect(name, "tensor_missing", LOST))
        else:
            left_out.append(name)
    report = compare_pairs(Pairing(pairs, alike | changed, _suspect, unpaired), source, file)
    if strange:
        report.inconclusive(
            f"{len(strange)} tensors, such as {strange[0]}: the source has none of that name and shape."
        )
    if left_out:
        report.skip(f"{len(left_out)} of the source's tensors, such as {left_out[0]}, which the file leaves out.")
    if changed:
        exchanged = {name: changed[names[name]] for name in own if names[name] in changed}
        unexplained = [each for each in report.faults if each.finding.cause == "unknown"]
        if unexplained or not keeps_results(exchanged):
            report.faults = [each for each in report.faults if each not in unexplained]
            report.inconclusive(
                "Whether the channel scales that are folded into the file cancel. Without built-in steps, "
                "they are followed only from a norm, v_proj or up_proj into the matrices of its block."
            )
    return report


def _weights(model: ModelFiles) -> dict[str, Weight]:
    tensors = read_checkpoint_tensors(model.path).items()
    return {name: Weight(replace(x, shape=x.shape or (1,))) for name, x in tensors if x.nbytes and is_decodable(x.type)}


def _common_names(*sides: Mapping[str, Weight]) -> dict[str, str]:
    """Names each tensor as in the text model with its head, though one side may be saved without that wrapper."""
    names = {name: text_model_name(name) for side in sides for name in side}
    wrapped = {name.partition(".")[2]: name for name in names.values()}
    return {name: wrapped.get(plain, plain) for name, plain in names.items()}


def _pair(name: str, source: Weight, stored: Weight) -> WeightPair:
    """Compares a gain that mlx-lm stores plus 1 in that form, since it was rounded in it."""
    if len(stored.shape) == 1 and stored.stored.converted_from:
        return WeightPair(name, replace(source, offset=1.0), replace(stored, offset=1.0))
    return WeightPair(name, source, stored)


def _suspect(name: str, cause: str, evidence: str) -> Suspect:
    return Suspect(boundary_after_module(name), name, cause, evidence)


def _kind(name: str) -> str:
    return re.sub(r"\.\d+\.", ".", name)


def _unfused(weights: Mapping[str, Weight], others: Mapping[str, Weight]) -> dict[str, Weight]:
    """Splits each stack of experts that the other checkpoint keeps one by one."""
    split = dict(weights)
    for name, weight in weights.items():
        fused = _FUSED_EXPERTS.fullmatch(name)
        if not fused or name in others or len(weight.shape) != 3 or weight.stored.by_row:
            continue
        roles, parts = fused[2].split("_"), {}
        height = weight.shape[1] // len(roles)
        for number in range(weight.shape[0] * len(roles)):
            expert, role = divmod(number, len(roles))
            part = weight.stored.part(number * height, height)
            parts[f"{fused[1]}.{expert}.{roles[role]}_proj.weight"] = Weight(part)
        if any(key in others and others[key].shape == each.shape for key, each in parts.items()):
            del split[name]
            split |= parts
    return split


def _likely_folds(source: Mapping[str, Weight], file: Mapping[str, Weight]) -> Iterator[Fold]:
    """Guesses by the names, and by which matrices of a block follow a change in one of its norms."""
    matrices = [name for name, each in source.items() if len(each.shape) == 2]
    for name in source if any(each.stored.is_packed for each in file.values()) else ():
        bias, block, norm = name.removesuffix("weight") + "bias", _BLOCK.match(name), (source[name], file[name])
        if block and len(source[name].shape) == 1 and name.endswith(".weight"):
            near = (x for x in matrices if x.startswith(block[0]) and source[x].shape[1:] == source[name].shape)
            if users := tuple(each for each in near if vector_scales(norm, [(source[each], file[each])]) is not None):
                yield Fold(name, bias, users)
        for maker, user in _NEIGHBOURS if len(source[name].shape) == 2 else ():
            if name.endswith(f".{maker}.weight") and (other := name.replace(f".{maker}.", f".{user}.")) in source:
                yield Fold(name, bias, (other,))
