"""Has llama.cpp load a GGUF."""

import os
import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import starmap
from pathlib import Path

from logitproof.engines.llamacpp.process import Process
from logitproof.errors import EngineError, LoadError
from logitproof.formats.gguf_reader import GGUFFile
from logitproof.formats.gguf_writer import PendingTensor, rewritable, write_gguf
from logitproof.formats.remote import remote_file
from logitproof.formats.scratch import scratch_folder
from logitproof.locations import cache_folder

Overrides = Mapping[str, bool | int | float | str]
"""Keys that llama.cpp is to take instead of the file's own."""


def load(
    worker: Process, file: GGUFFile, *, vocabulary_only: bool, repack: bool = False, overrides: Overrides | None = None
) -> None:
    with path_to_load(file, vocabulary_only=vocabulary_only) as path:
        try:
            if overrides:
                worker.ask("override", payload=pickle.dumps(dict(overrides)))
            worker.ask("load", vocabulary_only, repack, payload=os.fsencode(path))
        except EngineError as error:
            raise LoadError(str(error)) from error


@contextmanager
def path_to_load(file: GGUFFile, *, vocabulary_only: bool) -> Iterator[Path]:
    """Yields the file's path, or for a file in Ollama's dialect, that of a temporary copy in llama.cpp's own."""
    # llama.cpp reads no key of a file that has a tensor of a retired type, or that is still on a server.
    is_unreadable = remote_file(file.paths[0]) or any(each.converted_from for each in file.tensors.values())
    if not (file.adaptation or (vocabulary_only and is_unreadable)):
        yield file.paths[0]
        return
    with scratch_folder(cache_folder()) as scratch:
        tensors = [] if vocabulary_only else list(starmap(PendingTensor.copy_of, file.tensors.items()))
        write_gguf(scratch / "adapted.gguf", rewritable(file.fields), tensors)
        yield scratch / "adapted.gguf"
