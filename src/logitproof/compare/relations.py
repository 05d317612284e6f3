"""Names the cause of a wrong weight, where undoing one relation to its source makes it match."""

from dataclasses import replace

import numpy as np

from logitproof.compare.weights import WeightMatch, WeightPair, compare_weight
from logitproof.formats.stored import Array
from logitproof.model.taps import role_of
from logitproof.model.weights import Weight

SIXTEEN_BIT_ERROR = 2.5e-3
"""The relative error of a tensor that went through bfloat16 is about 1.7e-3, and at worst near this."""

Explanation = tuple[str, str]
"""A cause and its evidence."""


def explain(pair: WeightPair, match: WeightMatch) -> Explanation:
    seen = match.comparison.difference.actual
    if count := seen.nan_count + seen.inf_count:
        return nonfinite(count)
    if role_of(pair.name) in ("q", "k") and (evidence := _reordering(pair)):
        return "rope_pairing", evidence
    if role_of(pair.name).endswith("norm"):
        for offset in (1, -1):
            if _fits(pair, offset=offset):
                return "norm_offset", f"It is the source's weight {offset:+d}."
    if match.gain and _fits(pair, gain=match.gain):
        return "tensor_scaled", f"It is the source's weight times {match.gain:.7g}."
    rows, beyond = pair.stored.stored.row_count, f"beyond {pair.stored.stored.type}'s rounding"
    if 0 < match.rows_over < rows / 2:
        place = f"{match.rows_over} of {rows} rows, first row {match.comparison.position}"
        return "tensor_corrupt", f"It differs {beyond} in {place}."
    error = match.comparison.relative_error
    hint = " Rounding to 16 bits on the way would do that." if error <= SIXTEEN_BIT_ERROR else ""
    return "unknown", f"It differs by {error:.3g} of its length, {beyond}.{hint}"


def nonfinite(count: int) -> Explanation:
    return "nonfinite", f"{count} of its weights decode to NaN or infinity."


def _fits(pair: WeightPair, gain: float = 1, offset: float = 0) -> bool:
    comparison = compare_weight(pair, gain, offset).comparison
    # The change itself rounds in float32, which an exact type's limits leave no room for.
    rounding = 4 * float(np.finfo(np.float32).eps)
    changed = abs(gain - 1) > rounding or offset != 0
    return comparison.within_limit or (changed and comparison.relative_error < rounding)


def _reordering(pair: WeightPair) -> str | None:
    as_stored = Weight(pair.stored.stored)
    if _fits(replace(pair, stored=as_stored)):
        return (
            "Its rows are in the source's order, but GGUF's llama architecture rotates neighbouring rows, "
            "so Q and K must be permuted. Convert again, for example with `logitproof convert`."
        )
    order = _nearest_rows(pair.source.values(), as_stored.values())
    if len(set(order.tolist())) == len(order) and _fits(replace(pair, stored=replace(as_stored, order=order))):
        return "It holds the source's rows in an order that pairs the wrong ones for RoPE. Convert again."
    return None


def _nearest_rows(original: Array, stored: Array) -> Array:
    if original.ndim == 1:
        return np.argsort(stored)[np.argsort(np.argsort(original))]
    with np.errstate(all="ignore"):
        nearest: Array = (2 * original @ stored.T - np.einsum("ij,ij->i", stored, stored)).argmax(axis=1)
    return nearest
