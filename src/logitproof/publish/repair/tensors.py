"""Decides which tensors are added, removed or mended. All others keep their bytes, and each keeps its type."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from logitproof.engines.llamacpp.quantizer import Quantizer
from logitproof.formats.gguf_reader import GGUFFile
from logitproof.formats.gguf_writer import PendingTensor
from logitproof.formats.stored import ALL_ROWS, Array, Rows, StoredTensor, TensorView
from logitproof.formats.tensor_types import block_size, is_quantized
from logitproof.formats.thresholds import threshold
from logitproof.model.dialects import is_media
from logitproof.publish.repair.original import Original, OriginalTensor
from logitproof.publish.repair.rows import RowFinder, filled, redone

WRONG_TYPE = "type"
"""Stands among a tensor's causes if llama.cpp cannot use the tensor as it is stored."""
_HEAD = "output.weight"


@dataclass(frozen=True)
class TensorEdit:
    name: str
    tensor: PendingTensor | None
    """None removes it."""
    description: str


class TensorMender:
    def __init__(
        self, file: GGUFFile, original: Original, quantizer: Quantizer, importance: Mapping[str, Array]
    ) -> None:
        self._original, self._quantizer, self._importance = original, quantizer, importance
        self._file = replace(file, tensors=file.tensors | file.media_tensors)
        self._media = file.media_tensors.keys()

    def absent_or_misshapen(self) -> list[str]:
        stored = self._file.tensors
        return [name for name, each in self._original.tensors.items() if not _fits(stored.get(name), each)]

    def edits(self, causes: Mapping[str, Collection[str]], *, with_tables: bool) -> Iterator[TensorEdit]:
        """`causes` lists the faults of each tensor that is to be mended. Tables are the tensors that hold settings."""
        stored, wanted = self._file.tensors, self._original.tensors
        tables = [name for name in self._original.tables if with_tables and not self._has_table(name)]
        sound = {name for name in causes if name in wanted and _fits(stored.get(name), wanted[name])}
        suspects = [
            TensorView.of(stored[name], rows)
            for name in causes
            if name in sound and is_quantized(stored[name].type)
            for rows, _ in wanted[name].pieces()
        ]
        finder = RowFinder(suspects, self._file.has_importance_matrix)
        for name in dict.fromkeys([*tables, *causes]):
            if name not in wanted:
                if name in stored:
                    yield TensorEdit(name, None, f"Removed {name}, which the source does not have.")
            elif WRONG_TYPE in causes.get(name, ()):
                # An encoder that the source has too is no stray tensor, and a repair does not remove it.
                if name not in self._media:
                    yield self._remade(name, wanted[name].float_type or self._type_for(name, keeps_own=False))
            elif name in sound and is_quantized(stored[name].type):
                yield from self._mended(name, finder, causes[name])
            else:
                yield self._remade(name, self._type_for(name, keeps_own=True))

    def _has_table(self, name: str) -> bool:
        stored, wanted = self._file.tensors.get(name), self._original.tensors.get(name)
        if not (stored and wanted and _fits(stored, wanted)):
            return not (stored or wanted)
        values = wanted.as_floats("F32").view(np.float32)
        allowed = threshold("file.table_relative"), threshold("file.table_absolute")
        return stored.type == "F32" and bool(np.allclose(stored.rows(), values, *allowed))

    def _mended(self, name: str, finder: RowFinder, causes: Collection[str]) -> Iterator[TensorEdit]:
        stored = self._file.tensors[name]
        fillings = [finder.filling(piece, stored, causes) for piece in self._original.tensors[name].pieces()]
        count = sum(len(each.redone) for each in fillings)
        done = ["moved rows to their places"] if any(each.is_moved for each in fillings) else []
        if count:
            done.append(f"quantized {count:,} of {stored.row_count:,} rows again as {stored.type}")
        if done:
            made = partial(filled, fillings, stored.type, self._quantizer, self._importance.get(name))
            yield TensorEdit(
                name, PendingTensor(name, stored.type, stored.shape, made), f"In {name}, {' and '.join(done)}."
            )

    def _remade(self, name: str, type_name: str) -> TensorEdit:
        wanted = self._original.tensors[name]
        if not is_quantized(type_name):
            made = partial(wanted.as_floats, type_name)
        else:
            fillings = list(map(redone, wanted.pieces()))
            made = partial(filled, fillings, type_name, self._quantizer, self._importance.get(name))
        verb = "Replaced" if name in self._file.tensors else "Added"
        tensor = PendingTensor(name, type_name, wanted.shape, made)
        return TensorEdit(name, tensor, f"{verb} {name} from the source, as {type_name}.")

    def _type_for(self, name: str, *, keeps_own: bool) -> str:
        """Returns the tensor's type, or else that of its kind in another block. A lost head gets the embedding's."""
        stored, wanted = self._file.tensors, self._original.tensors[name]
        kind = re.sub(r"\d+", "", name, count=1)
        peers = [
            each
            for each in stored
            if re.sub(r"\d+", "", each, count=1) == kind or (name, each) == (_HEAD, "token_embd.weight")
        ]
        types = [stored[each].type for each in sorted(peers, key=lambda each: each != name)]
        usable = (each for each in types if wanted.shape[-1] % block_size(each) == 0)
        if wanted.float_type and wanted.holds_vectors:
            return wanted.float_type
        if not keeps_own and name in stored:
            usable = (each for each in usable if each != stored[name].type)
        return next(usable, wanted.float_type or "F16")


def header_after(file: GGUFFile, edits: Collection[TensorEdit]) -> GGUFFile:
    """Returns the file as it will be, so that its settings can be read before it is written."""
    tensors = dict(file.tensors)
    for edit in (each for each in edits if not is_media(each.name)):
        if new := edit.tensor:
            tensors[edit.name] = _Unwritten(new.name, new.type, new.shape, file.paths[0], 0, 0, pending=new)
        else:
            tensors.pop(edit.name, None)
    return replace(file, tensors=tensors, tensor_offsets=dict.fromkeys(tensors, 0) | file.tensor_offsets)


@dataclass(frozen=True, eq=False, kw_only=True)
class _Unwritten(StoredTensor):
    pending: PendingTensor

    def raw(self, rows: Rows = ALL_ROWS) -> Array:
        return self.pending.encoded().reshape(self.row_count, -1).view(np.uint8)[rows]


def _fits(stored: StoredTensor | None, wanted: OriginalTensor) -> bool:
    """llama.cpp's quantizer drops leading axes of length 1. No program reads a quantized vector."""
    if stored is None or (wanted.holds_vectors and is_quantized(stored.type)):
        return False
    return [x for x in stored.shape if x > 1] == [x for x in wanted.shape if x > 1]
