"""Tries a recipe on some lines of one tensor. This only chooses the recipe: every weight is judged afterwards."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from logitproof.formats.stored import Array, StoredTensor
from logitproof.formats.tensor_types import is_quantized
from logitproof.formats.thresholds import threshold
from logitproof.verify.file.weights.learned.factors import Factors
from logitproof.verify.file.weights.learned.lines import Cut, spread
from logitproof.verify.file.weights.learned.recipe import NO_LINE, Formula, SourcePool, TensorRecipe, follow
from logitproof.verify.tolerances import weight_profile

_WIDE_LINES, _NARROW_LINES, _ELEMENTS_OF_A_LINE = 192, 2**14, 512
_LEAST_VALUES_TO_FIT = 4


def line_tolerance(type_name: str) -> float:
    """Returns the relative error up to which a line of this type is the source's, whatever the quantizer was."""
    limit = weight_profile(type_name, importance=True)[1].row_limit
    return min(max(limit, threshold("learning.least_line_error")), threshold("learning.most_line_error"))


def sampled_lines(cut: Cut) -> Array:
    return spread(cut.count, _WIDE_LINES if cut.is_wide else _NARROW_LINES)


@dataclass(frozen=True)
class Fit:
    share: float
    """This share of the lines are the source's within rounding."""
    misfit: float
    """This is the relative error of a usual line."""
    holds: bool


@dataclass(frozen=True)
class LineSample:
    """Holds the same lines of the file's tensor and of what a recipe makes of the source."""

    wanted: Array
    found: Array
    type: str
    is_wide: bool
    importance: bool

    @classmethod
    def of(
        cls, recipe: TensorRecipe, pool: SourcePool, tensor: StoredTensor, lines: Array, *, importance: bool
    ) -> "LineSample":
        along = spread(recipe.cut.length, _ELEMENTS_OF_A_LINE)
        wanted = np.zeros((len(lines), len(along)))
        for link in recipe.links:
            origins = follow(link.origins, lines, link.cut.count)
            taken = origins != NO_LINE
            wanted[taken] = link.formula.apply(link.cut.read(pool[link.source], origins[taken], along))
        found = recipe.cut.read(tensor, lines, along).astype(np.float64)
        return cls(wanted, found, tensor.type, recipe.cut.is_wide, importance)

    def after(self, formula: Formula) -> "LineSample":
        wanted = formula.apply(self.wanted.astype(np.float32)).astype(np.float64)
        return LineSample(wanted, self.found, self.type, self.is_wide, self.importance)

    @np.errstate(all="ignore")
    def fit(self) -> Fit:
        lengths, errors = np.linalg.norm(self.wanted, axis=1), np.linalg.norm(self.found - self.wanted, axis=1)
        errors = np.nan_to_num(np.where((self.found == self.wanted).all(axis=1), 0, errors), nan=np.inf)
        if is_quantized(self.type) and not self.is_wide:
            lengths = np.maximum(lengths, np.sqrt(np.mean(lengths**2)))
        underflow = weight_profile(self.type, self.importance)[1].underflow * math.sqrt(self.wanted.shape[1])
        is_near = errors <= np.nan_to_num(line_tolerance(self.type) * lengths) + underflow
        # All norms' weights are near 1, so only the part that varies tells one from another.
        variation = np.linalg.norm(self.wanted - self.wanted.mean(), axis=1)
        if not self.is_wide:
            misfit = 0 if is_near.all() else np.nan_to_num(math.hypot(*errors) / np.linalg.norm(variation), nan=np.inf)
            return Fit(float(is_near.mean()), float(misfit), holds=bool(is_near.all()))
        is_scaled = np.abs(self.gains - 1) > self._least_scale + self._gain_noise
        share = float(np.mean(is_near & ((errors <= underflow) | ~is_scaled)))
        misfit = np.median(np.nan_to_num(np.where(errors == 0, 0, errors / variation), nan=np.inf))
        return Fit(share, float(misfit), share >= threshold("learning.fitting_lines") and not self.is_scaled)

    def fitted_formulas(self, factors: Factors) -> Iterator[Formula]:
        """Yields the scale and the offset that the values suggest. A few values would suggest any."""
        if min(len(np.unique(each.ravel()[:4096])) for each in (self.wanted, self.found)) < _LEAST_VALUES_TO_FIT:
            return
        if self.is_scaled and self.gain:
            yield Formula(scale=factors.exact(self.gain, self.gain_tolerance))
        with np.errstate(invalid="ignore"):
            offset = float(f"{np.median(self.found - self.wanted):.6g}")
        if not self.is_wide and abs(offset) > threshold("learning.least_scale"):
            yield Formula(offset=offset)

    @cached_property
    @np.errstate(all="ignore")
    def gains(self) -> Array:
        """Returns the factor that takes each of the source's lines closest to the file's."""
        return np.asarray((self.found * self.wanted).sum(axis=1) / (self.wanted**2).sum(axis=1))

    @cached_property
    def gain(self) -> float:
        return _finite_median(self.gains, 1.0)

    @property
    def gain_tolerance(self) -> float:
        """Returns the relative error that rounding can give to `gain`."""
        return self._gain_limit + self._usual_gain_noise / abs(self.gain) + threshold("learning.least_line_error")

    @property
    def is_scaled(self) -> bool:
        return abs(self.gain - 1) > self._least_scale + self._usual_gain_noise

    @np.errstate(all="ignore")
    def is_parallel(self) -> bool:
        """Says whether the lines would fit if each had a factor of its own."""
        wanted = np.nan_to_num(self.gains)[:, None] * self.wanted
        return self.is_wide and LineSample(wanted, self.found, self.type, self.is_wide, self.importance).fit().holds

    @np.errstate(all="ignore")
    def is_unrelated(self) -> bool:
        correlation = np.corrcoef(self.wanted.ravel(), self.found.ravel())[0, 1] if self.wanted.size > 1 else 1
        return bool(abs(correlation) < threshold("weights.same_values"))

    @property
    def _gain_limit(self) -> float:
        return weight_profile(self.type, self.importance)[1].gain_limit

    @property
    def _least_scale(self) -> float:
        # A source in 4 bits has each of its levels rounded alike everywhere, which looks like a small factor.
        has_few_levels = is_quantized(self.type) and len(np.unique(self.wanted[0, :32])) <= min(
            16, self.wanted.shape[1] / 2
        )
        return max(
            threshold("learning.least_scale_if_few_levels" if has_few_levels else "learning.least_scale"),
            self._gain_limit,
        )

    @cached_property
    @np.errstate(all="ignore")
    def _gain_noise(self) -> Array:
        rest = np.linalg.norm(self.found - self.gains[:, None] * self.wanted, axis=1)
        noise = rest / np.linalg.norm(self.wanted, axis=1) / math.sqrt(self.wanted.shape[1])
        return np.asarray(threshold("weights.gain_sigmas") * noise)

    @cached_property
    def _usual_gain_noise(self) -> float:
        return _finite_median(self._gain_noise, 0.0) / math.sqrt(len(self.wanted))


def _finite_median(values: Array, default: float) -> float:
    finite = values[np.isfinite(values)]
    return float(np.median(finite)) if finite.size else default
