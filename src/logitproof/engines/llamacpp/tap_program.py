"""Talks to `tap_program.cpp`, which runs a user's own build of llama.cpp."""

import os
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from logitproof.engines.llamacpp.build import Build
from logitproof.engines.llamacpp.node import TYPES, Item, Key, Node
from logitproof.engines.llamacpp.process import Child, Process
from logitproof.engines.llamacpp.requests import Batch, ContextSettings
from logitproof.formats.stored import Array

_REFUSALS = {"load": "could not load the file", "empty_context": "could not create a context"}


class TapProgram(Process):
    """It takes the calls of the pinned build's worker that the runner makes."""

    def __init__(self, build: Build) -> None:
        # A library's own search path may still name the folder in which it was built.
        path = os.pathsep.join(filter(None, [*map(str, build.folders), os.environ.get("LD_LIBRARY_PATH")]))
        super().__init__(Child.start([build.tap_program(), *build.folders], {"LD_LIBRARY_PATH": path}))
        self.nodes: dict[int, Node] = {}
        self._watched: set[Key] = set()

    def _answers(self, method: str, arguments: tuple[Any, ...]) -> Iterator[Any]:
        match method, arguments:
            case "load", (path, *_):
                yield from self._ask(method, path)
            case "empty_context", (ContextSettings() as each,):
                sizes = each.capacity * each.sequences, each.batch * each.sequences, each.sequences
                cache = each.cache_type, each.flash_attention, each.keeps_old_keys
                yield from self._ask(method, *sizes, *cache, each.threads, each.pooling)
            case "decode", (Batch() as batch, watched):
                yield from self._decode(batch, watched)
            case "tokenize", (text, add_special, _):
                yield from (np.frombuffer(ids, np.int32).tolist() for ids in self._ask(method, add_special, text))
            case "shift", _:
                yield from (any(can) for can in self._ask(method, *arguments))
            case _:
                yield from self._ask(method, *arguments)

    def read(self, address: int) -> bytearray:
        """Only while the program waits at a node."""
        self._write(b"%d\n" % address)
        return self._bytes(self._line()[1])

    def _decode(self, batch: Batch, watched: set[Key]) -> Iterator[Item]:
        self._watched, entries = watched, batch.entries()
        yield from self._ask("decode", bool(watched), len(entries), *(number for entry in entries for number in entry))
        self.nodes.clear()
        request, rows = (
            ("pooled", [len(batch.sequences) - 1]) if batch.rows is None else ("logits", batch.wanted_rows())
        )
        yield None, np.array([np.frombuffer(x, np.float32) for row in rows for x in self._ask(request, row)]), None

    def _ask(self, request: str, *arguments: int | bytes) -> Iterator[Any]:
        words = (b"%d %s" % (len(each), each) if isinstance(each, bytes) else b"%d" % each for each in arguments)
        self._write(b" ".join([request.encode(), *words]) + b"\n")
        while True:
            match self._line():
                case "node", description:
                    address, _, rest = description.partition(" ")
                    self.nodes[int(address)] = _DescribedNode(self, int(address), rest)
                case "ask", address:
                    self._write(b"%d\n" % bool(self._watched & self.nodes[int(address)].keys()))
                case "ready", address:
                    items = list(self.nodes[int(address)].items(self._watched))
                    self._write(b"0\n")
                    yield from items
                case "bytes", size:
                    yield self._bytes(size)
                case "refused", _:
                    raise self._refusal(_REFUSALS.get(request, f"could not {request}"))
                case _:
                    return

    def _line(self) -> tuple[str, str]:
        assert self.process.stdout
        if not (line := self.process.stdout.readline()):
            raise self._death()
        kind, _, rest = line.decode(errors="replace").removesuffix("\n").partition(" ")
        return kind, rest

    def _bytes(self, size: str) -> bytearray:
        assert self.process.stdout
        if len(content := bytearray(self.process.stdout.read(int(size)))) < int(size):
            raise self._death()
        return content


class _DescribedNode(Node):
    def __init__(self, program: TapProgram, address: int, description: str) -> None:
        *numbers, self.operation, label = description.split(" ", 10)
        # A tensor that was copied to another device is named DEVICE#NAME#COPY.
        self.label = re.sub(r"^\w+#(.*)#\d+$", r"\1", label)
        first, second, self._type, self._is_contiguous, self._parameter, *self._extents = map(int, numbers)
        self._program, self._address, self._sources = program, address, (first, second)

    def inputs(self) -> list[Node]:
        return [self._program.nodes[address] for address in self._sources if address in self._program.nodes]

    def values(self) -> Array | None:
        if self._type not in TYPES or not self._is_contiguous:
            return None
        return np.frombuffer(self._program.read(self._address), TYPES[self._type]).reshape(self._extents[::-1])

    def scale(self) -> float:
        return float(np.int32(self._parameter).view(np.float32))


def gpus_of(build: Build) -> list[str]:
    """The names of those that the build finds here."""
    names: list[bytes] = []
    with TapProgram(build) as program:
        program.call("gpus", on_item=names.append)
    return [name.decode(errors="replace") for name in names]
