"""Shows a trace's tensors as values, whatever their names."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from logitproof.engines.any_family.values import ShownValues, token_axis, token_rows
from logitproof.engines.rounding import Precision, Rounding, coarsest, finest
from logitproof.formats.stored import Array
from logitproof.formats.traces import FLOAT_TYPES, Declarations, Entry, Trace
from logitproof.graph.graph import Extent

STORED_AS: dict[str, Precision] = {"float16": "float16", "bfloat16": "bfloat16"}


def declared_rounding(declared: Declarations, stream: Iterable[Precision]) -> Rounding:
    """An engine that stores its whole residual `stream` in 16 bits computes in them."""
    return Rounding(
        everywhere=coarsest([finest(stream), STORED_AS.get(declared.precision, "float32")]),
        like_ggml=declared.precision == "ggml",
        cache_type=declared.cache_type or ("f16" if declared.precision == "ggml" else "f32"),
    )


def trace_values(trace: Trace, extent: Extent) -> ShownValues:
    """Takes each float tensor that has a row for each token, and one that is the size of a result."""
    tokens, declared = len(trace.token_ids), trace.declared
    floats = {name: each for name, each in trace.entries.items() if each.dtype in FLOAT_TYPES.values()}
    sizes = {name: [size for size in each.shape if size != 1] for name, each in floats.items()}
    if trace.top_ids is not None:
        # The top tokens stand for whole rows.
        sizes["logits"][-1] = extent.vocab_size
    single_rows = [name for name, size in sizes.items() if size in ([extent.vocab_size], [extent.width], [])]
    axes = {name: token_axis(each.shape, tokens) for name, each in floats.items() if name not in single_rows}
    rows = _Rows(floats, {name: x for name, x in axes.items() if x is not None} | dict.fromkeys(single_rows))
    stored = {name: STORED_AS[floats[name].dtype] for name in rows if floats[name].dtype in STORED_AS}
    inner = [name for name in rows if extent.vocab_size not in sizes[name]] or list(rows)
    rounding = declared_rounding(declared, [stored.get(name, "float32") for name in inner] or ["float32"])
    with_logits = [name for name in rows if sizes[name][-1:] == [extent.vocab_size]]
    only_last = np.array([tokens - 1]) if with_logits and set(with_logits) <= set(single_rows) else None
    return ShownValues(
        values=rows,
        rounding=rounding,
        output_rows=only_last,
        top_ids=trace.top_ids,
        may_shift_logits=True,
        stored_as=stored,
    )


class _Rows(Mapping[str, Array]):
    def __init__(self, entries: Mapping[str, Entry], axes: Mapping[str, int | None]) -> None:
        """An entry without an axis of tokens is one row."""
        self._entries, self._axes = entries, axes

    def __getitem__(self, name: str) -> Array:
        axis, entry = self._axes[name], self._entries[name]
        with np.errstate(over="ignore"):
            values = entry.read().astype(np.float32, copy=False).reshape(entry.shape)
        return values.reshape(1, -1) if axis is None else token_rows(values, axis)

    def __contains__(self, name: object) -> bool:
        return name in self._axes

    def __iter__(self) -> Iterator[str]:
        return iter(self._axes)

    def __len__(self) -> int:
        return len(self._axes)
