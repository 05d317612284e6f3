"""The `planted_faults` check: its cases, their outcomes, and the confusion table."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import asdict
from functools import partial

from logitproof.contract.planting.cases import Case, family_cases, general_path_cases
from logitproof.contract.workers import worker_pool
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
    families = _families(wanted)
    return scored(_cases(partial(family_cases, seed=seed), families), every_cause=len(families) == len(MODEL_TYPES))


def planted_on_general_path(wanted: list[str] | None, seed: int, sample: int | None) -> CheckResult:
    """Plants faults in files alone, and verifies them as if their families had no built-in steps."""
    return scored_on_general_path(_cases(partial(general_path_cases, seed=seed, sample=sample), _families(wanted)))


def _families(wanted: list[str] | None) -> list[str]:
    families = list(dict.fromkeys(MODEL_TYPES if wanted == ["all"] else wanted or MODEL_TYPES))
    if strangers := set(families) - set(MODEL_TYPES):
        raise InputError(f"unknown family {min(strangers)!r}; choose among {', '.join(MODEL_TYPES)}")
    return families


def _cases(of_family: Callable[[str], list[Case]], families: list[str]) -> list[Case]:
    cases: list[Case] = []
    with worker_pool(len(families)) as pool, progress_bar("Planting faults", len(families)) as advance:
        for found in pool.map(of_family, families):
            cases += found
            advance(1)
    return cases


def scored_on_general_path(cases: list[Case]) -> CheckResult:
    """Scores each weight type apart. A fault is found if it gets any finding, and named as on the native path."""
    faults: dict[str, Counter[str]] = defaultdict(Counter)
    controls: dict[str, Counter[str]] = defaultdict(Counter)
    notes = []
    for case in cases:
        for cause in case.planted or (_NO_FAULT,):
            outcome = _outcome(case, cause)
            (faults if case.planted else controls)[case.type][outcome] += 1
            if outcome not in ("named", "quiet", "unobservable"):
                notes.append(_problem(outcome, case))
    passed, metrics, rates = True, dict[str, float](), []
    for type_name in sorted({*faults, *controls}):
        own, quiet = faults[type_name], controls[type_name]["quiet"]
        found_rate = (_observable(own) - own["missed"] - own["inconclusive"]) / max(_observable(own), 1)
        passed &= quiet == controls[type_name].total()
        passed &= found_rate >= threshold("contract.least_found_on_general_path")
        passed &= _named_rate(own) >= threshold("contract.least_named_on_general_path")
        figures = {"found_rate": found_rate, **_metrics(own, controls[type_name])}
        metrics |= {f"{type_name}.{key}": value for key, value in figures.items()}
        rates.append(f"As {type_name}, {found_rate:.1%} were found; {_in_words(own, controls[type_name])}.")
    all_faults, all_controls = (sum(each.values(), Counter[str]()) for each in (faults, controls))
    return CheckResult(
        headline=f"planted_faults: {'pass' if passed else 'fail'}; {_in_words(all_faults, all_controls)}",
        verdict="pass" if passed else "fail",
        table=[("type", *_OUTCOMES), *((x, *(str(faults[x][each]) for each in _OUTCOMES)) for x in sorted(faults))],
        summary=[*notes, *rates],
        metrics=_metrics(all_faults, all_controls) | metrics,
        attachments={"cases": [asdict(case) for case in cases]},
    )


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
                problems.append(_problem(outcome, case))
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


def _problem(outcome: str, case: Case) -> str:
    place = f"{case.planter or _NO_FAULT} on {case.family} as {case.type}, by {case.seen_by}"
    place += "" if case.precision == _EXACT else f" in {case.precision}"
    return f"{outcome}: {place}: {case.found or case.verdict}"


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
