"""What is judged of a packed checkpoint as a whole: how it was rounded, and the scales that engines fuse."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from logitproof.formats.packers import rounds_activations
from logitproof.formats.safetensors_reader import quantization_config, read_checkpoint_tensors
from logitproof.formats.scaled_tensors import ScaledTensor
from logitproof.model.checkpoint import read_checkpoint_config
from logitproof.model.model import ModelFiles
from logitproof.results.findings import Differences, finding
from logitproof.verify.file.weights.folds import FoldedWeight
from logitproof.verify.file.weights.levels import shows_error_feedback
from logitproof.verify.file.weights.order import ReversedOrder
from logitproof.verify.file.weights.rounding import WeightMatch, WeightPair, sampled_levels
from logitproof.verify.file.weights.suspects import boundary_after_module
from logitproof.verify.tolerances import packed_profile

_FUSED = (r"\.[qkv]_proj\.", r"\.(gate|up)_proj\.", r"\.w[13]\.")
_ONE_SCALE = "Quantize again with one global scale for the matrices that are fused, as llm-compressor and ModelOpt do."


def is_optimized(pairs: Sequence[WeightPair]) -> bool:
    """Says whether many packed matrices have strays, and yet are as near to the source as an optimizer leaves them."""
    packed = [pair for pair in pairs if pair.stored.stored.is_packed]
    return sum(map(_looks_optimized, packed)) > packed_profile().optimized_share * len(packed)


def _looks_optimized(pair: WeightPair) -> bool:
    meter = sampled_levels(replace(pair, importance=True))
    return bool(meter.strays.count) and all(error <= limit for error, limit in meter.measures()[0].values())


def judge_rounding(pairs: Sequence[WeightPair], matches: Mapping[str, WeightMatch], *, optimized: bool) -> Differences:
    """Says how the packed weights that are within their limits were rounded, and whether that shows their source."""
    differences = Differences()
    sound = {name: each for name, each in matches.items() if each.strays and each.comparison.within_limit}
    strays = {name: each.strays for name, each in sound.items() if each.strays and each.strays.count}
    if count := sum(isinstance(pair.source, FoldedWeight) for pair in pairs):
        differences.summary.append(
            f"{count} tensors have channel scales folded into them, as AWQ and SmoothQuant do. The scales were "
            "recovered and folded into the source, which leaves its results alone, and the file was held to that."
        )
    if optimized and shows_error_feedback(strays.values()):
        differences.summary.append(
            f"{len(strays)} matrices were rounded with error feedback, as GPTQ does. Each has a column that is exactly "
            "the source's, rounded, which ties it to this source. The KL gives the cost."
        )
        differences.skip(
            f"Single weights of those {len(strays)} matrices: error feedback moves them by more than rounding, so "
            "only their rows and groups were held to limits."
        )
    elif doubted := [name for name, each in sound.items() if name in strays or each.reversals]:
        note = (
            f"Whether the file was made from this source. {len(doubted)} of its matrices, first {doubted[0]}, are near "
            "the source's, but are not what rounding it gives. The file may come from slightly different weights, such "
            "as the base of a fine-tune: then give those as the source. If its quantizer optimized the rounding, as "
            "AutoRound and DWQ do, add --allow optimized_rounding."
        )
        differences.inconclusive(ReversedOrder(note))
    elif sound:
        differences.summary.append(
            f"In {len(sound)} packed matrices, each weight is on the level nearest the source's."
        )
    return differences


def judge_packing(checkpoint: ModelFiles) -> Differences:
    """Finds what we decode rightly and an engine would not: reordered columns, and fused matrices' global scales."""
    fused: dict[str, dict[str, float]] = defaultdict(dict)
    differences, settings = Differences(), quantization_config(read_checkpoint_config(checkpoint.path)) or {}
    scaled = [each for each in read_checkpoint_tensors(checkpoint.path).values() if isinstance(each, ScaledTensor)]
    if rounds_activations(settings):
        differences.skip(
            "The rounding of activations that the config asks for, and its scales: all passes are float32."
        )
    is_stated_plain = settings.get("desc_act") is False and not settings.get("dynamic")
    if is_stated_plain and (reordered := [x.name for x in scaled if x.packing.column_groups is not None]):
        detail = f"config.json has desc_act false, but g_idx reorders the columns of {reordered[0]}."
        remedy = "Set desc_act to true. Otherwise an engine may ignore g_idx."
        differences.fail(finding("file", "metadata", detail, remedy=remedy))
    for tensor in scaled:
        if tensor.packing.global_scale and tensor.packing.global_role != "largest":
            for pattern in (each for each in _FUSED if re.search(each, tensor.name)):
                fused[re.sub(pattern, ".", tensor.name) + pattern][tensor.name] = float(tensor.packing.global_scales[0])
    if unequal := [group for group in fused.values() if len(set(group.values())) > 1]:
        listed = " and ".join(f"{scale:.7g} in {name}" for name, scale in sorted(unequal[0].items()))
        others = f" So it is in {len(unequal) - 1} more such groups." if unequal[1:] else ""
        detail = f"The global scale is {listed}. Engines such as vLLM fuse these matrices and apply one scale.{others}"
        place = boundary_after_module(min(unequal[0]))
        differences.fail(finding("file", "tensor_scaled", detail, place, remedy=_ONE_SCALE))
    return differences
