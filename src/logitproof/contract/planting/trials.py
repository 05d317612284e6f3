"""The `planted_faults` check: its cases, their outcomes, and the confusion table."""

import multiprocessing
import signal
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from functools import partial

from threadpoolctl import threadpool_limits

from logitproof.contract.checks import PlantingSettings
from logitproof.contract.planting.cases import Case, family_cases
from logitproof.engines.cores import usable_cores
from logitproof.errors import InputError
from logitproof.families import MODEL_TYPES
from logitproof.progress import progress_bar
from logitproof.results.causes import CAUSES
from logitproof.results.result import CheckResult

_LEAST_NAMED = 0.95
_OUTCOMES = ("named", "unknown", "misnamed", "misplaced", "missed", "unobservable")
_NO_FAULT = "no fault"
# Only a server can run another file.
_PLANTED = [cause for cause in CAUSES if cause != "wrong_model"]


def planted_faults(settings: PlantingSettings) -> CheckResult:
    native = MODEL_TYPES
    families = list(dict.fromkeys(native if settings.families == ["all"] else settings.families or native))
    if strangers := set(families) - set(native):
        raise InputError(f"unknown family {min(strangers)!r}; choose among {', '.join(native)}")
    cases: list[Case] = []
    workers = min(usable_cores(), len(families))
    with (
        ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker) as pool,
        progress_bar("Planting faults", len(families)) as advance,
    ):
        for found in pool.map(partial(family_cases, seed=settings.seed), families):
            cases += found
            advance(1)
    return scored(cases, every_cause=len(families) == len(native))


def scored(cases: list[Case], every_cause: bool) -> CheckResult:
    """The named share is that of files and exact engines. Engines that round have their own, which is only reported."""
    outcomes: dict[str, Counter[str]] = defaultdict(Counter)
    narrow: dict[str, Counter[str]] = defaultdict(Counter)
    confusion: dict[str, Counter[str]] = defaultdict(Counter)
    problems, controls = [], [case for case in cases if not case.planted]
    for case in cases:
        for cause in case.planted or (_NO_FAULT,):
            others = [found for found, _ in case.found if found == cause or found not in case.planted]
            outcome, is_exact = _outcome(case, cause), case.precision == "float32"
            confusion[cause].update((set(others) or ["nothing"]) if is_exact else ())
            (outcomes[cause] if is_exact else narrow[case.precision])[outcome] += 1
            # Noise can hide a fault in its first block, or make two faults alike.
            if outcome in ("missed", "false alarm") or (is_exact and outcome in ("misnamed", "misplaced")):
                place = f"{case.planter or _NO_FAULT} on {case.family} as {case.type}, by {case.seen_by}"
                place += f" in {case.precision}" * (not is_exact)
                problems.append(f"{outcome}: {place}: {case.found or case.verdict}")
    total = sum(outcomes.values(), Counter[str]())
    observable, false_alarms = _observable(total), sum(each["false alarm"] for each in (total, *narrow.values()))
    named_rate = total["named"] / max(observable, 1)
    problems += [f"never named: {cause}" for cause in _PLANTED if every_cause and not outcomes[cause]["named"]]
    passed = not problems and named_rate >= _LEAST_NAMED
    rows = [(cause, *(str(outcomes[cause][outcome]) for outcome in _OUTCOMES)) for cause in CAUSES if outcomes[cause]]
    return CheckResult(
        headline=(
            f"planted_faults: {'pass' if passed else 'fail'}; {total['named']} of {observable} observable faults "
            f"named ({named_rate:.1%}), {false_alarms} false alarms in {len(controls)} controls"
        ),
        verdict="pass" if passed else "fail",
        table=[("planted", *_OUTCOMES), *rows],
        summary=[*problems, *(_in_words(*each) for each in sorted(narrow.items()))],
        metrics={
            "named_rate": named_rate,
            "controls": len(controls),
            "false_alarms": false_alarms,
            **{f"{name}.named_rate": each["named"] / max(_observable(each), 1) for name, each in narrow.items()},
            **{outcome: total[outcome] for outcome in _OUTCOMES},
        },
        attachments={"confusion": confusion, "cases": [asdict(case) for case in cases]},
    )


def _observable(outcomes: Counter[str]) -> int:
    return sum(outcomes[outcome] for outcome in _OUTCOMES) - outcomes["unobservable"]


def _in_words(precision: str, outcomes: Counter[str]) -> str:
    others = ", ".join(f"{outcomes[each]} {each}" for each in (*_OUTCOMES[1:], "undecided") if outcomes[each])
    named = f"With {precision} rounding, {outcomes['named']} of {_observable(outcomes)} observable faults were named"
    return f"{named}; {others}." if others else f"{named}."


def _outcome(case: Case, cause: str) -> str:
    # Rounding may leave a router's choices open, and saying so is neither an alarm nor a miss.
    if case.precision != "float32" and case.verdict == "inconclusive":
        return "undecided"
    if not case.planted:
        return "quiet" if case.verdict == "pass" and not case.found else "false alarm"
    causes = {found for found, _ in case.found}
    if case.wrongly_blamed or causes - {*case.planted, "unknown"}:
        return "misnamed"
    if cause in causes:
        first = next(layer for found, layer in case.found if found == cause)
        return "named" if first == case.planted[cause] else "misplaced"
    return "unknown" if "unknown" in causes else "missed" if case.observable else "unobservable"


def _start_worker() -> None:
    # Ctrl-C is for the parent to report.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    import torch

    torch.set_num_threads(1)
    threadpool_limits(1)
