"""Projects made by `init`, run by the real DVC."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from logitproof.formats.files import sha256_file
from logitproof.locations import CHECKOUT
from tests.tiny import LOGITPROOF

pytestmark = pytest.mark.slow


def dvc(*arguments, code=0):
    path = os.pathsep.join([str(LOGITPROOF.parent), os.environ["PATH"]])
    done = subprocess.run(
        ["dvc", *map(str, arguments)], capture_output=True, text=True, env=os.environ | {"PATH": path}
    )
    assert done.returncode == code, done.stdout + done.stderr
    stages = [line.split("'")[1] for line in done.stdout.splitlines() if line.startswith("Running stage")]
    # That stage always runs, and only writes the code's hashes.
    return [stage for stage in stages if stage != "code"]


def run_of(stage):
    return json.loads(Path(f"results/checks/{stage}.json").read_text())["run_id"]


def snapshot(folder):
    return {path: (sha256_file(path), path.stat().st_mode, path.stat().st_nlink) for path in folder.iterdir()}


def test_a_users_models_run_are_pushed_and_pulled_and_stay_untouched(
    cli, report, fresh, tmp_path, monkeypatch, checkpoint, converted
):
    fresh = fresh.rename(tmp_path / "é, a=${b}")
    monkeypatch.setenv("LOGITPROOF_HOME", str(fresh))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    mine = shutil.copytree(checkpoint, tmp_path / "My Model, v=${1}")
    before = snapshot(mine)
    made = report("init", fresh, "--model", mine, "--model", converted("q4_0"), "--source", mine)
    assert (made["models"], made["files"]) == (["my-model-v-1"], ["q4_0"])
    Path("params.yaml").write_text(
        Path("params.yaml").read_text().replace("like: []", "like: [q5_0]").replace("chunks: 32", "chunks: 2")
    )
    assert len(dvc("repro")) == 8
    assert Path("results/report.txt").read_text().count("pass ") == 3
    rows = Path("results/cards/my-model-v-1.md").read_text().splitlines()[2:4]
    assert [row.split()[1] for row in rows] == ["like-q5_0.gguf", "q8_0.gguf"]
    assert dvc("repro") == []

    dvc("remote", "add", "--default", "shelf", tmp_path / "remote")
    dvc("push")
    gguf = Path("data/models/my-model-v-1/q8_0.gguf")
    digest = sha256_file(gguf)
    gguf.unlink()
    shutil.rmtree(tmp_path / "data/logitproof/dvc")
    dvc("pull")
    assert (sha256_file(gguf), snapshot(mine)) == (digest, before)
    assert "already has dvc.yaml" in cli("init", fresh).stderr
    assert "already has dvc.yaml" in cli("init", fresh / "absent" / "..").stderr


@pytest.fixture
def wrong_head(tmp_path, monkeypatch):
    """Makes every logitproof that starts from now on sweep through the embedding, until its `undo`."""
    code = shutil.copytree(CHECKOUT / "src", tmp_path / "bug" / "src")
    for name in ("conf", "data", ".logitproof", "constraints.txt", "pyproject.toml"):
        (code.parent / name).symlink_to(CHECKOUT / name)
    engine = code / "logitproof" / "ablation" / "sweep" / "engine.py"
    engine.write_text(engine.read_text().replace('weights.matrix("logits"', 'weights.matrix("embed"'))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(code))
        yield patch


def test_the_untied_head_story(report, fresh, converted, wrong_head):
    report("init", fresh, "--model", converted())
    Path("params.yaml").write_text(Path("params.yaml").read_text().replace("components: layer", "components: head"))
    dvc("repro")
    wrong, verified = run_of("ablate-f32"), run_of("verify-f32")
    command = [LOGITPROOF, "fleet", converted(), "--no-stores", "--components", "head", "--json"]
    published = json.loads(subprocess.check_output(command))["run_id"]

    record = report("invalidate", "--property", "untied_head", "--check", "ablate", "--reason", "wrong output matrix")
    assert {run["run_id"]: run["derived_from"] for run in record["invalidated"]} == {wrong: None, published: wrong}
    assert subprocess.run([LOGITPROOF, "gate", "results/checks", "report"], capture_output=True).returncode == 1

    wrong_head.undo()
    # The mend is in the sweep, which `verify` may not import, so the gate still accepts the verification.
    assert dvc("repro") == ["ablate@f32", "gate"]
    assert run_of("verify-f32") == verified
    linked = report("invalidate", wrong, "--replacement", run_of("ablate-f32"))
    assert sorted(row["rank_after"] for row in linked["ranks"]) == list(range(1, 9))
    assert not any(row["value_held"] for row in linked["ranks"])
    assert not all(row["rank_held"] for row in linked["ranks"])
    held = {each["name"]: each["held"] for each in linked["values"]}
    assert (held["model content"], held["code"]) == (True, False)
    assert report("diff", wrong, run_of("ablate-f32"))["ranks"] == linked["ranks"]

    report("invalidate", run_of("verify-f32"), "--reason", "doubt")
    assert dvc("repro") == ["verify_file@f32", "gate"]


def test_an_upgrade_reruns_only_the_stages_whose_code_it_changed(report, fresh, checkpoint, wrong_head, tmp_path):
    report("init", fresh, "--model", checkpoint)
    Path("params.yaml").write_text(Path("params.yaml").read_text().replace('swept: ["source"]', "swept: []"))
    Path("params.yaml").write_text(Path("params.yaml").read_text().replace('measured: ["source"]', "measured: []"))
    stages = dvc("repro")
    assert stages == ["convert@source-q8_0", "verify@source-q8_0", "gate"]
    for names, expected in ((["report/html.py", "steering/steer.py"], []), (["graph/numpy_ops.py"], stages)):
        for name in names:
            with (tmp_path / "bug" / "src" / "logitproof" / name).open("a") as file:
                file.write("# A comment.\n")
        assert dvc("repro") == expected
