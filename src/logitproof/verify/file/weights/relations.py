"""Names the cause of a wrong weight, where undoing one relation to its source makes it match."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from logitproof.formats.stored import Array, ColumnView
from logitproof.formats.tensor_types import block_size
from logitproof.formats.thresholds import threshold
from logitproof.graph.taps import expert_of, role_of, tap_of
from logitproof.graph.weights import HeldWeight, Weight
from logitproof.verify.file.weights.order import count_reversals
from logitproof.verify.file.weights.rounding import WeightMatch, WeightPair, compare_weight, sampled_levels
from logitproof.verify.tolerances import weight_profile

ALL_ZEROS = "It is all zeros, and the source's is not."
UNEXPLAINED = ("unknown", "tensor_corrupt")
"""Under these causes, a tensor differs from its source in a way that no mistake of a converter explains."""

NamedCause = tuple[str, str]
"""A cause and its evidence."""

_PARTS, _ROWS_OF_A_PART, _TELLING_COLUMNS = 8, 256, 32
_PACKED_RUNS = (8, 32)
_OTHER_WEIGHTS = (
    "Throughout, its weights are not in the source's order, so it was probably made from slightly different ones, "
    "such as the base of a fine-tune."
)
# A weight has our name for its role, or the file's where the family has no native reference.
_WITH_SINKS = ("probs", "rotated_context", "attn_sinks")
_RATES, _KERNELS = ("decay", "scan", "ssm_a"), ("conv", "ssm_conv1d", "shortconv")
_HEADS_AND_EMBEDDINGS = (("logits", "embed"), ("output.weight", "token_embd.weight"))


class Partners:
    """Finds the source weight that a stored one holds instead of its own."""

    def __init__(self, source: Mapping[str, Weight]) -> None:
        self._source = source
        self._by_shape: dict[tuple[int, ...], list[str]] = defaultdict(list)
        for name, weight in source.items():
            self._by_shape[weight.shape].append(name)
        self._first_rows: dict[tuple[int, ...], Array] = {}

    def nearest(self, pair: WeightPair) -> Iterator[tuple[str, Weight]]:
        """Yields the source's weights with the nearest first row, which GGUF's permutation leaves in place."""
        shape, first = pair.stored.shape, slice(0, 1)
        if not (names := self._by_shape[shape]):
            return
        if shape not in self._first_rows:
            self._first_rows[shape] = np.concatenate([self._source[name].rows(first) for name in names])
        distances = np.linalg.norm(self._first_rows[shape] - pair.stored.rows(first), axis=1)
        for index in np.argsort(distances, kind="stable")[:2]:
            if names[index] != pair.name:
                yield names[index], self._source[names[index]]


def explain(pair: WeightPair, match: WeightMatch, partners: Partners, orders: list[Array]) -> NamedCause:
    """Returns the cause and its evidence. `orders` are the permutations that a converter applies in this file."""
    seen, role = match.comparison.difference.actual, role_of(pair.name)
    if count := seen.nan_count + seen.inf_count:
        return nonfinite(count)
    if _is_repacked(pair):
        return "block_layout", f"Each of its {seen.type} blocks holds the source's values in another order."
    if steps := _steps_off(pair):
        return (
            "block_layout",
            f"Its zero points are off by {abs(steps)}: each weight is that many levels "
            f"{'above' if steps > 0 else 'below'} the source's.",
        )
    if role.removeprefix("attn_") in ("q", "k", "qkv", "q_norm", "k_norm") and (evidence := _reordering(pair)):
        return "rope_pairing", evidence
    if found := _of_recurrent_layer(pair, role):
        return found
    if role in ("router", "ffn_gate_inp") and _reordering(pair):
        return "expert_order", "It holds the source's rows in another order of the experts."
    is_gain = len(pair.stored.shape) == 1 or role.endswith("_norm")
    if is_gain and not pair.name.endswith(".bias") and role not in _WITH_SINKS:
        for offset in (1, -1):
            if _fits(pair, offset=offset) or _fits_through_bfloat16(pair, offset):
                return (
                    "norm_offset",
                    f"It holds the norm weights that the source computes with, {'plus' if offset > 0 else 'minus'} 1.",
                )
    if abs(match.gain) > 1e-9 and _fits(pair, gain=match.gain):
        return "tensor_scaled", f"It is the source's weight times {match.gain:.7g}."
    is_addend = pair.name.endswith(".bias") or role in _WITH_SINKS
    if match.comparison.difference.cosine is None and match.gain != 1:
        return lost_cause(role) if is_addend else "zeroed", ALL_ZEROS
    if found := _exchange(pair, partners, orders):
        return found
    if _is_transposed(pair):
        return "transposed", "It is the source's matrix transposed."
    rows, beyond = pair.stored.stored.row_count, f"beyond {seen.type}'s rounding"
    most = threshold("weights.most_damaged")
    if (over := len(match.rows_over)) and (over < most * rows or 0 < match.share_of_blocks_over < most):
        place = f"{over} of {rows} rows, first row {match.comparison.position}"
        if _is_disordered_throughout(pair, match):
            return "unknown", f"It differs {beyond} in {place}. {_OTHER_WEIGHTS}"
        return "tensor_corrupt", f"It differs {beyond} in {place}."
    error = match.comparison.relative_error
    hint = " Rounding to 16 bits on the way would do that." if error <= threshold("weights.sixteen_bit_error") else ""
    return "unknown", f"It differs by {error:.3g} of its length, {beyond}.{hint}"


def lost_cause(role: str) -> str:
    """Returns the cause for a bias or a sink that the file does not have."""
    return "router" if role in ("routing", "exp_probs_b") else "tensor_missing"


def _is_disordered_throughout(pair: WeightPair, match: WeightMatch) -> bool:
    """Says whether pairs are reversed even in the rows within rounding, as after an update and not after damage."""
    sound = np.setdiff1d(np.arange(pair.stored.stored.row_count), match.rows_over)
    if not match.reversals or match.strays:
        return False
    if len(sound) < _PARTS:
        # Nearly every row has a block over the limit. A damaged block would also put its whole row over.
        return match.worst_row <= weight_profile(pair.stored.stored.type, pair.importance)[1].row_limit

    def has_reversals(rows: Array) -> bool:
        wanted, found = pair.source.rows(rows), pair.stored.rows(rows)
        return bool(
            count_reversals(wanted, found, pair.stored.stored.type, wanted.size, np.zeros(len(rows), np.float32))
        )

    disordered = sum(has_reversals(rows[:_ROWS_OF_A_PART]) for rows in np.array_split(sound, _PARTS))
    return disordered > threshold("weights.disordered_parts") * _PARTS


def _of_recurrent_layer(pair: WeightPair, role: str) -> NamedCause | None:
    source, stored = pair.source, pair.stored
    is_rate = role in _RATES and pair.name == tap_of(pair.name)
    for form, values in _undone_rates(source.rows()) if is_rate else ():
        if np.allclose(stored.rows(), values, threshold("weights.rates_relative"), threshold("weights.rates_absolute")):
            return "tensor_scaled", f"It holds {form}, and llama.cpp needs -exp(A_log)."
    in_source_order = None
    if isinstance(source.stored, ColumnView):
        in_source_order = replace(pair, source=Weight(source.stored.whole))
    elif stored.order is not None and role not in ("q", "k"):
        in_source_order = replace(pair, stored=replace(stored, order=None))
    if in_source_order and _fits(in_source_order):
        return (
            "gqa_mapping",
            "Its value heads are grouped by key head, and in a GGUF they must take the key heads in turn.",
        )
    if (
        role in _KERNELS
        and len(source.shape) == 2
        and _fits(replace(pair, source=HeldWeight(source.stored, held=source.values()[:, ::-1])))
    ):
        return "transposed", "It is the source's kernel with the tokens in reverse order."
    return None


def _undone_rates(rates: Array) -> Iterator[tuple[str, Array]]:
    with np.errstate(all="ignore"):
        logarithms = np.log(-rates)
    yield from {"A_log itself": logarithms, "-A_log": -logarithms, "exp(A_log)": -rates}.items()
    yield "-exp(-exp(A_log))", -np.exp(rates)


def nonfinite(count: int) -> NamedCause:
    return "nonfinite", f"{count} of its weights decode to NaN or infinity."


def _fits(pair: WeightPair, gain: float = 1, offset: float = 0) -> bool:
    if pair.stored.stored.is_packed and sampled_levels(pair, gain).measures()[1].size:
        return False
    comparison = compare_weight(pair, gain, offset).comparison
    # The change itself rounds in float32, which an exact type's limits leave no room for.
    rounding = threshold("weights.undoing_epsilons") * float(np.finfo(np.float32).eps)
    changed = abs(gain - 1) > rounding or offset != 0
    near = comparison.relative_error < rounding or (offset != 0 and comparison.difference.max_abs_error < rounding)
    return comparison.within_limit or (changed and near)


def _fits_through_bfloat16(pair: WeightPair, offset: float) -> bool:
    """Says whether the weight is the source's plus the offset, with the sum rounded to bfloat16."""
    wanted = pair.source.rows()
    half_step = 2.0**-8 * np.maximum(np.abs(wanted), np.abs(wanted + offset))
    return bool((np.abs(pair.stored.rows() - (wanted + offset)) <= np.minimum(half_step, 1 / 4)).all())


def _exchange(pair: WeightPair, partners: Partners, orders: list[Array]) -> NamedCause | None:
    usable = [order for order in orders if len(order) == pair.stored.shape[0]]
    for name, other in partners.nearest(pair):
        if any(_fits(replace(pair, source=other, stored=replace(pair.stored, order=each))) for each in (None, *usable)):
            if expert_of(name) is not None and tap_of(name) == tap_of(pair.name):
                return "expert_order", f"Its expert {expert_of(pair.name)} is the source's expert {expert_of(name)}."
            if (pair.name, name) in _HEADS_AND_EMBEDDINGS:
                return "output_head", "It is a copy of the embedding, but the source has an output head of its own."
            return "tensor_swapped", f"It holds the source's {name} instead of its {pair.name}."
    return None


@np.errstate(all="ignore")
def _steps_off(pair: WeightPair) -> int:
    """Returns the number of levels by which a packed matrix lies above its source throughout, or else 0."""
    if not pair.stored.stored.is_packed:
        return 0
    rows = pair.stored.read_slabs()[0]
    steps = np.nan_to_num((pair.stored.rows(rows) - pair.source.rows(rows)) / pair.stored.levels(rows).steps)
    lower, middle, upper = np.quantile(steps, [0.25, 0.5, 0.75])
    return round(float(middle)) if upper - lower < 1 and abs(middle - np.round(middle)) < 1 / 4 else 0


def _is_repacked(pair: WeightPair) -> bool:
    """Says whether each place in a stored block follows one place of the source's blocks, and not always its own."""
    sides = [next(weight.chunks()).astype(np.float64) for weight in (pair.stored, pair.source)]
    if not pair.stored.stored.is_packed:
        return _follows_other_places(sides, block_size(pair.stored.stored.type))
    # A packer's words may run along a row or down a column.
    ways = (sides, [each.T for each in sides])
    return any(_follows_other_places(way, size) for way in ways for size in _PACKED_RUNS)


def _follows_other_places(matrices: list[Array], size: int) -> bool:
    sides = [each[:, : each.shape[1] // size * size].reshape(-1, size) for each in matrices]
    if size == 1 or len(sides[0]) < 32:
        return False
    with np.errstate(all="ignore"):
        # Large blocks must not drown the others.
        blocks = [np.nan_to_num(each / np.linalg.norm(each, axis=1, keepdims=True)) for each in sides]
        stored, source = (np.nan_to_num(each / np.linalg.norm(each, axis=0)) for each in blocks)
    correlation = stored.T @ source
    order = correlation.argmax(axis=1)
    is_permutation = len(set(order.tolist())) == size and (order != np.arange(size)).any()
    return bool(is_permutation and correlation.max(axis=1).min() > threshold("weights.same_values"))


def _is_transposed(pair: WeightPair) -> bool:
    """Says whether the matrix was transposed, before or after GGUF's permutation. It may have kept its shape."""
    if len(pair.source.shape) != 2 or pair.source.shape[0] * pair.source.shape[1] > 2**28:
        return False
    values, order = pair.source.values(), pair.stored.order
    tried = [(values, pair.stored)]
    if order is not None:
        tried += [(each, replace(pair.stored, order=None)) for each in (values, values[np.argsort(order)])]
    return any(
        _fits(replace(pair, source=HeldWeight(pair.source.stored, held=each.T.reshape(each.shape)), stored=stored))
        for each, stored in tried
    )


def _reordering(pair: WeightPair) -> str | None:
    as_stored = replace(pair.stored, order=None)
    if len(pair.stored.shape) > 2:
        return None
    if pair.stored.order is not None and _fits(replace(pair, stored=as_stored)):
        return (
            "Its rows are in the source's order, but GGUF's llama architecture rotates neighbouring rows, "
            "so Q and K must be permuted."
        )
    order = nearest_rows(wanted := pair.source.values(), as_stored.values())
    # Equal rows, such as those of zeros, may stand for one another.
    distinct = len(np.unique(wanted.reshape(len(wanted), -1)[:, :_TELLING_COLUMNS], axis=0))
    if len(set(order.tolist())) >= distinct and _fits(replace(pair, stored=replace(as_stored, order=order))):
        return "It holds the source's rows in an order that pairs the wrong ones for RoPE."
    return None


def nearest_rows(original: Array, stored: Array) -> Array:
    if original.ndim == 1:
        return np.argsort(stored)[np.argsort(np.argsort(original))]
    with np.errstate(all="ignore"):
        nearest: Array = (2 * original @ stored.T - np.einsum("ij,ij->i", stored, stored)).argmax(axis=1)
    return nearest
