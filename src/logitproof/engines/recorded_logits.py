"""Reads a trace's predictions as its `logits`, in whichever of their forms it has them."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np

from logitproof.engines.node_names import accepted
from logitproof.errors import InputError
from logitproof.formats.stored import Array
from logitproof.formats.traces import FLOAT_TYPES, Entry, Trace


def with_logits(trace: Trace, path: Path, vocabulary: int) -> Trace:
    """Log-probabilities are logits with a constant added to each row. Rows padded with -inf are their top tokens."""
    entries, tokens = dict(trace.entries), len(trace.token_ids)
    name = "logits" if "logits" in entries else next((each for each in entries if accepted(each) == "logits"), None)
    if name is None and "top_ids" in entries and "top_logprobs" not in entries:
        raise InputError(f"{path}: top_ids needs top_logprobs beside it")
    # One number for each token is no distribution, but the engine's score of the prompt.
    if name is None and "logprobs" in entries and math.prod(entries["logprobs"].shape) > tokens:
        name = "logprobs"
        if (shape := entries[name].shape)[-1] < vocabulary:
            raise InputError(
                f"{path}: logprobs has shape {shape}, but the vocabulary has {vocabulary} tokens. "
                "Save the likeliest few as top_ids and top_logprobs"
            )
    if name is not None:
        entries["logits"] = whole = entries.pop(name)
        if not _has_whole_rows(whole, tokens, vocabulary):
            return replace(trace, entries=entries)
        values, dtype = _rows(whole), whole.dtype
        padding = np.isneginf(values).sum(axis=1)
        # A probability can underflow, but a few infinite logits are a fault.
        is_padded = padding.any() if name == "logprobs" else 2 * padding.min() >= vocabulary
        if not is_padded or padding.max() == values.shape[1]:
            return replace(trace, entries=entries)
        ids = np.broadcast_to(np.arange(values.shape[1]), values.shape)
    elif "top_logprobs" in entries:
        ids, values = _top_entries(path, entries.pop("top_ids", None), top := entries.pop("top_logprobs"), tokens)
        dtype = top.dtype
    else:
        return trace
    ids, values = _likeliest(path, ids, values, vocabulary)
    return replace(trace, entries=entries | {"logits": Entry(values.shape, dtype, lambda: values)}, top_ids=ids)


def _has_whole_rows(entry: Entry, tokens: int, vocabulary: int) -> bool:
    is_wide = entry.dtype in FLOAT_TYPES.values() and (entry.shape or (0,))[-1] >= vocabulary
    return is_wide and math.prod(entry.shape[:-1]) in (1, tokens)


def _rows(entry: Entry) -> Array:
    with np.errstate(over="ignore"):
        return entry.read().astype(np.float32, copy=False).reshape(-1, entry.shape[-1])


def _top_entries(path: Path, ids: Entry | None, values: Entry, tokens: int) -> tuple[Array, Array]:
    if ids is None:
        raise InputError(f"{path}: top_logprobs needs top_ids beside it")
    if not ids.dtype.lower().startswith(("i", "u")) or values.dtype not in FLOAT_TYPES.values():
        raise InputError(
            f"{path}: top_ids must be integers and top_logprobs floats, not {ids.dtype} and {values.dtype}"
        )
    if ids.shape != values.shape or not ids.shape or not ids.shape[-1] or math.prod(ids.shape[:-1]) not in (1, tokens):
        raise InputError(
            f"{path}: top_ids has shape {ids.shape} and top_logprobs {values.shape}, "
            f"but both need a row for each of the {tokens:,} tokens, or one for the last"
        )
    return ids.read().reshape(-1, ids.shape[-1]).astype(np.int64), _rows(values)


def _likeliest(path: Path, ids: Array, values: Array, vocabulary: int) -> tuple[Array, Array]:
    """Sorts each row from its likeliest token down, and cuts all rows to the length of the shortest."""
    counts = (values != -np.inf).sum(axis=1)
    if (count := counts.min()) < 2:
        raise InputError(
            f"{path}: row {counts.argmin()} of its predictions has fewer than two tokens. "
            "Only the differences within a row are judged, so save more of them"
        )
    # NaN sorts last, and so comes first here, where it is found.
    order = np.stack([row.argsort()[: -count - 1 : -1] for row in values])
    ids, values = np.take_along_axis(ids, order, axis=1), np.take_along_axis(values, order, axis=1)
    if (outside := ids[(ids < 0) | (ids >= vocabulary)]).size:
        raise InputError(f"{path}: it predicts token {outside[0]}, but the vocabulary has {vocabulary} tokens")
    if (repeating := np.flatnonzero((np.diff(np.sort(ids)) == 0).any(axis=1))).size:
        raise InputError(f"{path}: row {repeating[0]} of top_ids names a token twice")
    return ids, values
