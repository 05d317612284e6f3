"""Trace files: `token_ids` and taps, as safetensors or npz."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from logitproof.errors import InputError
from logitproof.formats.stored import Array


def require_trace_suffix(path: Path) -> None:
    if path.suffix.lower() not in (".safetensors", ".npz"):
        raise InputError(f"{path}: a trace file ends in .safetensors or .npz")


def write_trace(path: Path, token_ids: Sequence[int], taps: Mapping[str, Array]) -> None:
    arrays: dict[str, Any] = {"token_ids": np.asarray(token_ids, np.int64)}
    # safetensors writes an array's memory as it lies, whatever its strides.
    arrays |= {name: np.ascontiguousarray(value) for name, value in taps.items()}
    if path.suffix.lower() == ".npz":
        with path.open("wb") as file:
            np.savez(file, **arrays)
    else:
        safetensors.numpy.save_file(arrays, path)
