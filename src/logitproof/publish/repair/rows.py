"""Mends a quantized tensor. Rows that are only misplaced are moved, and only wrong ones are quantized again."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from logitproof.engines.llamacpp.quantizer import Quantizer
from logitproof.errors import InputError
from logitproof.formats.stored import Array, StoredTensor, TensorView, slices
from logitproof.formats.tensor_types import TYPE_BY_NAME
from logitproof.graph.weights import Weight
from logitproof.publish.repair.original import Piece
from logitproof.verify.file.weights.relations import nearest_rows
from logitproof.verify.file.weights.rounding import WeightPair, compare_weight

# So many columns tell a matrix's rows apart, even at two bits.
_TELLING_COLUMNS = 256
_MOST_ROWS_SEARCHED, _ROWS_AT_ONCE = 2**15, 1024
_DAMAGE = ("tensor_corrupt", "nonfinite")
_MISPLACEMENT = ("rope_pairing", "expert_order", "tensor_swapped", "gqa_mapping")


@dataclass(frozen=True)
class Filling:
    """Where the bytes of one piece come from."""

    piece: Piece
    kept: StoredTensor | None
    """Rows of the file, in the piece's order."""
    redone: Array
    """The piece's rows that are quantized again."""
    is_moved: bool = False


class RowFinder:
    """`suspects` are the stored pieces of all tensors that differ, among which a misplaced one must be."""

    def __init__(self, suspects: Sequence[TensorView], has_importance: bool) -> None:
        self._suspects, self._has_importance = suspects, has_importance
        self._first_rows = [_first_columns(Weight(each), slice(0, 1))[0] for each in suspects]

    def filling(self, piece: Piece, stored: StoredTensor, causes: Collection[str]) -> Filling:
        rows, wanted = piece
        own = TensorView.of(stored, rows)
        if any(cause in _MISPLACEMENT for cause in causes):
            # With an importance matrix the limits are wide, so the nearest rows come before those that merely pass.
            for candidate in dict.fromkeys([self._nearest_piece(wanted, own), own]):
                found = TensorView.of(candidate.whole, candidate.chosen[_nearest_rows(wanted, Weight(candidate))])
                if not len(self._wrong_rows(wanted, found)):
                    is_moved = found.name != own.name or not np.array_equal(found.chosen, rows)
                    return Filling(piece, found, np.arange(0), is_moved)
        wrong = self._wrong_rows(wanted, own)
        is_local = any(cause in _DAMAGE for cause in causes) and len(wrong) < len(rows) / 2
        return Filling(piece, own, wrong) if is_local or not len(wrong) else redone(piece)

    def _nearest_piece(self, wanted: Weight, own: TensorView) -> TensorView:
        """Finds the stored piece with the nearest first row. A converter's permutations leave that row in place."""
        first = _first_columns(wanted, slice(0, 1))[0]
        alike = [
            (float(np.linalg.norm(row - first)), number)
            for number, (each, row) in enumerate(zip(self._suspects, self._first_rows, strict=True))
            if (each.type, each.shape) == (own.type, own.shape)
        ]
        return self._suspects[min(alike)[1]] if alike else own

    def _wrong_rows(self, wanted: Weight, stored: StoredTensor) -> Array:
        """Returns the rows that differ, or all rows if the matrix differs and no single rows account for that."""
        match = compare_weight(WeightPair("", wanted, Weight(stored), self._has_importance))
        if match.comparison.within_limit:
            return np.arange(0)
        return match.rows_over if len(match.rows_over) else np.arange(stored.row_count)


def redone(piece: Piece) -> Filling:
    return Filling(piece, None, np.arange(len(piece[0])))


def filled(fillings: Sequence[Filling], type_name: str, quantizer: Quantizer, importance: Array | None) -> Array:
    """Builds a tensor's bytes. `importance` has a row for each of its matrices."""
    kind, width = TYPE_BY_NAME[type_name], fillings[0].piece[1].shape[-1]
    packed = np.empty((sum(len(each.piece[0]) for each in fillings), width // kind.block * kind.block_bytes), np.uint8)
    for filling in fillings:
        rows, wanted = filling.piece
        if filling.kept:
            packed[rows] = filling.kept.raw()
        columns = None if importance is None else importance[rows[0] * len(importance) // len(packed)]
        for part in slices(len(filling.redone), _ROWS_AT_ONCE):
            chosen = filling.redone[part]
            if not np.isfinite(values := wanted.rows(chosen)).all():
                raise InputError(f"{wanted.stored.path}: tensor {wanted.stored.name!r} is not finite in the source")
            (packed[rows[chosen]],) = quantizer.packed(values, [type_name], columns)
    return packed


def _first_columns(weight: Weight, rows: slice) -> Array:
    return np.nan_to_num(weight.rows(rows)[:, :_TELLING_COLUMNS], posinf=0, neginf=0)


def _nearest_rows(wanted: Weight, stored: Weight) -> Array:
    """Finds the nearest stored row for each wanted one. Unless that is a permutation, each row stays in place."""
    count = stored.shape[0]
    if count > _MOST_ROWS_SEARCHED:
        return np.arange(count)
    parts = slices(count, _ROWS_AT_ONCE)
    found = np.concatenate([_first_columns(stored, part) for part in parts])
    order = np.concatenate([nearest_rows(_first_columns(wanted, part), found) for part in parts])
    # Rows of zeros are all alike, so one may stand for the others.
    return order if len(np.unique(order)) == len(np.unique(found, axis=0)) else np.arange(count)
