import json
import re
import shutil
import subprocess
from contextlib import chdir
from pathlib import Path

import pytest

from logitproof.evidence.database import open_store
from logitproof.evidence.store import Store
from tests.tiny import LOGITPROOF, rewrite_gguf


@pytest.fixture
def local(checkpoint, ids_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return ["model=local", f"model.source='{checkpoint}'", f"check.prompts='{ids_file}'"]


def test_a_multirun_runs_every_job_and_exits_with_the_gravest_code(cli, local, converted, tmp_path):
    done = cli("run", "-m", *local, f"model.path=absent.gguf,'{converted()}'", "backend=numpy,torch", "check=parity")
    assert (done.exit_code, done.stdout.count("parity: pass"), done.stderr.count("no such file")) == (2, 2, 2)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
@pytest.mark.parametrize("check", ["verify", "parity"])
def test_with_a_receipt_a_failure_is_recorded_and_the_exit_code_is_0(cli, local, home, converted, tmp_path, check):
    rewrite_gguf(converted(), tmp_path / "m.gguf", {"llama.rope.freq_base": 1e4})
    arguments = ["run", *local, "model.path=m.gguf", f"check={check}"]
    assert cli(*arguments).exit_code == 1
    assert cli(*arguments, "receipt=out/r.json").exit_code == 0
    receipt = json.loads((tmp_path / "out" / "r.json").read_text())
    assert receipt["verdict"] == "fail"
    assert open_store(home).get_run(receipt["run_id"]).data.tags["causes"] == "file: rope_base"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["backend=vllm"], "unknown backend 'vllm'"),
        (["backend.cach_type=f16"], "cach_type"),
        (["+backend.colour=red"], "colour"),
        (["backend.cache_type=q3"], "cache_type"),
        (["+tolerance=float16"], "tolerance"),
        (["model=local"], "model.path"),
    ],
)
def test_a_bad_config_exits_2(cli, arguments, message):
    done = cli("run", *arguments)
    assert done.exit_code == 2
    assert message in done.stderr


@pytest.mark.slow
def test_a_grid_ends_with_a_table_that_its_parent_keeps(cli, local, fresh, converted, tmp_path):
    shutil.copy(converted(), fresh / "a.gguf")
    (elsewhere := tmp_path / "elsewhere").mkdir()
    varied = [f"model.path={fresh}/a.gguf,absent.gguf".replace(" ", r"\ "), "backend.dtype=float32,float64"]
    with chdir(elsewhere):
        done = cli("run", "-m", *local, "backend=numpy", *varied)
    assert (done.exit_code, list(elsewhere.iterdir())) == (2, [])
    parent, jobs = grid_runs(fresh)
    head, *rows = (re.split(r"\s{2,}", line) for line in done.stdout.split("\n\n")[-2].splitlines())
    assert head == ["job", "model.path", "backend.dtype", "verdict", "figure", "value", "run"]
    assert [row[2:4] for row in rows] == [[dtype, end] for end in ("pass", "error") for dtype in ("float32", "float64")]
    for _, _, dtype, _, figure, value, run_id in rows[:2]:
        (run,) = (job for job in jobs if job.info.run_id.startswith(run_id))
        assert (figure, value) == ("engine.mean_kl", f"{run.data.metrics[figure]:.4g}")
        assert run.info.run_name.startswith("pass: verify a.gguf f32 numpy (")
        assert run.info.run_name.endswith(f"backend.dtype={dtype})")
    kept = Path(Store(fresh).client.download_artifacts(parent.info.run_id, "jobs.txt", tmp_path)).read_text()
    assert kept in done.stdout
    assert parent.data.tags["mlflow.note.content"].count("| pass |") == 2


def grid_runs(workspace):
    runs = list(Store(workspace).search())
    (parent,) = [run for run in runs if run.data.tags["check"] == "grid"]
    return parent, [run for run in runs if run.data.tags.get("mlflow.parentRunId") == parent.info.run_id]


@pytest.mark.slow
def test_a_rerun_replays_what_finished_and_completes_the_same_parent(cli, local, fresh, converted):
    shutil.copy(converted(), "a.gguf")
    arguments = ["run", "-m", *local, "model.path=a.gguf,b.gguf", "backend=numpy"]
    assert cli(*arguments).exit_code == 2
    assert grid_runs(fresh)[0].info.status == "FAILED"
    shutil.copy(converted("q8_0"), "b.gguf")
    done = cli(*arguments)
    parent, jobs = grid_runs(fresh)
    assert (done.exit_code, done.stdout.count("(replayed"), parent.info.status) == (0, 1, "FINISHED")
    assert sorted(job.info.run_name for job in jobs) == [
        "pass: verify a.gguf f32 numpy",
        "pass: verify b.gguf q8_0 numpy",
    ]


@pytest.mark.slow
def test_submitits_jobs_log_under_one_parent_and_their_verdicts_come_back(local, fresh, converted):
    shutil.copy(converted(), "a.gguf")
    rewrite_gguf(converted(), fresh / "b.gguf", {"llama.rope.freq_base": 1e4})
    arguments = ["run", "-m", *local, "model.path=a.gguf,b.gguf", "hydra/launcher=submitit_local"]
    done = subprocess.run([LOGITPROOF, *arguments], capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    assert sorted(job.data.tags["verdict"] for job in grid_runs(fresh)[1]) == ["fail", "pass"]
    assert re.search(r"^0 +a.gguf +pass .*\n1 +b.gguf +fail ", done.stdout, re.MULTILINE)
