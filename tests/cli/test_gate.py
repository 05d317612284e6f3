import json
import shutil
import subprocess

import pytest

from logitproof.cli.gate import gate, promised_receipts
from logitproof.locations import CHECKOUT


@pytest.mark.parametrize(("second", "code"), [("pass", 0), ("fail", 1), ("inconclusive", 1), (None, 1), ("absent", 1)])
def test_only_passes_open_the_gate(tmp_path, second, code):
    receipts = [tmp_path / "a.json", tmp_path / "b.json"]
    for path, verdict in zip(receipts, ("pass", second), strict=True):
        if verdict != "absent":
            path.write_text(json.dumps({"verdict": verdict}))
    assert gate(receipts, tmp_path / "gate.json") == code
    assert (tmp_path / "gate.json").exists() == (code == 0)


def test_no_checks_is_no_pass(tmp_path):
    assert gate([], tmp_path / "gate.json") == 1


def test_the_gate_expects_what_the_pipeline_promises_and_not_what_lies_around(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    subprocess.run(["git", "init", "-q"], check=True)
    (tmp_path / ".dvc").mkdir()
    for name in ("dvc.yaml", ".dvc/config"):
        shutil.copy(CHECKOUT / name, tmp_path / name)
    (tmp_path / "params.yaml").write_text("{models: [m], types: [f32, q4_0], engine: numpy, parity_backends: [torch]}")
    folder = tmp_path / "results" / "checks"
    folder.mkdir(parents=True)
    (folder / "stale.json").touch()
    assert [path.stem for path in promised_receipts(folder)] == ["parity-m-torch", "verify-m-f32", "verify-m-q4_0"]
