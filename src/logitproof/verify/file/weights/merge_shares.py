"""Measures how much of an adapter's update a file holds, even where the update is smaller than the rounding.

Rounding has no direction. So the file's difference from the base, projected on the update, gives that share.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import gguf
import numpy as np

from logitproof.engines.cores import side_by_side
from logitproof.formats.decoding import decode
from logitproof.formats.merged_tensors import is_merged
from logitproof.formats.stored import FLOAT_TYPES, StoredTensor
from logitproof.formats.thresholds import threshold
from logitproof.graph.taps import role_of
from logitproof.results.findings import Differences, FileFault
from logitproof.verify.file.weights.merge_rounding import base_rows
from logitproof.verify.file.weights.rounding import WeightMatch, WeightPair
from logitproof.verify.tolerances import weight_profile

_READ_ELEMENTS = 2**18
_REMEDIES = {
    "wrong_model": "Merge the adapter before converting, as `logitproof convert ADAPTER` does, or give the base as the "
    "source if the file is meant to hold it.",
    "tensor_scaled": "Merge again at the adapter's own scale, as `logitproof convert ADAPTER` does. "
    "Check lora_alpha, use_rslora and the patterns in the program that merged it.",
}


@dataclass(frozen=True)
class _Share:
    """Says how many times one weight holds its update, or several do on average."""

    names: tuple[str, ...]
    value: float
    honest: tuple[float, ...]
    """These follow from a right merge in float32, bfloat16 and float16. 16 bits lose the smallest updates."""
    chance: float
    """This is the standard error that rounding causes."""
    bias: float
    """A quantizer that clips may shift the value by this much, however many weights there are."""

    @property
    def tolerance(self) -> float:
        return threshold("weights.gain_sigmas") * self.chance + self.bias

    @property
    def is_off(self) -> bool:
        return all(abs(self.value - each) > self.tolerance for each in self.honest)

    @property
    def is_telling(self) -> bool:
        """Says whether half of the update would have given another value."""
        return self.tolerance < self.value / 2

    def agrees_with(self, other: "_Share") -> bool:
        lost = abs(other.value) * (np.ptp(self.honest) + np.ptp(other.honest))
        return bool(abs(self.value - other.value) <= self.tolerance + other.tolerance + lost)


@dataclass
class MergeCheck:
    causes: dict[str, tuple[str, str]] = field(default_factory=dict)
    """These are the cause and the evidence for each weight that holds another share than it should."""
    plain: dict[str, tuple[float, float]] = field(default_factory=dict)
    """This gives each merged weight's relative error and gain, with no allowance for a merge's rounding."""
    notes: Differences = field(default_factory=Differences)

    def judged(self, name: str, match: WeightMatch) -> WeightMatch:
        """Returns the ordinary comparison of a weight, with what the projection showed."""
        if name not in self.plain:
            return match
        (error, gain), passes = self.plain[name], match.comparison.within_limit and name not in self.causes
        comparison = replace(match.comparison, relative_error=error, within_limit=passes)
        return replace(match, comparison=comparison, gain=gain)

    def with_remedy(self, fault: FileFault) -> FileFault:
        if not any(evidence in fault.finding.detail for _, evidence in self.causes.values()):
            return fault
        return replace(fault, finding=replace(fault.finding, remedy=_REMEDIES[fault.finding.cause]))


def check_merge(pairs: Sequence[WeightPair]) -> MergeCheck:
    check, merged = MergeCheck(), [pair for pair in pairs if is_merged(pair.source.stored)]
    if not merged:
        return check
    with side_by_side() as pool:
        measured = list(pool.map(_measure, merged))
    check.plain = {pair.name: x for pair, (_, x) in zip(merged, measured, strict=True) if np.isfinite(x).all()}
    shares = [share for share, _ in measured if share]
    # A few weights that show their share clearly must not outvote many that show it only together.
    clear = [each for each in shares if each.tolerance < threshold("merge.clear_tolerance")]
    faint = [each for each in shares if each.tolerance >= threshold("merge.clear_tolerance")]
    groups = [group for part in (clear, faint) if part for group in _groups(part, _KINDS)]
    for group in (each for each in groups if each.is_off):
        check.causes |= dict.fromkeys(group.names, _cause(group, [each for each in groups if each.is_off]))
    sound = [each for each in groups if not each.is_off]
    if unseen := sum(len(each.names) for each in sound if not each.is_telling):
        note = f"Whether the adapter is merged into {unseen} tensors: its update is too small to show in the file."
        check.notes.skip(note, needed=unseen > len(shares) / 2)
    if seen := [each for each in sound if each.is_telling]:
        whole = _pooled(seen)
        check.notes.summary.append(f"{len(whole.names)} tensors hold {_in_words(whole)}.")
    return check


def _cause(group: _Share, wrong: Sequence[_Share]) -> tuple[str, str]:
    # A faint weight cannot tell none from half, so it goes with the others where it may.
    group = whole if group.agrees_with(whole := _pooled(wrong)) else group
    if abs(group.value) <= group.tolerance:
        return "wrong_model", f"The adapter was not merged: the file holds {_in_words(group)}."
    return "tensor_scaled", f"The adapter was merged at another scale: the file holds {_in_words(group)}."


def _in_words(share: _Share) -> str:
    return f"{round(share.value, 2) + 0:.2f} times the adapter's update, give or take {share.tolerance:.2f}"


_KINDS: tuple[Callable[[str], str], ...] = (role_of, str)


def _groups(shares: Sequence[_Share], kinds: Sequence[Callable[[str], str]]) -> Iterator[_Share]:
    """Pools the weights if all tell one story, and otherwise splits them by role, and then one by one."""
    whole, parts = _pooled(shares), [_pooled(each) for kind in kinds for each in _split(shares, kind)]
    if all(each.agrees_with(whole) if whole.is_off else not each.is_off for each in parts):
        yield whole
    else:
        for part in _split(shares, kinds[0]):
            yield from _groups(part, kinds[1:])


def _split(shares: Sequence[_Share], kind: Callable[[str], str]) -> list[list[_Share]]:
    by_kind = defaultdict(list)
    for each in shares:
        by_kind[kind(each.names[0])].append(each)
    return list(by_kind.values())


def _pooled(shares: Sequence[_Share]) -> _Share:
    weights = np.array([each.tolerance**-2 for each in shares])
    weights /= weights.sum()
    value, bias, *honest = (weights @ np.array([(x.value, x.bias, *x.honest) for x in shares])).tolist()
    chance = math.hypot(*(weights * [each.chance for each in shares]))
    return _Share(tuple(name for each in shares for name in each.names), value, tuple(honest), chance, bias)


@np.errstate(all="ignore")
def _measure(pair: WeightPair) -> tuple[_Share | None, tuple[float, float]]:
    """Returns the share, and the relative error and the gain. With no update or another fault, there is no share."""
    products, squares, lost = np.zeros((3, 3)), np.zeros((3, 3)), np.zeros(2)
    for rows in pair.stored.slabs(_READ_ELEMENTS):
        merged = pair.source.rows(rows)
        update = (merged - base_rows(pair.source, rows)).ravel()
        parts = np.array([merged.ravel(), update, (pair.stored.rows(rows) - merged).ravel()], np.float64)
        products += parts @ parts.T
        parts *= update
        squares += parts @ parts.T
        in_bfloat16 = decode(gguf.quantize(merged, gguf.GGMLQuantizationType.BF16), "BF16")
        lost += [(each - merged).ravel() @ update for each in (in_bfloat16, merged.astype(np.float16))]
    (size, _, _), (_, energy, _), (_, _, error) = products
    plain = (relative_error := float(np.sqrt(error / size))), float(1 + products[0, 2] / size)
    if not (energy and size and np.isfinite(products).all()):
        return None, plain
    # Some quantizers shrink all weights a little, which must not count against an update that resembles them.
    inverse = (
        np.linalg.pinv(products[:2, :2] / (lengths := np.sqrt(np.outer([size, energy], [size, energy])))) / lengths
    )
    shrunk, excess = inverse @ products[:2, 2]
    to_rest = np.array([-shrunk, -excess, 1])
    rest = max(to_rest @ products @ to_rest, 0)
    if math.sqrt(rest / size) + abs(shrunk) > _most_noise(pair) + threshold("merge.least_bias") * relative_error:
        return None, plain
    variance = max(to_rest @ squares @ to_rest / energy, rest / pair.stored.size) * inverse[1, 1]
    honest = (1.0, *np.nan_to_num(1 + lost / energy, nan=1, posinf=1, neginf=1).tolist())
    bias = threshold("merge.least_bias") + threshold("merge.bias_per_noise") * math.sqrt(rest / size)
    bias += _bias_of_ties(pair.stored.stored, kept=honest[1])
    return _Share((pair.name,), float(1 + excess / (1 + shrunk)), honest, math.sqrt(variance), bias), plain


def _bias_of_ties(stored: StoredTensor, kept: float) -> float:
    """Returns how far ties can raise the share, given the share that rounding to bfloat16 has `kept`.

    A bfloat16 base has weights that lie exactly between two levels. The faintest update tips each of them its own way.
    """
    if stored.rounded_as in FLOAT_TYPES:
        return 0
    # Where scales are powers of two, every boundary between levels is a bfloat16 number.
    tied = 1 if stored.rounded_as.startswith("MXFP") else threshold("merge.tied_boundaries")
    return tied * (1 / min(max(kept, threshold("merge.least_bias")), 1) - 1)


def _most_noise(pair: WeightPair) -> float:
    """Returns the largest relative error that rounding the merge and then the file could cause."""
    stored = pair.stored.stored
    own = threshold("merge.most_noise") if stored.is_packed else weight_profile(stored.rounded_as, True)[1].row_limit
    return min(own + weight_profile("BF16", False)[1].row_limit, threshold("merge.most_noise"))
