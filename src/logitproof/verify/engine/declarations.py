"""Advises that a failing trace declare its precision or its cache, but only if the whole trace then passes."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from logitproof.verify.engine.leg import EngineLeg
from logitproof.verify.legs import LegReport

# Each is in the order from the finest to the coarsest.
_FLOATS = ("float16", "bfloat16")
_CACHE_TYPES = ("f16", "bf16", "q8_0", "q4_0")

Declaration = Mapping[str, str]


def with_advice(report: LegReport, leg: EngineLeg, file: LegReport) -> LegReport:
    """Returns the engine leg's `report`, with one finding for all that undeclared rounding would explain."""
    unexplained = [each for each in report.faults if each.finding.cause == "unknown" and not each.warning]
    if not unexplained or (declared := leg.engine.declared) is None:
        return report

    def passes(declaration: Declaration) -> bool:
        if (reference := leg.reference.declaring(declaration)) is None:
            return False
        other = EngineLeg(reference, leg.boundaries, leg.probes)
        other.run(leg.engine.own_prompts, lambda _: None)
        again = other.report(file)
        return again.complete and all(each.warning for each in again.faults)

    def finest(declarations: Iterable[Declaration]) -> list[Declaration]:
        return next(([each] for each in declarations if passes(each)), [])

    floats, ggml = [{"precision": each} for each in _FLOATS], [{"precision": "ggml"}]
    caches = [] if declared.cache_type else [{"cache_type": each} for each in _CACHE_TYPES]
    both = (precision | cache for cache in caches for precision in floats + ggml)
    if not (found := finest(floats) + finest(ggml) + finest(caches) or finest(both)):
        return report
    words = " or ".join(" with ".join(f"`{key}: {value}`" for key, value in each.items()) for each in found)
    first = unexplained[0].finding
    advised = replace(
        first,
        detail=f"{first.detail} Rounding that was not declared would explain it: the whole trace passes with {words}.",
        remedy=f"If the engine does round like that, declare {words} in the trace. If not, this is a fault.",
    )
    others = [each for each in report.faults if each not in unexplained]
    return replace(report, faults=[replace(unexplained[0], finding=advised), *others])
