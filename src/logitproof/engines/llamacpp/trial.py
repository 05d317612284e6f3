"""Finds out whether llama.cpp runs a file, by having it load the file and decode one token."""

import math
import re
from pathlib import Path

from gguf import GGMLQuantizationType

from logitproof.engines.cores import usable_cores
from logitproof.engines.engine import Trial
from logitproof.engines.llamacpp.build import Build
from logitproof.engines.llamacpp.loading import load, path_to_load
from logitproof.engines.llamacpp.process import Process, start_process
from logitproof.engines.llamacpp.protocol import ContextSettings
from logitproof.engines.llamacpp.server_program import ServerEnded, running_server
from logitproof.errors import EngineError
from logitproof.formats.gguf_reader import GGUFFile

_CAPACITY = 16
# The server decodes a token to warm up. A built-in template keeps the file's own from stopping it.
_SERVER_OPTIONS = ("--ctx-size", "256", "--chat-template", "chatml")
_SERVER_COMPLAINT = re.compile(r"(?:error loading model: |gguf_init\w*: |\.(?:c|cpp|h):\d+: |what\(\): +)(.+)")


def try_in_process(file: GGUFFile, build: Build | None, loaded: Process | None = None) -> Trial:
    """Asks the user's build, or else the pinned one. `loaded` is a process of it that already holds the file."""
    name = "the build of llama.cpp that was given" if build else "llama.cpp"
    try:
        if loaded:
            _decode_one_token(loaded, file)
        else:
            with start_process(build) as process:
                load(process, file, vocabulary_only=False)
                _decode_one_token(process, file)
    except EngineError as error:
        return Trial(name, is_pinned=build is None, refusal=str(error))
    return Trial(name, is_pinned=build is None)


def try_in_server(file: GGUFFile, program: Path) -> Trial:
    name = "the llama-server on the PATH"
    try:
        with (
            path_to_load(file, vocabulary_only=False) as path,
            running_server(program, path, *_SERVER_OPTIONS, seconds=math.inf),
        ):
            return Trial(name, is_pinned=False)
    except ServerEnded as log:
        found, last_line = _SERVER_COMPLAINT.search(str(log)), str(log).strip().rpartition("\n")[2]
        return Trial(name, is_pinned=False, refusal=f"llama-server ended: {found[1] if found else last_line}")


def _decode_one_token(process: Process, file: GGUFFile) -> None:
    """Uses the cache and the attention that llama.cpp's own programs use by default."""
    settings = ContextSettings(
        capacity=_CAPACITY,
        batch=_CAPACITY,
        sequences=1,
        cache_type=int(GGMLQuantizationType.F16),
        flash_attention=-1,
        threads=usable_cores(),
        pooling=0,
    )
    process.ask("empty_context", *settings)
    # A model with an encoder and a decoder, such as T5, cannot decode before it has encoded.
    if not any(name.startswith("enc.") for name in file.tensors):
        process.decode([[0]], start=0)
