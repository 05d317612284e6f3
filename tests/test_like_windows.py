"""Windows is not at hand, so the commands run in a Python that lacks the same modules and names."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.tiny import LOGITPROOF

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="it imitates Windows on Linux")]


@pytest.fixture
def command(tmp_path):
    path = os.pathsep.join(filter(None, [str(Path(__file__).with_name("like_windows")), os.environ.get("PYTHONPATH")]))
    switches = {"PYTHONPATH": path, "PYTHONIOENCODING": "cp1252", "PYTHONWARNDEFAULTENCODING": "1"}
    switches["PYTHONWARNINGS"] = "ignore,always::EncodingWarning"

    def run(*words, code=0):
        done = subprocess.run([LOGITPROOF, *words], cwd=tmp_path, env=os.environ | switches, capture_output=True)
        errors = done.stderr.decode()
        assert done.returncode == code, errors
        assert not [line for line in errors.splitlines() if "src/logitproof/" in line], errors
        return done.stdout.decode() + errors * bool(code)

    return run


def test_convert_verify_and_ablate_run(command, checkpoint, ids_file, tmp_path):
    (tmp_path / "模型.gguf").write_text("an older file")
    command("convert", checkpoint, "--out", "模型.gguf", "--type", "q4_k_m")
    verified = command("verify", "模型.gguf", "--source", checkpoint, "--prompts", ids_file, "--json")
    assert json.loads(verified)["legs"] == {"file": "pass", "engine": "pass"}
    swept = command("ablate", "模型.gguf", "--components", "layer", "--prompts", ids_file, "--json")
    assert all(row["kl"] > 0 for row in json.loads(swept)["components"])
    assert [path.name for path in tmp_path.iterdir()] == ["模型.gguf"]


def test_init_says_how_to_allow_links_before_it_writes_anything(command, checkpoint, tmp_path):
    refusal = command("init", "模型", "--model", checkpoint, code=2)
    assert "模型: a project links" in refusal and "turn on Developer Mode" in refusal
    assert list((tmp_path / "模型").iterdir()) == []
