import json

import pytest

from logitproof.cli.figures import write_figures


def test_figures_come_from_valid_runs_and_hold_nothing_of_the_machine(report, fresh, checkpoint, converted, ids_file):
    swept = report("ablate", checkpoint, "--components", "layer", "--prompts", ids_file)
    verified = report("verify", converted("q8_0"), "--source", checkpoint, "--engine", "none", "--prompts", ids_file)
    for name, result in (("ablate", swept), ("verify", verified)):
        (fresh / f"{name}.json").write_text(json.dumps({"run_id": result["run_id"]}))

    def figures():
        write_figures([fresh / f"{name}.json" for name in ("ablate", "verify", "absent")], fresh / "figures")
        return {path.stem: json.loads(path.read_text()) for path in (fresh / "figures").iterdir()}

    written = figures()
    expected = {key: swept["metrics"][key] for key in ("max_kl", "layer.mean_kl")}
    assert written["metrics"]["ablate"] == pytest.approx(expected, rel=1e-3)
    assert (written["metrics"]["verify"]["verdict"], written["metrics"]["absent"]) == ("pass", {"verdict": "missing"})
    effects = [point["effect"] for point in written["ablation_by_block"]]
    assert effects == pytest.approx(swept["layer_metrics"]["layer.kl"], rel=1e-3)
    (point,) = written["kl_against_size"]
    expected = converted("q8_0").stat().st_size / 1e6, verified["metrics"]["file.mean_kl"]
    assert (point["megabytes"], point["kl"]) == pytest.approx(expected, rel=1e-3)

    report("invalidate", verified["run_id"], "--reason", "wrong")
    assert (figures()["metrics"]["verify"], figures()["error_by_block"]) == ({"verdict": "missing"}, [])
