"""Gathers the tensors that differ from their source into one fault for each cause."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from logitproof.graph.graph import Extent
from logitproof.graph.taps import expert_of, layer_of, tap_name
from logitproof.results.findings import FileFault, finding

_LOCAL_CAUSES = ("transposed", "tensor_scaled", "tensor_corrupt", "nonfinite")
_FEW = 2
LOST = "The source has this tensor and the file does not."


@dataclass(frozen=True)
class Suspect:
    weight: str
    """Our name for it, or for a family with no native reference, the first tap that it reaches."""
    tensor: str
    """The file's name for it."""
    cause: str
    evidence: str

    @classmethod
    def by_name(cls, tensor: str, cause: str, evidence: str) -> "Suspect":
        """Places a tensor by its name in the file, with no knowledge of the family."""
        return cls(boundary_after(tensor), tensor, cause, evidence)


def boundary_after(tensor: str) -> str:
    """Returns the first block output, or the embedding or the logits, that a GGUF tensor can affect."""
    if (layer := layer_of(tensor)) is not None:
        return tap_name(layer, "resid_post")
    return "logits" if tensor.startswith("output") else "embed"


def boundary_after_module(tensor: str) -> str:
    """Returns the first block output, or the embedding or the logits, that a checkpoint's tensor can affect."""
    if block := re.search(r"\.([0-9]{1,4})\.", tensor):
        return tap_name(int(block[1]), "resid_post")
    return "embed" if re.search("embed(?!_out)|wte|wpe", tensor) else "logits"


def weight_faults(suspects: Sequence[Suspect], extent: Extent) -> list[FileFault]:
    """Returns one fault for each cause, or one for each tensor where only a few are wrong, each on its own."""
    by_cause = defaultdict(list)
    swapped = {suspect.weight for suspect in suspects if suspect.cause == "tensor_swapped"}
    for suspect in suspects:
        # An embedding and a head that were exchanged are one fault.
        is_exchanged_head = suspect.cause == "output_head" and "embed" in swapped
        by_cause["tensor_swapped" if is_exchanged_head else suspect.cause].append(suspect)
    groups = []
    for cause, group in by_cause.items():
        tensors = list(dict.fromkeys(each.tensor for each in group))
        apart = cause in _LOCAL_CAUSES and len(tensors) <= _FEW
        groups += [[each for each in group if each.tensor == tensor] for tensor in tensors] if apart else [group]
    return [_fault(group, extent) for group in groups]


def _fault(group: list[Suspect], extent: Extent) -> FileFault:
    first = min(group, key=lambda each: extent.order_of(each.weight))
    others = list(dict.fromkeys(each.tensor for each in group if each.tensor != first.tensor))
    expert = "" if expert_of(first.weight) is None else f", expert {expert_of(first.weight)}"
    detail = f"{first.tensor}{expert}: {first.evidence}"
    if len(others) == 1:
        detail += f" Also in {others[0]}."
    elif others:
        detail += f" Also in {len(others)} more tensors, up to {others[-1]}."
    found = finding("file", first.cause, detail, first.weight)
    return FileFault(found, weights=tuple(each.weight for each in group), tensors=(first.tensor, *others))
