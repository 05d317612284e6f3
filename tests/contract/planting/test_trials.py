from dataclasses import replace

import pytest
from typer.testing import CliRunner

from logitproof.cli.commands import app
from logitproof.contract.planting import in_calls, in_conversions, in_engines, in_files, in_layers, in_tokenizers
from logitproof.contract.planting.cases import Case, general_path_cases
from logitproof.contract.planting.trials import scored, scored_on_general_path
from logitproof.locations import CHECKOUT
from logitproof.results.causes import CAUSES

NAMED = Case("llama", "f32", "all taps", "planter", {"softcap": 1}, True, "fail", [("softcap", 1)], False)
CONTROL = replace(NAMED, planted={}, verdict="pass", found=[])


def test_every_cause_is_planted_somewhere_and_documented():
    modules = (in_files, in_tokenizers, in_conversions, in_engines, in_layers, in_calls)
    # An overflow is planted apart, and only a server can run the wrong model.
    planted = {cause for module in modules for cause, _ in module.plants.values()}
    assert planted | {"overflow", "wrong_model"} == set(CAUSES)
    manual = (CHECKOUT / "docs" / "reference" / "verdicts.md").read_text()
    assert [cause for cause in CAUSES if f"`{cause}`" not in manual] == []


def test_the_families_can_be_chosen_on_the_command_line(monkeypatch):
    monkeypatch.setattr("sys.argv", ["pytest"])
    done = CliRunner().invoke(app, ["run", "check=planted_faults", "check.seed=1", "check.families=[llama,absent]"])
    assert (done.exit_code, "unknown family 'absent'" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    ("case", "problem"),
    [
        (replace(NAMED, found=[]), "missed"),
        (replace(NAMED, found=[("router", 1)]), "misnamed"),
        (replace(NAMED, found=[("softcap", 1), ("router", 1)]), "misnamed"),
        (replace(NAMED, wrongly_blamed=True), "misnamed"),
        (replace(NAMED, found=[("softcap", 0)]), "misplaced"),
        (replace(NAMED, verdict="inconclusive", found=[]), "inconclusive"),
        (replace(CONTROL, verdict="fail", found=[("router", 1)]), "false alarm"),
        (replace(CONTROL, verdict="inconclusive"), "inconclusive"),
    ],
)
def test_one_wrong_answer_fails_the_check(case, problem):
    result = scored([*[NAMED] * 99, CONTROL, case], every_cause=False)
    assert (result.verdict, [line.partition(":")[0] for line in result.summary]) == ("fail", [problem])


@pytest.mark.parametrize(("unknown", "verdict"), [(5, "pass"), (6, "fail")])
def test_one_in_twenty_may_be_unknown(unknown, verdict):
    cases = [NAMED] * (100 - unknown) + [replace(NAMED, found=[("unknown", 1)])] * unknown
    result = scored([*cases, replace(NAMED, observable=False, found=[])], every_cause=False)
    assert result.verdict == verdict
    assert result.attachments["confusion"]["softcap"] == {"softcap": 100 - unknown, "unknown": unknown, "nothing": 1}


@pytest.mark.parametrize(("open_faults", "rate", "verdict"), [(2, "80.0%", "pass"), (8, "50.0%", "fail")])
def test_inconclusive_cases_of_an_engine_that_rounds_count_and_are_shown(open_faults, rate, verdict):
    named, control = (replace(each, precision="bfloat16") for each in (NAMED, CONTROL))
    open_fault, open_control = (replace(each, verdict="inconclusive", found=[]) for each in (named, control))
    result = scored([NAMED, *[named] * 8, *[open_fault] * open_faults, *[control] * 3, open_control], every_cause=False)
    assert result.verdict == verdict
    assert result.headline.endswith("0 false alarms and 1 inconclusive in 4 controls")
    assert f"8 of {8 + open_faults} observable faults named ({rate}, {open_faults} inconclusive)" in result.summary[-1]
    counted = [result.metrics[f"bfloat16.{key}"] for key in ("named_rate", "inconclusive", "inconclusive_controls")]
    assert counted == [8 / (8 + open_faults), open_faults, 1]


@pytest.mark.parametrize(
    ("wrong", "count", "verdict"),
    [
        (replace(NAMED, found=[]), 5, "pass"),
        (replace(NAMED, found=[]), 6, "fail"),
        (replace(NAMED, found=[], verdict="inconclusive"), 6, "fail"),
        (replace(NAMED, found=[("unknown", 1)]), 20, "pass"),
        (replace(NAMED, found=[("router", 1)]), 21, "fail"),
        (replace(CONTROL, verdict="fail", found=[("router", 1)]), 1, "fail"),
        (replace(CONTROL, verdict="inconclusive"), 1, "fail"),
    ],
)
def test_on_the_general_path_each_type_must_reach_its_rates(wrong, count, verdict):
    quantized = [replace(each, type="q8_0") for each in (*[NAMED] * (100 - count), *[wrong] * count)]
    assert scored_on_general_path([*[NAMED] * 1000, CONTROL, *quantized]).verdict == verdict


@pytest.mark.slow
def test_faults_are_planted_on_the_general_path_in_both_types():
    cases = general_path_cases("llama", seed=0, sample=2)
    assert [(case.type, bool(case.planted)) for case in cases[:3]] == [("f32", False), ("q8_0", False), ("f32", True)]
    assert scored_on_general_path(cases).verdict == "pass"


@pytest.mark.slow
def test_a_harmless_difference_that_only_cached_decoding_shows_is_no_alarm():
    """As Q8_0, this model's indexer norm differs by an epsilon that stays within the limit on the plain runs."""
    controls = general_path_cases("glm_moe_dsa", seed=0, sample=0)
    assert [(case.type, case.found) for case in controls] == [("f32", []), ("q8_0", [])]
