"""llama.cpp's importance matrices: for each column of each weight matrix, the mean square of its input."""

import io
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from logitproof.errors import InputError
from logitproof.formats.gguf_reader import GGUFFile, read_shard
from logitproof.formats.gguf_writer import PendingTensor, Plain, typed, write_gguf
from logitproof.formats.stored import Array

IMPORTANCE_KEY = "quantize.imatrix.entries_count"
"""A quantized file has this key if it was made with an importance matrix."""
_SUMS, _COUNTS = ".in_sum2", ".counts"


@dataclass(frozen=True)
class SquaredInputs:
    """Sums the squared inputs of one tensor, with a row for each of its matrices."""

    sums: Array
    counts: Array

    def means(self) -> Array:
        """Returns the mean squares. As in llama.cpp, an expert that no token reached gets ones."""
        counts = self.counts.reshape(-1, 1)
        return np.divide(self.sums, counts, out=np.ones_like(self.sums), where=counts > 0)


def read_importance(path: Path) -> dict[str, Array]:
    """Reads each tensor's entry, from the GGUF form or the older one that is usually named `imatrix.dat`."""
    if not path.is_file():
        raise InputError(f"{path}: no such file; --imatrix reads an importance matrix, and --save-imatrix writes one")
    with path.open("rb") as file:
        try:
            means = _from_gguf(read_shard(path)) if file.peek(4).startswith(b"GGUF") else _from_legacy(file)
        except (ValueError, KeyError) as error:
            raise InputError(f"{path}: not an importance matrix, or not a whole one") from error
    if not means:
        raise InputError(f"{path}: not an importance matrix; llama-imatrix makes one")
    if bad := next((name for name, each in means.items() if not (np.isfinite(each) & (each >= 0)).all()), None):
        raise InputError(f"{path}: the entry for {bad!r} is negative or not finite; make the importance matrix again")
    return means


def fitted_to(file: GGUFFile, importance: Mapping[str, Array], origin: Path) -> dict[str, Array]:
    """Returns the entries for the file's tensors, each as `[matrices, columns]`."""
    shapes = {name: (*each.shape[:-2], 1)[:1] + each.shape[-1:] for name, each in file.tensors.items()}
    known = {name: values for name, values in importance.items() if name in shapes}
    odd = next((name for name, values in known.items() if values.size != np.prod(shapes[name])), None)
    if odd or len(known) < len(importance) / 2:
        odd = odd or min(importance.keys() - known.keys())
        raise InputError(f"{origin} is the importance matrix of another model: its {odd!r} does not fit this one")
    return {name: values.reshape(shapes[name]) for name, values in known.items()}


def write_importance(path: Path, inputs: Mapping[str, SquaredInputs], dataset: str, shape: tuple[int, int]) -> None:
    """Writes the GGUF form. `shape` gives the number of chunks of text, and the tokens in each."""
    keys: dict[str, Plain] = {"general.type": "imatrix", "imatrix.datasets": [dataset]}
    keys |= {"imatrix.chunk_count": shape[0], "imatrix.chunk_size": shape[1]}
    arrays = {
        name + ending: values.astype(np.float32)
        for name, each in sorted(inputs.items())
        for ending, values in ((_SUMS, each.sums), (_COUNTS, each.counts.reshape(-1, 1)))
    }
    tensors = [PendingTensor(name, "F32", values.shape, values.copy) for name, values in arrays.items()]
    write_gguf(path, {key: typed(value) for key, value in keys.items()}, tensors)


def _from_gguf(file: GGUFFile) -> dict[str, Array]:
    means = {}
    for name in (name.removesuffix(_SUMS) for name in file.tensors if name.endswith(_SUMS)):
        counts = file.tensors[name + _COUNTS].rows().ravel()
        means[name] = SquaredInputs(file.tensors[name + _SUMS].rows().reshape(len(counts), -1), counts).means()
    return means


def _from_legacy(file: io.BufferedReader) -> dict[str, Array]:
    """Reads a count of entries, each with a name, a number of calls, and the sums of the calls' means."""

    def number(most: int) -> int:
        if len(raw := file.read(4)) < 4 or (value := int.from_bytes(raw, "little")) > most:
            raise ValueError
        return value

    means = {}
    for _ in range(number(2**18)):
        name, calls, size = file.read(number(2**10)).decode(), number(2**31), number(2**26)
        means[name] = np.frombuffer(file.read(4 * size), "<f4", size) / np.float32(calls or 1)
    return means
