"""Describes what the learned map absorbed. Only the activations can show whether the converter was right to do it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from logitproof.formats.stored import StoredTensor
from logitproof.graph.taps import role_of
from logitproof.graph.weights import Weight
from logitproof.verify.file.weights.learned.rebuilt import Use, in_source_layout, is_wholly_used, reshaped
from logitproof.verify.file.weights.learned.recipe import UNCHANGED
from logitproof.verify.file.weights.learned.sources import EMBEDDING, HEAD

JOINED = "joined"


@dataclass(frozen=True)
class TensorChange:
    """Says how a source tensor differs from the file's, which holds `source * scale + offset`."""

    scale: float
    offset: float
    as_stored: Weight | None
    """These are the file's values in the source's shape, with the change not undone. Some shapes do not allow it."""
    cause: str
    """The change has this name if it is a mistake."""
    description: str


def change_of(uses: Sequence[Use], source: StoredTensor, expected_in: StoredTensor | None) -> TensorChange | None:
    """Returns the change that is likeliest to be a mistake. The gguf package would put the source in `expected_in`."""
    tensors, size = {each.tensor.name: each.tensor for each in uses}, math.prod(source.shape)
    first, *others = tensors.values()
    if expected_in and expected_in.name not in tensors and expected_in.shape == first.shape and not others:
        misplaced = in_source_layout([replace(each, tensor=expected_in) for each in uses], source)
        return TensorChange(1.0, 0.0, misplaced, "tensor_swapped", "stored under another's name")
    if formula := next((each.link.formula for each in uses if each.link.formula != UNCHANGED), None):
        kept = in_source_layout([replace(each, link=replace(each.link, formula=UNCHANGED)) for each in uses], source)
        if formula.offset:
            return TensorChange(formula.scale, formula.offset, kept, "norm_offset", f"shifted by {formula.offset:g}")
        return TensorChange(
            formula.scale, 0.0, kept, "tensor_scaled", "turned into -exp" if formula.exponentiated else "scaled"
        )
    if not (named := _rearrangement(uses, is_split=bool(others))):
        return None
    as_stored = reshaped(first, source.shape) if not others and math.prod(first.shape) == size else None
    return TensorChange(1.0, 0.0, as_stored, *named)


def _rearrangement(uses: Sequence[Use], *, is_split: bool) -> tuple[str, str] | None:
    """Returns the cause and the description."""
    if any(each.recipe.is_transposed(each.link) for each in uses):
        return "transposed", "transposed"
    first = uses[0]
    if reordered := next((each for each in uses if each.link.is_reordered), None):
        is_by_columns = reordered.recipe.cut.by_columns and reordered.recipe.cut.length > 1
        return _cause_of_order(reordered), "with columns reordered" if is_by_columns else "with rows reordered"
    if is_split:
        return "fused_layout", "split"
    if len({link.source for link in first.recipe.links}) > 1:
        return "fused_layout", JOINED
    if first.recipe.is_whole and first.recipe.cut.count > first.link.cut.count:
        return "vocabulary", "padded"
    if not is_wholly_used(uses):
        return "vocabulary" if first.tensor.name in (EMBEDDING, HEAD) else "position_offset", "cut"
    return None


def _cause_of_order(use: Use) -> str:
    role, cut = role_of(use.tensor.name), use.recipe.cut
    if role in ("ffn_gate_inp", "exp_probs_b") or ("exps" in role and not cut.is_wide):
        return "expert_order"
    if cut.by_columns and cut.length > 1 and use.link.parts_neighbours:
        return "transposed" if (use.link.steps == -1).all() else "block_layout"
    if use.link.parts_neighbours and role.startswith(("attn_q", "attn_k")):
        return "rope_pairing"
    return "gqa_mapping" if role.startswith("ssm") or role in ("attn_gate", "attn_k", "attn_v") else "fused_layout"
