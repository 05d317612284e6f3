"""Collects what one check of the contract asserts."""

from collections.abc import Callable, Mapping
from typing import Any

from logitproof.errors import InputError
from logitproof.formats.stored import Array
from logitproof.results.comparison import Comparison
from logitproof.results.result import CheckResult
from logitproof.verify.file.forward import compare_free
from logitproof.verify.tolerances import forward_profile, step_profile

Taps = Mapping[str, Array]


class Claims:
    def __init__(self) -> None:
        self.result = CheckResult()
        self._claims: list[tuple[str, bool]] = []

    def require(self, holds: object, claim: str) -> None:
        self._claims.append((claim, bool(holds)))

    def refused(self, attempt: Callable[[], Any], claim: str) -> None:
        try:
            attempt()
        except InputError:
            self.require(True, claim)
        else:
            self.require(False, claim)

    def agree(self, label: str, expected: Taps, actual: Taps, deep: bool = False) -> None:
        """Claims that every expected tap agrees. A `deep` model's error builds up, so it gets more room."""
        if missing := [tap for tap in expected if tap not in actual or actual[tap].shape != expected[tap].shape]:
            return self.require(False, f"{label}: {missing[0]} is there, in its shape")
        comparisons = compare_traces(label, expected, actual, deep)
        self.result.comparisons += comparisons
        first = first_difference(comparisons)
        return self.require(comparisons and not first, f"{label}: {first or f'{len(comparisons)} taps'} within limits")

    def finish(self, name: str) -> CheckResult:
        """Gives the verdict. A check that claimed nothing has shown nothing, and is inconclusive."""
        result, broken = self.result, [claim for claim, holds in self._claims if not holds]
        result.verdict = "fail" if broken else "inconclusive" if result.not_checked or not self._claims else "pass"
        result.headline = (
            f"{name}: {result.verdict}, {len(self._claims) - len(broken)} of {len(self._claims)} claims hold"
        )
        result.summary += [f"Does not hold: {claim}." for claim in broken]
        result.metrics |= {"claims": len(self._claims), "claims_broken": len(broken)}
        if result.comparisons:
            result.metrics["max_tap_error"] = max(each.error for each in result.comparisons)
        result.attachments["claims"] = [{"claim": claim, "holds": holds} for claim, holds in self._claims]
        return result


def compare_traces(label: str, expected: Taps, actual: Taps, deep: bool = False) -> list[Comparison]:
    profile, limit = ("forward", forward_profile().tap_limit) if deep else ("float32", step_profile("float32").limit)
    return [compare_free(tap, label, values, actual[tap], profile, limit) for tap, values in expected.items()]


def first_difference(comparisons: list[Comparison]) -> str | None:
    return next((each.tap for each in comparisons if not each.within_limit), None)
