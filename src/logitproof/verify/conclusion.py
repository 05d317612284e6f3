"""Turns what the legs found into a verdict and an exit code."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from logitproof.graph.graph import Extent
from logitproof.results.findings import root_cause_first
from logitproof.results.result import EXIT_CODES, CheckResult, verdict_of
from logitproof.verify.file.weights.order import ReversedOrder, has_reversals
from logitproof.verify.legs import LegReport, Legs, joined
from logitproof.verify.settings import OPTIMIZED_ROUNDING


def conclude(
    legs: Legs, extent: Extent, left_out: Sequence[str] = (), allow: Collection[str] = (), *, strict: bool = False
) -> CheckResult:
    """Fails each leg whose side a finding blames, whichever leg found it. `left_out` was cut from the inputs."""
    notes = []
    if OPTIMIZED_ROUNDING in allow and has_reversals(legs.file):
        legs = replace(legs, file=_without_reversals(legs.file), engine=_without_reversals(legs.engine))
        notes.append(f"--allow {OPTIMIZED_ROUNDING} accepts weights that are not in the source's order.")
    both, ran, sides = joined(legs.file, legs.engine), legs.ran, {"engine": legs.engine, "file": legs.file}
    found = root_cause_first((each.finding for each in both.faults if not each.warning), extent)
    findings = [each for each in found if each.cause not in allow]
    allowed = [each for each in found if each.cause in allow]
    warnings = root_cause_first([*(each.finding for each in both.faults if each.warning), *allowed], extent)

    verdicts = {name: verdict_of([], leg.complete) if leg.judged else "not checked" for name, leg in sides.items()}
    verdict = verdict_of(findings, complete="pass" in verdicts.values() and "inconclusive" not in verdicts.values())
    verdicts |= {each.blame: "fail" for each in findings}

    exit_code = EXIT_CODES[verdict]
    if causes := ", ".join(dict.fromkeys(each.cause for each in allowed)):
        notes.append(f"--allow turned the findings of these causes into warnings: {causes}.")
    if strict and warnings:
        exit_code = EXIT_CODES["fail"]
        notes.append("--strict makes the exit code 1, because there are warnings.")
    elif verdict == "inconclusive" and "inconclusive" in allow:
        exit_code = EXIT_CODES["pass"]
        notes.append("--allow inconclusive makes the exit code 0.")
    needed = [what for leg in (legs.file, legs.engine) if leg.judged for what in leg.needed]
    parts = [f"{name}: {each}" for name, each in verdicts.items()]
    if both.unreached:
        parts.append(f"not reached: {' and '.join(both.unreached)}")
    if ran and legs.engine_title:
        parts.append(f"ran on {legs.engine_title}")
    if_any = {"pairs": both.pairs, "not_reached": both.unreached}
    return CheckResult(
        headline="; ".join(parts),
        verdict=verdict,
        findings=findings,
        warnings=warnings,
        not_checked=[*both.not_checked, *left_out],
        summary=[*([f"Ran {ran.described}."] if ran else []), *both.summary, *notes],
        overview=[*_quality(both.metrics), *notes],
        inconclusive_because=next(iter(needed + both.not_checked), None) if verdict == "inconclusive" else None,
        metrics=({"prompts": len(ran.token_ids), "tokens": ran.tokens} if ran else {}) | both.metrics,
        layer_metrics=both.layer_metrics,
        curves=both.curves,
        comparisons=both.comparisons,
        details={"legs": verdicts, "exit_code": exit_code} | {key: each for key, each in if_any.items() if each},
        attachments={"prompts": ran.identities} if ran else {},
    )


def _without_reversals(leg: LegReport) -> LegReport:
    """Returns the report in which reversed weights no longer prevent a pass. They stay among what was not checked."""
    return replace(leg, needed=[note for note in leg.needed if not isinstance(note, ReversedOrder)])


def _quality(metrics: Mapping[str, float]) -> list[str]:
    """Returns one line with the most telling figure that was measured, if there is any."""
    for side, against in (("file", "its source"), ("engine", "the reference")):
        if (kl := metrics.get(f"{side}.mean_kl")) is not None:
            same = f"the same top token at {metrics[f'{side}.same_top_rate']:.1%} of positions"
            return [f"Quality: the {side} has a mean KL of {kl:.2g} nats against {against}, and {same}."]
        if (distance := metrics.get(f"{side}.max_cosine_distance")) is not None:
            return [f"Quality: the {side}'s embeddings are within a cosine distance of {distance:.2g} of {against}."]
    return []
