"""Confirms that a repaired file differs from its input only in what the repair reports."""

from collections.abc import Collection, Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np

from logitproof.errors import LogitproofError
from logitproof.formats.gguf_reader import GGUFFile, read_gguf
from logitproof.formats.stored import StoredTensor, slices

_BYTES_AT_ONCE = 2**25


def require_rest_unchanged(before: Path, after: Path, keys: Collection[str], tensors: Collection[str]) -> None:
    """`keys` and `tensors` name what may differ. All else must be in both files, with the same bytes."""
    old, new = read_gguf(before), read_gguf(after)
    differing = [f"the key {key}" for key in _differing_keys(old, new) if key not in keys]
    for name in old.tensors | new.tensors:
        if name not in tensors and not _is_same_tensor(old.tensors.get(name), new.tensors.get(name)):
            differing.append(f"the tensor {name}")
    if differing:
        raise LogitproofError(
            f"the repaired copy of {before} differs in {differing[0]}, which the repair did not mean to change, "
            "so nothing was written; check the disk, and if it is sound, report this as a bug"
        )


def _differing_keys(old: GGUFFile, new: GGUFFile) -> Iterator[str]:
    yield from old.fields.keys() ^ new.fields.keys()
    starts = [*new.key_offsets.values(), min(new.tensor_offsets.values())]
    with old.paths[0].open("rb") as before, new.paths[0].open("rb") as after:
        for key, (start, end) in zip(new.key_offsets, pairwise(starts), strict=True):
            if key in old.key_offsets:
                before.seek(old.key_offsets[key])
                after.seek(start)
                # An entry states its own lengths, so equal bytes also mean that both end at the same place.
                if before.read(end - start) != after.read(end - start):
                    yield key


def _is_same_tensor(old: StoredTensor | None, new: StoredTensor | None) -> bool:
    if old is None or new is None or (old.type_on_disk, old.shape) != (new.type_on_disk, new.shape):
        return False
    step = max(1, _BYTES_AT_ONCE * old.row_count // old.nbytes)
    return all(np.array_equal(old.raw(rows), new.raw(rows)) for rows in slices(old.row_count, step))
