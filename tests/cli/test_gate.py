import json
import shutil
import subprocess

import pytest
import yaml

from logitproof.cli.gate import gate, promised_receipts
from logitproof.cli.outcome import log_job
from logitproof.contract.report import CHECKS
from logitproof.errors import InputError
from logitproof.evidence.database import open_store
from logitproof.evidence.jobs import Job
from logitproof.locations import CHECKOUT
from logitproof.results.result import CheckResult


def receipt(folder, check, verdict="pass"):
    run_id = log_job(Job(check, "test", {"check.name": check}), lambda: CheckResult(check, verdict)).run_id
    (folder / f"{check}.json").write_text(json.dumps({"run_id": run_id, "verdict": "pass"}))
    return folder / f"{check}.json", run_id


@pytest.fixture(scope="module")
def thirteen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("receipts")
    return [receipt(folder, check)[0] for check in CHECKS[:-1]]


def test_fourteen_passes_open_the_gate_unless_another_check_failed(tmp_path, thirteen, capsys):
    receipts = [*thirteen, receipt(tmp_path, CHECKS[-1])[0]]
    assert gate([*receipts, receipt(tmp_path, "verify", "fail")[0]], tmp_path / "report") == 1
    assert gate([*receipts, tmp_path / "absent.json"], tmp_path / "report") == 1
    assert not (tmp_path / "report").exists()
    assert gate([*receipts, receipt(tmp_path, "verify")[0]], tmp_path / "report") == 0
    assert capsys.readouterr().out.endswith("contract: 14 of 14 checks pass\n")
    assert (tmp_path / "report").read_text().count("pass ") == 15


@pytest.mark.slow
@pytest.mark.parametrize(
    ("verdict", "afterwards", "standing"),
    [
        ("fail", None, "fail"),
        ("inconclusive", None, "inconclusive"),
        ("pass", lambda client, run: client.set_tag(run, "invalidated", "wrong head"), "invalidated"),
        ("pass", lambda client, run: client.delete_run(run), "invalidated"),
        ("pass", lambda client, run: client.set_terminated(run, "KILLED"), "unfinished"),
        ("pass", lambda client, run: client.set_tag(run, "code_sha256", "other code"), "outdated"),
    ],
)
def test_the_store_decides_whatever_a_receipt_says(tmp_path, home, thirteen, capsys, verdict, afterwards, standing):
    last, run_id = receipt(tmp_path, CHECKS[-1], verdict)
    if afterwards:
        afterwards(open_store(home), run_id)
    assert gate([*thirteen, last], tmp_path / "report") == 1
    lines = capsys.readouterr().out.splitlines()
    assert (lines[-3].split()[:2], lines[-1]) == ([standing, CHECKS[-1]], "contract: 13 of 14 checks pass")


@pytest.mark.slow
def test_a_run_withdrawn_after_a_pass_takes_the_report_away(tmp_path, home, thirteen):
    last, run_id = receipt(tmp_path, CHECKS[-1])
    assert gate([*thirteen, last], tmp_path / "report") == 0
    open_store(home).set_tag(run_id, "invalidated", "wrong head")
    assert gate([*thirteen, last], tmp_path / "report") == 1
    assert not (tmp_path / "report").exists()


def test_the_report_does_not_take_the_place_of_a_receipt(tmp_path):
    (tmp_path / "verify.json").write_text("{}")
    with pytest.raises(InputError, match="will not be overwritten"):
        gate([tmp_path / "verify.json"], tmp_path / "absent" / ".." / "verify.json")


def test_one_check_twice_does_not_make_fourteen(tmp_path, thirteen):
    assert gate([*thirteen, thirteen[0]], tmp_path / "report") == 1


def test_the_gate_expects_what_the_pipeline_promises_and_not_what_lies_around(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    subprocess.run(["git", "init", "-q"], check=True)
    (tmp_path / ".dvc").mkdir()
    for name in ("dvc.yaml", ".dvc/config"):
        shutil.copy(CHECKOUT / name, tmp_path / name)
    own = {"models": ["m"], "types": ["f32", "q4_0"], "parity_backends": ["torch"]}
    (tmp_path / "params.yaml").write_text(json.dumps(yaml.safe_load((CHECKOUT / "params.yaml").read_text()) | own))
    folder = tmp_path / "results" / "checks"
    folder.mkdir(parents=True)
    (folder / "stale.json").touch()
    expected = {"parity-m-torch", "verify-m-f32", "verify-m-q4_0", "malformed_corpus", "planted_faults", *CHECKS}
    expected |= {"fetch-m", "convert-m-f32", "convert-m-q4_0", "ablate-m", "calibrate", "census"}
    expected |= {"quantize-m-q4_k_m", "quality-m"}
    assert {path.stem for path in promised_receipts(folder)} == expected
    done = cli("gate", folder, "report")
    assert (done.exit_code, "verify-m-q4_0" in done.stdout, "stale" in done.stdout) == (1, True, False)
