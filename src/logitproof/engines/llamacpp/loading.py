"""Has the worker load a GGUF."""

import os
import tempfile
from collections.abc import Mapping
from itertools import starmap
from pathlib import Path

from logitproof.engines.llamacpp.process import Process
from logitproof.errors import EngineError, LoadError
from logitproof.formats.gguf_reader import GGUFFile
from logitproof.formats.gguf_writer import PendingTensor, rewritable, write_gguf

Overrides = Mapping[str, bool | int | str]
"""Keys that llama.cpp is to take instead of the file's own."""


def load(
    worker: Process, file: GGUFFile, *, vocabulary_only: bool, repack: bool = False, overrides: Overrides | None = None
) -> None:
    """A file in another dialect is loaded from a temporary copy in llama.cpp's own."""
    with tempfile.TemporaryDirectory() as scratch:
        path = file.paths[0]
        # llama.cpp reads no key of a file that has a tensor of a retired type.
        if file.adaptation or (vocabulary_only and any(each.converted_from for each in file.tensors.values())):
            tensors = [] if vocabulary_only else list(starmap(PendingTensor.copy_of, file.tensors.items()))
            write_gguf(path := Path(scratch, "adapted.gguf"), rewritable(file.fields), tensors)
        try:
            worker.call("load", os.fsencode(path), vocabulary_only, repack, dict(overrides or {}))
        except EngineError as error:
            raise LoadError(str(error)) from error
