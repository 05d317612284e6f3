"""Holds a packed weight to the levels that its own scales define.

Plain rounding puts each weight on the level nearest to the source's value. A weight on any other level is a stray.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from logitproof.formats.stored import Array, Levels
from logitproof.formats.thresholds import threshold
from logitproof.results.difference import ratio
from logitproof.verify.tolerances import packed_profile

_BLOCK = 32
_STEPS_OF_FOUR_BITS = 8
_BY_ROW = ("stray", "block", "row_gain", "row_shift", "typical")


@dataclass(frozen=True)
class Strays:
    """Counts a matrix's strays."""

    by_row: Array
    by_column: Array

    @property
    def count(self) -> int:
        return int(self.by_row.sum())


def shows_error_feedback(matrices: Collection[Strays]) -> bool:
    """Says whether the strays come from GPTQ's method, run on this very source.

    It rounds one column after another, and lets the later ones make up for the errors. So its first has no strays.
    A fine-tune spares some columns by chance, but neither always the leftmost, nor more columns than rows.
    """
    exact = [(each.by_column == 0, each.by_row == 0) for each in matrices]
    if not exact or not all(columns.any() for columns, _ in exact):
        return False
    chance = math.prod(columns.mean() for columns, _ in exact) if all(columns[0] for columns, _ in exact) else 1.0
    counts = [(columns.sum(), rows.sum()) for columns, rows in exact if len(rows) >= len(columns)]
    # One matrix with many unused rows must not outweigh the others.
    spared, rivals = sum(own for own, _ in counts), sum(min(other, 2 * own + 2) for own, other in counts)
    if spared > rivals:
        chance = min(chance, math.exp(-((spared - rivals) ** 2) / (2 * (spared + rivals))))
    return bool(chance < packed_profile().feedback_chance)


def allowed_slack(levels: Levels, wanted: Array, leeway: float) -> Array:
    """Returns how far each weight may lie beyond half a step. The source's values are uncertain by a share `leeway`."""
    profile = packed_profile()
    slack = np.float32(profile.arithmetic) * levels.sizes + np.float32(profile.underflow)
    return slack + np.float32(leeway) * np.abs(wanted) if leeway else slack


class LevelMeter:
    """Takes the rows of a packed weight and of its source in order. `optimized` allows strays of any size."""

    def __init__(self, width: int, leeway: float, *, optimized: bool) -> None:
        self._leeway, self._optimized, self._profile = leeway, optimized, packed_profile()
        self._by_row: list[Array] = []
        self._row_strays: list[Array] = []
        self._column_strays = np.zeros(width, np.int64)
        self._energy = self._noise = self._clipped = self._along = self._variance = self._shifts = 0.0
        self._reach = self._largest = 0.0

    @np.errstate(all="ignore")
    def add(self, wanted: Array, found: Array, levels: Levels) -> None:
        reach, steps = np.maximum(-levels.lowest, levels.highest), np.abs(levels.steps)
        # A weight beyond its group's levels is held to the outermost one, unless it lies very far beyond.
        most = np.float32(self._profile.most_clipped) * reach + np.float32(levels.underflow)
        clipped = np.clip(wanted - np.clip(wanted, levels.lowest, levels.highest), -most, most)
        error = found - (target := wanted - clipped)
        beyond = np.abs(error) - allowed_slack(levels, wanted, self._leeway)
        # This counts a NaN as a stray.
        strays = ~(2 * beyond <= steps)
        self._energy += _squares(wanted)
        self._noise += _squares(steps) / 12
        self._clipped += _squares(np.maximum(np.abs(clipped) - np.float32(levels.underflow), 0))
        self._along += float(np.vecdot(error, target).sum(dtype=np.float64))
        self._variance += _squares(error * target)
        # A scale means nothing in a group of zeros.
        self._reach = max(self._reach, float(np.max(reach, where=wanted != 0, initial=0)))
        self._largest = max(self._largest, float(np.abs(wanted).max()) + levels.underflow + self._profile.underflow)
        self._row_strays.append(counts := np.count_nonzero(strays, axis=1))
        if not counts.any():
            self._by_row.append(np.zeros((len(_BY_ROW), len(wanted))))
            return
        self._column_strays += np.count_nonzero(strays, axis=0)
        # Error feedback carries the errors of a row's coarse groups into its fine ones.
        unit = np.maximum(steps, np.sqrt(np.mean(np.square(steps), axis=1, keepdims=True))) * (steps != 0)
        sign, beyond = np.sign(error) * np.sign(levels.steps), np.maximum(beyond, 0)
        self._shifts += float(np.nan_to_num(ratio(np.abs(error), unit) * sign, posinf=0, neginf=0).sum())
        # With more bits, error feedback can move a weight by many steps, while damage moves it by many more.
        own_unit = np.maximum(steps, reach / _STEPS_OF_FOUR_BITS)
        far = ratio(beyond, np.maximum(unit, own_unit))
        # Error feedback can run away in a row. It then moves the weights of every group far, but in no direction.
        own_noise = np.maximum(np.quantile(_block_means(ratio(beyond, own_unit)), 0.5, axis=1, method="lower"), 1)
        measures = (
            ratio(np.maximum(beyond - steps / 2, 0), steps).max(axis=1),
            _block_means(far).max(axis=1) / own_noise,
            ratio(np.abs(np.vecdot(error, target)), np.vecdot(target, target)),
            np.abs(np.mean(ratio(beyond, unit) * sign, axis=1)) / own_noise,
            far.mean(axis=1),
        )
        self._by_row.append(np.where(counts > 0, np.nan_to_num(measures, nan=np.inf, posinf=np.inf), 0))

    @property
    def strays(self) -> Strays:
        return Strays(np.concatenate(self._row_strays), self._column_strays)

    def measures(self) -> tuple[dict[str, tuple[float, float]], Array]:
        """Returns each measure with its limit, and the numbers of the rows that are over a limit."""
        limits, strays = self._profile.limits, self.strays
        by_row = dict(zip(_BY_ROW, np.concatenate(self._by_row, axis=1), strict=True))
        typical = float(np.quantile(by_row.pop("typical"), 0.5, method="lower"))
        by_row = {key: each for key, each in by_row.items() if (key == "stray") != self._optimized}
        energy = self._energy or math.inf
        # Clipping pays only where it saves as much rounding error, and coarse levels can bias a gain by themselves.
        errors = {"clipping": (self._clipped - self._noise) / energy, "reach": self._reach / self._largest}
        # A fold's leeway could hide a small factor without any stray.
        if strays.count or self._leeway:
            chance = threshold("weights.gain_sigmas") * math.sqrt(self._variance) + self._noise / 2
            errors["gain"] = (abs(self._along) - chance) / energy
            errors["typical"] = typical
            errors["shift"] = abs(self._shifts) / len(strays.by_row) / len(strays.by_column)
        errors |= {key: float(each.max()) for key, each in by_row.items()}
        over = np.flatnonzero(np.any([each > limits[key] for key, each in by_row.items()], axis=0))
        return {key: (math.inf if math.isnan(x) else max(x, 0.0), limits[key]) for key, x in errors.items()}, over


def _block_means(values: Array) -> Array:
    return np.asarray(np.add.reduceat(values, np.arange(0, values.shape[1], _BLOCK), axis=1) / _BLOCK)


def _squares(values: Array) -> float:
    return float(np.vecdot(values, values).sum(dtype=np.float64))
