"""The record of one tensor held against another."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import numpy as np

from logitproof.formats.stored import Array
from logitproof.graph.taps import role_of
from logitproof.results.difference import Difference, Meter, measure, ratio

Kind = Literal["weight", "step", "span", "forward"]
"""A comparison is of a weight with its source, of one step or several on shared inputs, or of two whole passes."""


@dataclass(frozen=True)
class Comparison:
    kind: Kind
    tap: str
    prompt: str | None
    profile: str
    error: float
    limit: float
    within_limit: bool
    position: int | None
    """This is the first token, or a weight's first row, that is over the limit."""
    relative_error: float
    """This is the length of the whole error, divided by that of the expected tensor."""
    difference: Difference
    emulated_error: float | None = None
    emulated_limit: float | None = None
    noise: float | None = None
    """In a span, rounding alone causes a usual token this relative error. It is the unit of `error`."""
    left_out: int = 0
    """Tokens that were not judged, because rounding could have changed their experts."""
    unsure: bool = False
    """So much was left out that a fault could be among it."""
    gain: float | None = None
    """In an engine that rounds, the usual token's values are surely too large or too small by this share."""
    projected: bool = False
    """The tap was judged by random projections of its rows. The errors are estimates, and `difference` is of those."""
    by_position: Array | None = field(default=None, compare=False, repr=False)
    """This holds `error` for each token."""

    def as_dict(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "by_position"} | {
            "difference": asdict(self.difference)
        }

    @property
    def doubtful(self) -> bool:
        """Says whether the error is one that rounding could cause, but more than this engine's rounding does."""
        return self.within_limit and (self.emulated_error or 0) > (self.emulated_limit or 0)

    @property
    def share_of_limit(self) -> float:
        return share(self.error, self.limit)


def share(error: float, limit: float) -> float:
    return float(ratio(np.float64(error), np.float64(limit)))


def compare_tap(
    kind: Kind,
    tap: str,
    prompt: str,
    expected: Array,
    actual: Array,
    *,
    profile: str,
    limit: float,
    least_scale: Array | float = 0.0,
    growth: Array | float = 1.0,
    brief: bool = False,
) -> Comparison:
    """Judges each row by its error over its length, or over `least_scale` where that is larger."""
    meter = measure(expected, actual, masks=role_of(tap) == "scores", brief=brief)
    rows = expected.shape[:-1]
    errors = ratio(meter.row_errors.reshape(rows), np.maximum(meter.row_norms.reshape(rows), least_scale) * growth)
    by_token = errors.max(axis=0) if expected.ndim == 3 else errors
    return compare_rows(kind, tap, prompt, meter, (expected.dtype.name, actual.dtype.name), by_token, profile, limit)


@np.errstate(over="ignore")
def compare_rows(
    kind: Kind, tap: str, prompt: str, meter: Meter, types: tuple[str, str], by_token: Array, profile: str, limit: float
) -> Comparison:
    over = np.flatnonzero(by_token > limit)
    return Comparison(
        kind=kind,
        tap=tap,
        prompt=prompt,
        profile=profile,
        error=float(by_token.max()),
        limit=limit,
        within_limit=over.size == 0,
        position=int(over[0]) if over.size else None,
        relative_error=meter.relative_error,
        difference=meter.difference(*types),
        by_position=by_token.astype(np.float32),
    )
