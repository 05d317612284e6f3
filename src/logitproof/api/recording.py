"""Writes the trace of a PyTorch or MLX model."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import numpy as np

from logitproof.api.models import checked_token_ids
from logitproof.engines.any_family.values import token_rows
from logitproof.engines.module_watching import WatchedModule, watched_module
from logitproof.errors import InputError
from logitproof.formats.stored import Array
from logitproof.formats.traces import Declarations, require_trace_suffix, write_trace
from logitproof.formats.validation import validated
from logitproof.locations import user_path


def record(
    module: Any,
    token_ids: Iterable[int],
    out: str | PathLike[str],
    *,
    run: Callable[[Any], Any] | None = None,
    chunks: Sequence[int] = (),
    cache_type: str | None = None,
) -> Path:
    """Runs a PyTorch or MLX model on one prompt, and writes what enters and leaves each of its modules to `out`.

    The model is called with the ids as a tensor of one row. If it needs more, `run` takes that tensor and calls it.
    What that returns is taken for the logits: a tensor, the first of a tuple, or an attribute or key `logits`.
    With `chunks`, `run` is called for so many tokens at a time, and must keep the cache between its calls.
    `cache_type` declares a KV cache that is coarser than the activations, such as "q8_0".
    """
    watched, ids, path = watched_module(module), checked_token_ids(token_ids), user_path(fspath(out))
    require_trace_suffix(path)
    declared = {"chunks": ",".join(map(str, chunks))} if len(chunks) else {}
    declared |= {"cache_type": cache_type} if cache_type else {}
    sizes = validated(Declarations, declared, path).chunks or (len(ids),)
    if not ids:
        raise InputError("there are no token ids to record")
    if sum(sizes) != len(ids):
        raise InputError(f"the chunks add up to {sum(sizes):,} tokens, but there are {len(ids):,}")
    if len(sizes) > 1 and run is None:
        raise InputError("chunks need `run`, a function that calls the model with its cache")
    edges = pairwise(accumulate(sizes, initial=0))
    calls = [_RecordedCall(watched, run or module, ids[first:end]) for first, end in edges]
    taps, seen = {}, set[bytes]()
    for name in calls[0].values:
        rows = _joined([each.values.get(name) for each in calls], sizes)
        # One module's output is usually the next one's input.
        if rows is not None and (digest := hashlib.blake2b(rows.tobytes()).digest()) not in seen:
            taps[name] = rows
            seen.add(digest)
    if (last := calls[-1].logits) is not None:
        logits = _joined([each.logits for each in calls], sizes)
        taps["logits"] = last if logits is None else logits
    types = {each.types[name] for each in calls for name in taps.keys() & each.types.keys()}
    precision = next((each for each in ("bfloat16", "float16") if each in types), "float32")
    write_trace(path, ids, taps, precision, **declared)
    return path


class _RecordedCall:
    """Calls the model once, and keeps a copy of each float tensor that its modules take or return."""

    def __init__(self, watched: WatchedModule, run: Callable[[Any], Any], token_ids: Sequence[int]) -> None:
        self.values, self.types = dict[str, Array](), dict[str, str]()
        self._watched, self._counts = watched, Counter[str]()
        with watched.watching(self._keep):
            self._keep("logits", _logits_in(run(watched.batch_of(token_ids))))
        self.logits = self.values.pop("logits", None)

    def _keep(self, name: str, values: Any) -> None:
        self._counts[name] += 1
        call = f".call{self._counts[name]}" if self._counts[name] > 1 else ""
        for number, copied in enumerate(filter(None, map(self._watched.copy_of, _leaves(values)))):
            own = name + (f".{number}" if number else "") + call
            self.values[own], self.types[own] = copied


def _leaves(values: Any) -> Iterator[Any]:
    if isinstance(values, tuple | list) or type(values) is dict:
        for each in values.values() if isinstance(values, dict) else values:
            yield from _leaves(each)
    else:
        yield values


def _logits_in(result: Any) -> Any:
    if isinstance(result, Mapping):
        return result.get("logits")
    if hasattr(result, "logits"):
        return result.logits
    return next(_leaves(result), None)


def _joined(parts: Sequence[Array | None], sizes: Sequence[int]) -> Array | None:
    """Returns one row for each token, or None if no axis counts the tokens of every call."""
    shown = [each[0] if each.ndim > 2 and len(each) == 1 else each for each in parts if each is not None]
    if len(shown) < len(parts) or len({each.ndim for each in shown}) > 1:
        return None
    # Attention's scores have two such axes.
    if shown[0].ndim > 2 and sizes[0] > 1 and shown[0].shape[-2:] == (sizes[0], sizes[0]):
        return None
    for axis in range(shown[0].ndim - 1):
        fits = all(each.shape[axis] == size for each, size in zip(shown, sizes, strict=True))
        if fits and shown[0].size and len({each.size // each.shape[axis] for each in shown}) == 1:
            return np.concatenate([token_rows(each, axis) for each in shown])
    return None
