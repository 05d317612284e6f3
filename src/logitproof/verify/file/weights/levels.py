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

_BLOCK = 16
_BY_ROW = ("stray", "row", "block", "length", "row_shift")


@dataclass(frozen=True)
class Strays:
    """Counts a matrix's strays."""

    by_row: Array
    by_column: Array

    @property
    def count(self) -> int:
        return int(self.by_row.sum())

    @property
    def chance_of_exact_column(self) -> float:
        """Returns how often other weights than the source's would leave a column without strays, as these do."""
        exact = self.by_column == 0
        if exact[0]:
            return float(exact.mean())
        # An update of low rank spares some columns, but then it spares some rows too.
        return min(1.0, len(exact) * (1 - float(self.by_row.min()) / len(exact)) ** len(self.by_row))


def shows_error_feedback(matrices: Collection[Strays]) -> bool:
    """Says whether the strays come from GPTQ's method, run on this very source.

    It rounds one column after another, and lets the later ones make up for the errors. So its first has no strays.
    """
    chance = math.prod(each.chance_of_exact_column for each in matrices)
    return all(each.by_column.min() == 0 for each in matrices) and chance < packed_profile().feedback_chance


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
        unit = np.maximum(steps, np.sqrt(np.mean(np.square(steps), axis=1, keepdims=True)))
        sign = np.sign(error) * np.sign(levels.steps)
        far = ratio(np.maximum(beyond, 0), unit)
        self._shifts += float(np.nan_to_num(ratio(np.abs(error), unit) * sign, posinf=0, neginf=0).sum())
        starts = np.arange(0, far.shape[1], _BLOCK)
        measures = (
            ratio(np.maximum(beyond - steps / 2, 0), steps).max(axis=1),
            np.sqrt(np.mean(np.square(far), axis=1)),
            np.sqrt(np.add.reduceat(np.square(far), starts, axis=1).max(axis=1) / _BLOCK),
            ratio(np.linalg.norm(error, axis=1), np.linalg.norm(wanted, axis=1)),
            np.abs(np.mean(far * sign, axis=1)),
        )
        self._by_row.append(np.where(counts > 0, np.nan_to_num(measures, nan=np.inf, posinf=np.inf), 0))

    @property
    def strays(self) -> Strays:
        return Strays(np.concatenate(self._row_strays), self._column_strays)

    def measures(self) -> tuple[dict[str, tuple[float, float]], Array]:
        """Returns each measure with its limit, and the numbers of the rows that are over a limit."""
        limits, strays = self._profile.limits, self.strays
        by_row = dict(zip(_BY_ROW, np.concatenate(self._by_row, axis=1), strict=True))
        by_row = {key: each for key, each in by_row.items() if (key == "stray") != self._optimized}
        energy = self._energy or math.inf
        # Clipping pays only where it saves as much rounding error, and coarse levels can bias a gain by themselves.
        errors = {"clipping": (self._clipped - self._noise) / energy, "reach": self._reach / self._largest}
        if strays.count:
            chance = threshold("weights.gain_sigmas") * math.sqrt(self._variance) + self._noise / 2
            errors["gain"] = (abs(self._along) - chance) / energy
            errors["shift"] = abs(self._shifts) / len(strays.by_row) / len(strays.by_column)
        errors |= {key: float(each.max()) for key, each in by_row.items()}
        over = np.flatnonzero(np.any([each > limits[key] for key, each in by_row.items()], axis=0))
        return {key: (math.inf if math.isnan(x) else max(x, 0.0), limits[key]) for key, x in errors.items()}, over


def _squares(values: Array) -> float:
    return float(np.vecdot(values, values).sum(dtype=np.float64))
