"""Compares the tensors of a family with no native reference, as far as the gguf package can pair their names.

A converter may change a tensor in any way, but it changes that tensor alike in every block. So a difference counts only
where the same tensor of most blocks is stored as it is, or where most rows of the tensor itself are.
"""

import re
from collections import defaultdict
from dataclasses import dataclass

import gguf

from logitproof.compare.all_weights import Suspect, has_importance_matrix, weight_faults
from logitproof.compare.comparison import Comparison
from logitproof.compare.findings import FileFault
from logitproof.compare.relations import Partners, explain
from logitproof.compare.weights import WeightMatch, WeightPair, compare_weight
from logitproof.errors import InputError
from logitproof.formats.gguf_reader import ARCHITECTURE
from logitproof.formats.safetensors_reader import read_checkpoint_tensors
from logitproof.model.model import ModelFiles, text_model_name
from logitproof.model.weights import Weight
from logitproof.progress import progress_bar


@dataclass(frozen=True)
class ForeignWeights:
    comparisons: list[Comparison]
    """Of the tensors that could be judged."""
    faults: list[FileFault]


def boundary_after(tensor: str) -> str:
    """The first tap that a GGUF tensor can reach."""
    if block := re.match(r"blk\.(\d{1,9})\.", tensor):
        return f"blk.{int(block[1])}.resid_post"
    return "logits" if tensor.startswith("output") else "embed"


def compare_foreign_weights(source: ModelFiles, file: ModelFiles) -> ForeignWeights:
    pairs = _pairs(source, file)
    by_kind: dict[str, list[tuple[WeightPair, WeightMatch]]] = defaultdict(list)
    with progress_bar("Comparing weights", len(pairs)) as advance:
        for pair in pairs:
            by_kind[re.sub(r"\d+", "", pair.source.stored.name)].append((pair, compare_weight(pair)))
            advance(1)
    partners = Partners({pair.name: pair.source for pair in pairs})
    comparisons, suspects = [], []
    for kind in by_kind.values():
        usually_kept = 2 * sum(match.comparison.within_limit for _, match in kind) >= len(kind)
        for pair, match in kind:
            if not match.comparison.within_limit:
                cause, evidence = explain(pair, match, partners, [])
                damaged_table = cause == "tensor_corrupt" and not pair.name.startswith("blk.")
                # RWKV's converter halves the weights of later blocks, and NaN is reported apart.
                if cause in ("tensor_scaled", "nonfinite") or not (usually_kept or damaged_table):
                    continue
                suspects.append(Suspect(boundary_after(pair.name), pair.name, cause, evidence))
            comparisons.append(match.comparison)
    if len(pairs) > 3 and not any(each.within_limit for each in comparisons):
        raise InputError(f"{source.path} is another model than {file.path}: none of {len(pairs)} tensors is the same")
    return ForeignWeights(comparisons, weight_faults(suspects))


def _pairs(source: ModelFiles, file: ModelFiles) -> list[WeightPair]:
    assert file.gguf
    architectures = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
    if (architecture := architectures.get(file.gguf.metadata[ARCHITECTURE])) not in gguf.MODEL_TENSORS:
        return []
    assert architecture is not None
    names, importance = gguf.get_tensor_name_map(architecture, file.spec.layers), has_importance_matrix(file)
    sources = defaultdict(list)
    for name, tensor in read_checkpoint_tensors(source.path).items():
        sources[names.get_name(text_model_name(name), (".weight", ".bias"))].append(tensor)
    return [
        WeightPair(name, Weight(sources[name][0]), Weight(stored), importance)
        for name, stored in file.gguf.tensors.items()
        if [each.shape for each in sources[name] if each.type in ("F32", "F16", "BF16")] == [stored.shape]
    ]
