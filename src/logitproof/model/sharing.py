"""Lets the files of a release share work that does not depend on their weights, such as all work on their source."""

import hashlib
import pickle
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from logitproof.model.model import ModelFiles

Computed = TypeVar("Computed")

_QUANTIZER_KEYS = ("general.file_type", "general.quantization_version", "quantize.", "split.")

_shared: ContextVar[dict[Hashable, Any] | None] = ContextVar("shared", default=None)


@contextmanager
def sharing_between_files() -> Iterator[None]:
    token = _shared.set({})
    try:
        yield
    finally:
        _shared.reset(token)


def is_sharing() -> bool:
    return _shared.get() is not None


def shared(key: Hashable, compute: Callable[[], Computed]) -> Computed:
    """Computes a result once for a whole release, and outside one each time. `key` must hold all that decides it."""
    if (results := _shared.get()) is None:
        return compute()
    if key not in results:
        results[key] = compute()
    result: Computed = results[key]
    return result


def state_of(model: ModelFiles) -> Hashable:
    """Returns a key that changes if any of the model's files is edited while a release is checked."""
    stats = ((path, path.stat()) for path in model.files)
    return model.path, *((path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats)


def keys_of(model: ModelFiles) -> Hashable:
    """Returns a key for all of a GGUF's keys but those that a quantizer sets."""
    fields = model.header.fields.items()
    kept = [(key, each.type, each.sub_type, each.value) for key, each in fields if not key.startswith(_QUANTIZER_KEYS)]
    return hashlib.sha256(pickle.dumps(sorted(kept))).digest(), model.header.adaptation
