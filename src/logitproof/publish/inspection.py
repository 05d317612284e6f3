"""Validates a GGUF file and describes it. Whether it can be run is a separate question."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from logitproof.errors import InputError, UnsupportedError
from logitproof.formats.gguf_reader import GGUFFile, read_gguf
from logitproof.model.loadability import Departure, departures
from logitproof.model.model import model_from_gguf
from logitproof.model.vocabulary import read_vocabulary


@dataclass(frozen=True)
class Inspection:
    file: GGUFFile
    obstacle: str | None
    """Why the reference cannot run it."""
    departures: list[Departure]
    """How it differs from what converters write, where that can keep llama.cpp from loading it."""

    @property
    def bytes_by_type(self) -> dict[str, int]:
        sizes: Counter[str] = Counter()
        for tensor in self.file.tensors.values():
            sizes[tensor.type_on_disk] += tensor.nbytes
        return dict(sizes.most_common())

    @property
    def parameters(self) -> int:
        return sum(tensor.row_count * tensor.shape[-1] for tensor in self.file.tensors.values())

    @property
    def stop_tokens(self) -> dict[int, str]:
        """Lists llama.cpp's stop tokens: those that the keys name, and those that it knows by spelling."""
        try:
            vocabulary = read_vocabulary(self.file)
        except InputError:
            return {}
        return {token: vocabulary.text_of(token) for token in sorted(vocabulary.stops())}

    def as_dict(self) -> dict[str, Any]:
        return {
            "version": self.file.version,
            "files": [path.name for path in self.file.paths],
            "file_type": self.file.file_type,
            "runnable": self.obstacle is None,
            "reason": self.obstacle,
            "parameters": self.parameters,
            "bytes_by_type": self.bytes_by_type,
            "stop_tokens": [{"id": token, "text": text} for token, text in self.stop_tokens.items()],
            "metadata": self.file.metadata,
            "tensors": [
                {
                    "name": tensor.name,
                    "type": tensor.type_on_disk,
                    "shape": tensor.shape,
                    "file": tensor.path.name,
                    "offset": tensor.offset,
                    "bytes": tensor.nbytes,
                }
                for tensor in self.file.tensors.values()
            ],
        }


def inspect(path: Path) -> Inspection:
    if not path.is_file():
        raise InputError(f"{path}: {'a folder, not a GGUF file' if path.is_dir() else 'no such file'}")
    file = read_gguf(path)
    try:
        model = model_from_gguf(file)
    except UnsupportedError as error:
        return Inspection(file, str(error).removeprefix(f"{path}: "), [])
    return Inspection(file, None, departures(model))
