"""The `planted_faults` check: its cases, their outcomes, and the confusion table."""

import multiprocessing
import signal
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from functools import partial

from threadpoolctl import threadpool_limits

from logitproof.contract.planting.cases import Case, family_cases
from logitproof.engines.cores import usable_cores
from logitproof.errors import InputError
from logitproof.families import MODEL_TYPES
from logitproof.formats.thresholds import threshold
from logitproof.progress import progress_bar
from logitproof.results.causes import CAUSES
from logitproof.results.result import CheckResult

_EXACT = "float32"
_OUTCOMES = ("named", "unknown", "misnamed", "misplaced", "missed", "inconclusive", "unobservable")
_ALWAYS_WRONG = ("missed", "false alarm")
# An engine's rounding can hide a fault in its first block, make two faults alike, or leave a router's choices open.
_WRONG_IF_EXACT = (*_ALWAYS_WRONG, "misnamed", "misplaced", "inconclusive")
_NO_FAULT = "no fault"
# Only a server can run another file.
_PLANTED = [cause for cause in CAUSES if cause != "wrong_model"]


def planted_faults(wanted: list[str] | None, seed: int) -> CheckResult:
    native = MODEL_TYPES
    families = list(dict.fromkeys(native if wanted == ["all"] else wanted or native))
    if strangers := set(families) - set(native):
        raise InputError(f"unknown family {min(strangers)!r}; choose among {', '.join(native)}")
    cases: list[Case] = []
    workers = min(usable_cores(), len(families))
    with (
        ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker) as pool,
        progress_bar("Planting faults", len(families)) as advance,
    ):
        for found in pool.map(partial(family_cases, seed=seed), families):
            cases += found
            advance(1)
    return scored(cases, every_cause=len(families) == len(native))


def scored(cases: list[Case], every_cause: bool) -> CheckResult:
    """Scores files and exact engines together, and each kind of engine that rounds apart."""
    by_cause: dict[str, Counter[str]] = defaultdict(Counter)
    faults: dict[str, Counter[str]] = defaultdict(Counter)
    controls: dict[str, Counter[str]] = defaultdict(Counter)
    confusion: dict[str, Counter[str]] = defaultdict(Counter)
    problems = []
    for case in cases:
        for cause in case.planted or (_NO_FAULT,):
            outcome, is_exact = _outcome(case, cause), case.precision == _EXACT
            (faults if case.planted else controls)[case.precision][outcome] += 1
            if is_exact:
                others = {found for found, _ in case.found if found == cause or found not in case.planted}
                confusion[cause].update(others or ["nothing"])
                by_cause[cause][outcome] += 1
            if outcome in (_WRONG_IF_EXACT if is_exact else _ALWAYS_WRONG):
                place = f"{case.planter or _NO_FAULT} on {case.family} as {case.type}, by {case.seen_by}"
                place += "" if is_exact else f" in {case.precision}"
                problems.append(f"{outcome}: {place}: {case.found or case.verdict}")
    exact, all_controls = faults[_EXACT], sum(controls.values(), Counter[str]())
    rounding = sorted({*faults, *controls} - {_EXACT})
    problems += [f"never named: {cause}" for cause in _PLANTED if every_cause and not by_cause[cause]["named"]]
    for precision in rounding:
        both = faults[precision] + controls[precision]
        if both["inconclusive"] > threshold("contract.most_inconclusive") * (both.total() - both["unobservable"]):
            problems.append(f"too often inconclusive: the engine with {precision} rounding")
    passed = not problems and _named_rate(exact) >= threshold("contract.least_named")
    rows = [(cause, *(str(by_cause[cause][outcome]) for outcome in _OUTCOMES)) for cause in CAUSES if by_cause[cause]]
    metrics = {**{outcome: exact[outcome] for outcome in _OUTCOMES}, **_metrics(exact, all_controls)}
    for precision in rounding:
        metrics |= {f"{precision}.{key}": x for key, x in _metrics(faults[precision], controls[precision]).items()}
    return CheckResult(
        headline=f"planted_faults: {'pass' if passed else 'fail'}; {_in_words(exact, all_controls)}",
        verdict="pass" if passed else "fail",
        table=[("planted", *_OUTCOMES), *rows],
        summary=[*problems, *(f"With {x} rounding, {_in_words(faults[x], controls[x])}." for x in rounding)],
        metrics=metrics,
        attachments={"confusion": confusion, "cases": [asdict(case) for case in cases]},
    )


def _observable(faults: Counter[str]) -> int:
    return faults.total() - faults["unobservable"]


def _named_rate(faults: Counter[str]) -> float:
    return faults["named"] / max(_observable(faults), 1)


def _metrics(faults: Counter[str], controls: Counter[str]) -> dict[str, float]:
    return {
        "named_rate": _named_rate(faults),
        "inconclusive": faults["inconclusive"],
        "controls": controls.total(),
        "false_alarms": controls["false alarm"],
        "inconclusive_controls": controls["inconclusive"],
    }


def _in_words(faults: Counter[str], controls: Counter[str]) -> str:
    others = [f"{faults[each]} {each}" for each in _OUTCOMES if faults[each] and each not in ("named", "unobservable")]
    rate = ", ".join([f"{_named_rate(faults):.1%}", *others])
    return (
        f"{faults['named']} of {_observable(faults)} observable faults named ({rate}), "
        f"{controls['false alarm']} false alarms and {controls['inconclusive']} inconclusive "
        f"in {controls.total()} controls"
    )


def _outcome(case: Case, cause: str) -> str:
    if case.verdict == "inconclusive" and not case.found:
        return "inconclusive" if case.observable or not case.planted else "unobservable"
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
