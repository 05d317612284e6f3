"""Turns what the legs found into a verdict and an exit code."""

from collections.abc import Collection, Sequence

from logitproof.graph.graph import Extent
from logitproof.results.findings import root_cause_first
from logitproof.results.result import EXIT_CODES, CheckResult, verdict_of
from logitproof.verify.legs import Legs, joined


def conclude(
    legs: Legs, extent: Extent, left_out: Sequence[str] = (), allow: Collection[str] = (), strict: bool = False
) -> CheckResult:
    """A leg fails if a finding blames its side, whichever leg found it. `left_out` is what was cut from the inputs."""
    both, ran, sides = joined(legs.file, legs.engine), legs.ran, {"engine": legs.engine, "file": legs.file}
    found = root_cause_first((each.finding for each in both.faults if not each.warning), extent)
    findings = [each for each in found if each.cause not in allow]
    allowed = [each for each in found if each.cause in allow]
    warnings = root_cause_first([*(each.finding for each in both.faults if each.warning), *allowed], extent)

    verdicts = {name: verdict_of([], leg.complete) if leg.judged else "not checked" for name, leg in sides.items()}
    verdict = verdict_of(findings, complete="pass" in verdicts.values() and "inconclusive" not in verdicts.values())
    verdicts |= {each.blame: "fail" for each in findings}

    exit_code, summary = EXIT_CODES[verdict], [*([f"Ran {ran.described}."] if ran else []), *both.summary]
    if causes := ", ".join(dict.fromkeys(each.cause for each in allowed)):
        summary.append(f"--allow turned the findings of these causes into warnings: {causes}.")
    if strict and warnings:
        exit_code = EXIT_CODES["fail"]
        summary.append("--strict makes the exit code 1, because there are warnings.")
    elif verdict == "inconclusive" and "inconclusive" in allow:
        exit_code = EXIT_CODES["pass"]
        summary.append("--allow inconclusive makes the exit code 0.")
    parts = [f"{name}: {each}" for name, each in verdicts.items()]
    parts += [f"not reached: {' and '.join(both.unreached)}"] * bool(both.unreached)
    return CheckResult(
        headline="; ".join(parts),
        verdict=verdict,
        findings=findings,
        warnings=warnings,
        not_checked=[*both.not_checked, *left_out],
        summary=summary,
        metrics=({"prompts": len(ran.token_ids), "tokens": ran.tokens} if ran else {}) | both.metrics,
        layer_metrics=both.layer_metrics,
        curves=both.curves,
        comparisons=both.comparisons,
        details={"legs": verdicts, "exit_code": exit_code},
        attachments={"prompts": ran.identities} if ran else {},
    )
