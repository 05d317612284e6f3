"""Projects made by `init`, run by the real DVC."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from logitproof.evidence.store import Store
from logitproof.formats.files import sha256_file
from logitproof.formats.gguf_reader import read_gguf
from logitproof.locations import CHECKOUT
from tests.tiny import LOGITPROOF, write_jsonl

pytestmark = pytest.mark.slow


def dvc_output(*arguments):
    path = os.pathsep.join([str(LOGITPROOF.parent), os.environ["PATH"]])
    done = subprocess.run(
        ["dvc", *map(str, arguments)], capture_output=True, text=True, env=os.environ | {"PATH": path}
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def dvc(*arguments):
    stages = [line.split("'")[1] for line in dvc_output(*arguments).splitlines() if line.startswith("Running stage")]
    # These always run, and only write the code's hashes and the links.
    return [stage for stage in stages if stage != "code" and not stage.startswith("link@")]


def set_params(**values):
    Path("params.yaml").write_text(yaml.safe_dump(yaml.safe_load(Path("params.yaml").read_text()) | values))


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
    set_params(like=["q5_0"], chunks=2)
    assert len(dvc("repro")) == 9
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


def test_commits_and_experiments_are_compared_and_keep_their_runs(report, fresh, monkeypatch, checkpoint, converted):
    monkeypatch.delenv("LOGITPROOF_HOME")
    mine = shutil.copytree(checkpoint, fresh.parent / "mine")
    report("init", fresh, "--model", mine, "--model", converted())
    set_params(swept=["f32"], chunks=1, engine="numpy", task_ablation="zero")
    Path("tasks").mkdir()
    write_jsonl(Path("tasks/t.jsonl"), {"token_ids": [3, 4, 7], "answer": 5, "wrong_answer": 6})
    dvc("repro")
    for command in ("config user.name A", "config user.email a@example.com", "add .", "commit --quiet -m first"):
        subprocess.run(["git", *command.split()], check=True)
    committed = subprocess.check_output(["git", "ls-files", "figures"], text=True).split()
    assert len(committed) == 4
    assert not any(re.search("[0-9a-f]{32}", Path(name).read_text()) for name in committed)

    # Each of these runs in a copy of the project, where its settings leave only the stages that it is about.
    in_copy = ["-S", "measured=[]", "-S", "files=[]"]
    dvc("exp", "run", "--temp", "-n", "temp", *in_copy, "-S", "swept=[]", "-S", "types=[q5_0]")
    dvc("exp", "run", "--queue", "-n", "queued", *in_copy, "-S", "models=[]", "-S", "tasks=[t]")
    dvc("exp", "run", "--run-all")
    assert not Path("data/models/mine/q5_0.gguf").exists()

    (mine / "chat_template.jinja").write_text("{{ messages[0].content }}")
    set_params(ablation="mean")
    assert {"convert@mine-q8_0", "ablate@f32"} <= set(dvc("repro"))
    assert (
        read_gguf(Path("data/models/mine/q8_0.gguf")).metadata["tokenizer.chat_template"] == "{{ messages[0].content }}"
    )
    change = json.loads(dvc_output("metrics", "diff", "--json"))["figures/metrics.json"]["ablate-f32.max_kl"]
    assert 0 < change["new"] != change["old"] > 0
    plots = json.loads(dvc_output("plots", "diff", "--json"))["data"]
    points = {name: plot["content"]["data"]["values"] for name, (plot,) in plots.items()}
    assert {name: {each["rev"] for each in own} for name, own in points.items()} == {
        name: {"HEAD", "workspace"} for name in ("KL against size", "Error by block", "Ablation by block")
    }
    effects = [each for each in points["Ablation by block"] if each["rev"] == "HEAD"]
    assert (len(effects), max(each["effect"] for each in effects)) == (2, change["old"])

    dvc("exp", "run", "-n", "here", "-S", "components=attn")
    (_, baseline) = json.loads(dvc_output("exp", "show", "--json"))
    shown = {
        each["name"]: each["revs"][0]["data"]["metrics"]["figures/metrics.json"]["data"]
        for each in baseline["experiments"]
    }
    assert "f32: size of head.logit_diff_change" in dvc_output("plots", "diff", "HEAD", "queued", "--json")
    runs = [run.data.metrics for run in Store(fresh).search()]
    for name, stage, key in (
        ("temp", "verify-mine-q5_0", "file.mean_kl"),
        ("queued", "ablate-f32-t", "max_logit_diff_change"),
        ("here", "ablate-f32", "attn.mean_kl"),
    ):
        assert shown[name][stage][key] in [float(f"{each[key]:.4g}") for each in runs if key in each]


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
    set_params(components="head")
    dvc("repro")
    wrong, verified = run_of("ablate-f32"), run_of("verify-f32")
    command = [LOGITPROOF, "fleet", converted(), "--no-stores", "--components", "head", "--json"]
    published = json.loads(subprocess.check_output(command))["run_id"]

    record = report("invalidate", "--property", "untied_head", "--check", "ablate", "--reason", "wrong output matrix")
    assert {run["run_id"]: run["derived_from"] for run in record["invalidated"]} == {wrong: None, published: wrong}
    assert subprocess.run([LOGITPROOF, "gate", "results/checks", "report"], capture_output=True).returncode == 1

    wrong_head.undo()
    # The mend is in the sweep, which `verify` may not import, so the gate still accepts the verification.
    assert dvc("repro") == ["ablate@f32", "figures", "gate"]
    assert run_of("verify-f32") == verified
    linked = report("invalidate", wrong, "--replacement", run_of("ablate-f32"))
    assert sorted(row["rank_after"] for row in linked["ranks"]) == list(range(1, 9))
    assert not any(row["value_held"] for row in linked["ranks"])
    assert not all(row["rank_held"] for row in linked["ranks"])
    held = {each["name"]: each["held"] for each in linked["values"]}
    assert (held["model content"], held["code"]) == (True, False)
    assert report("diff", wrong, run_of("ablate-f32"))["ranks"] == linked["ranks"]

    report("invalidate", run_of("verify-f32"), "--reason", "doubt")
    assert dvc("repro") == ["verify_file@f32", "figures", "gate"]


def test_an_upgrade_reruns_only_the_stages_whose_code_it_changed(report, fresh, checkpoint, wrong_head, tmp_path):
    report("init", fresh, "--model", checkpoint)
    set_params(swept=[], measured=[])
    stages = dvc("repro")
    assert stages == ["convert@source-q8_0", "verify@source-q8_0", "figures", "gate"]
    for names, expected in ((["report/html.py", "steering/steer.py"], []), (["graph/numpy_ops.py"], stages)):
        for name in names:
            with (tmp_path / "bug" / "src" / "logitproof" / name).open("a") as file:
                file.write("# A comment.\n")
        assert dvc("repro") == expected
