"""Sums up an engine's comparisons, whichever reference they were made against."""

from collections.abc import Sequence

from logitproof.engines.rounding import Rounding
from logitproof.formats.thresholds import threshold
from logitproof.results.comparison import Comparison
from logitproof.results.result import worst_by_layer
from logitproof.verify.legs import LegReport, joined
from logitproof.verify.tolerances import span_profile


def summarized(seen: LegReport, noun: str, engine: str, reference: str) -> LegReport:
    """Returns `seen` with its metrics and its summary. `noun` is what was compared."""
    report, comparisons = joined(seen), seen.comparisons
    report.metrics["engine.steps"] = len(comparisons)
    if worst := max(comparisons, key=lambda each: each.share_of_limit, default=None):
        report.metrics["engine.worst_share_of_limit"] = worst.share_of_limit
        errors = ((each.tap, each.relative_error) for each in comparisons)
        report.layer_metrics["engine.step_error"] = worst_by_layer(errors)
        report.summary.append(
            f"{sum(each.within_limit for each in comparisons):,} of {len(comparisons):,} {noun} "
            f"are within tolerance; the worst, {worst.tap}, is at {worst.share_of_limit:.2g} of its limit."
        )
    report.sum_up_distances("engine", engine, reference)
    return report


def hidden_by_noise(comparisons: Sequence[Comparison], rounding: Rounding) -> tuple[str, bool]:
    """Returns the faults that rounding noise could hide, in words, and whether even a large one is among them."""
    noise, tap = max((each.noise or 0, each.tap) for each in comparisons)
    if noise > threshold("noise.too_noisy_with_quantized_cache" if rounding.has_quantized_cache else "noise.too_noisy"):
        return f"Faults at {tap}: rounding noise is too large there to detect one.", True
    share = f"{100 * noise * span_profile().typical_limit:.2g}%"
    return f"Faults within the rounding noise, which at {tap} could hide a change of {share}.", False


def doubts(comparisons: list[Comparison], rounding: Rounding) -> LegReport:
    """Reports what the taps that passed still leave open."""
    report = LegReport()
    if doubtful := [each for each in comparisons if each.doubtful]:
        report.inconclusive(
            f"Why {len(doubtful)} steps, from {doubtful[0].tap} on, stray from the engine's known rounding. "
            "Other 8-bit kernels could do that, and so could a small fault."
        )
    if left_out := sum(each.left_out for each in comparisons if each.within_limit):
        report.metrics["engine.tokens_left_out"] = left_out
        report.skip(
            f"{left_out} tokens, counted at each tap, for which rounding may have changed the choice of a router "
            "or an indexer. A `routing` or `selection` tap would settle them.",
            needed=any(each.unsure for each in comparisons),
        )
    if spans := [each for each in comparisons if each.noise is not None and each.within_limit]:
        note, hides_large_faults = hidden_by_noise(spans, rounding)
        report.skip(note, needed=hides_large_faults)
    return report
