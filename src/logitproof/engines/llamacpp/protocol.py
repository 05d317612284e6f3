"""The messages between us and a process that runs llama.cpp: `worker.py` or `tap_program.cpp`.

A message is a line with its name, some whole numbers and the size of its payload, followed by that payload.
Each request is answered by any number of `data` messages, and then by `end` or `refused`.

Request         Numbers                      Payload                              Data
load            vocabulary only, repack      the path
empty_context   those of ContextSettings
decode          whether nodes are watched    four numbers for each token
logits          the rows, which were outputs                                      those rows
pooled          the sequence                                                      its vector
shift           the end, the distance                                             whether the cache can shift
tokenize        add special, parse special   the text                             the ids
gpus                                                                              the name of each

A token's numbers are its id, its position, its sequence, and whether it is an output. llama.cpp makes logits only of
the outputs, and within the last block it drops the other tokens' rows.

While nodes are watched, the process describes each tensor once with `node`, and sends `ask` before it computes one.
We answer `skip`, or `read` with the tensors that it is to send afterwards. The pinned build takes some more requests.
"""

from collections.abc import Sequence
from typing import IO, Any, NamedTuple


class Packet(NamedTuple):
    name: str
    numbers: list[int]
    payload: bytearray


class ContextSettings(NamedTuple):
    capacity: int
    """The tokens of each sequence."""
    batch: int
    """The most tokens of a sequence in one call. Each call is one batch, so that a node holds every token."""
    sequences: int
    cache_type: int
    flash_attention: int
    """0 is off, 1 is on, and -1 leaves it to llama.cpp."""
    threads: int
    pooling: int


def send(stream: IO[bytes], name: str, *numbers: int, payload: Any = b"", flush: bool = True) -> None:
    """Writes a message. The payload is bytes or a contiguous array."""
    send_parts(stream, name, [payload], numbers)
    if flush:
        stream.flush()


def send_parts(stream: IO[bytes], name: str, parts: Sequence[Any], numbers: Sequence[int] = ()) -> None:
    """Writes a message whose payload is the parts end to end, without making a copy of it."""
    words = (b"%d" % each for each in (*numbers, sum(memoryview(part).nbytes for part in parts)))
    stream.write(b"%s %s\n" % (name.encode(), b" ".join(words)))
    stream.writelines(parts)


def receive(stream: Any) -> Packet:
    """Reads a message, and raises EOFError if the other side has gone."""
    if not (line := stream.readline()).endswith(b"\n"):
        raise EOFError
    name, *numbers, size = line.split()
    if stream.readinto(payload := bytearray(int(size))) < len(payload):
        raise EOFError
    return Packet(name.decode(), [int(each) for each in numbers], payload)
