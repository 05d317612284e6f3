import json

from logitproof.cli import acceptance
from logitproof.evidence.database import open_store


def test_checks_that_did_not_run_fail_the_contract(cli, home, monkeypatch):
    monkeypatch.setattr(acceptance, "CHECKS", ("synthetic_layer_taps", "near_tie_logits"))
    done = cli("accept", "--json")
    report = json.loads(done.stdout)
    passed = [check for check in report["checks"] if check["verdict"] == "pass"]
    assert (done.exit_code, report["verdict"], len(report["checks"])) == (1, "fail", 14)
    assert [check["id"] for check in passed] == ["synthetic_layer_taps", "near_tie_logits"]
    assert open_store(home).get_run(passed[0]["run_id"]).data.params["check.name"] == "synthetic_layer_taps"


def test_a_synthetic_check_refuses_another_model(cli, checkpoint):
    for arguments in (["model=local", f"model.path='{checkpoint}'"], ["model.generated.config.rms_norm_eps=0.1"]):
        done = cli("run", "check=synthetic_layer_taps", *arguments)
        assert (done.exit_code, "as it is pinned" in done.stderr) == (2, True)
