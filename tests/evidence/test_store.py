"""The store under crowds, kills and a full disk, and on a real server."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from urllib.request import urlopen

import pytest
from sqlalchemy import event
from sqlalchemy.orm import Session

from logitproof import api
from logitproof.evidence.store import Store, name_of, state_of
from tests.tiny import LOGITPROOF, free_port, leave_room, rewrite_gguf

# Forks a child for each moment, which dies at that call into the database or the file system.
KILLER = """
import os, signal, sys
from pathlib import Path
import mlflow.store.tracking.sqlalchemy_store
from logitproof.evidence.store import Store

def log(fatal):
    calls = 0
    def count(frame, event, function):
        nonlocal calls
        if event == "c_call" and function.__name__ in ("execute", "executemany", "commit", "sendfile", "mkdir"):
            calls += 1
            if calls == fatal:
                os.kill(os.getpid(), signal.SIGKILL)
    sys.setprofile(count)
    store.log(Path(sys.argv[2]))
    sys.setprofile(None)
    return calls

store = Store(Path(sys.argv[1]))
log(0)
total = log(0)
for moment in range(1, 21):
    store.client._tracking_client.store.engine.dispose()
    if not os.fork():
        log(max(1, total * moment // 21))
        os._exit(0)
    print(os.wait()[1])
"""


def whole_runs(workspace, scratch):
    """Fetching checks every artifact's hash."""
    store = Store(workspace)
    runs = [run for run in store.search() if state_of(run) == "valid"]
    for run in runs:
        (folder := scratch / run.info.run_id).mkdir(exist_ok=True)
        assert run.data.metrics.keys() >= store.fetch(run, folder)[1].metrics.keys()
    return runs


def converting(checkpoint, workspace, out, *more):
    command = [LOGITPROOF, "convert", checkpoint, "--out", out, "--json", *more]
    environment = os.environ | {"LOGITPROOF_HOME": str(workspace)}
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


@pytest.mark.slow
def test_eight_processes_start_on_an_empty_workspace(tmp_path, checkpoint):
    processes = [converting(checkpoint, tmp_path / "w", tmp_path / f"{n}.gguf", "--no-replay") for n in range(8)]
    run_ids = {json.loads(process.communicate()[0])["run_id"] for process in processes}
    assert len(run_ids) == 8
    assert {run.info.run_id for run in whole_runs(tmp_path / "w", tmp_path)} == run_ids


@pytest.mark.slow
def test_kill_9_at_twenty_moments_of_logging_leaves_no_half_result(tmp_path, checkpoint, ids_file):
    api.ablate(checkpoint, prompts=ids_file, folder=tmp_path / "result")
    statuses = subprocess.check_output([sys.executable, "-c", KILLER, tmp_path / "w", tmp_path / "result"]).split()
    assert statuses == [b"%d" % signal.SIGKILL] * 20
    assert 2 <= len(whole_runs(tmp_path / "w", tmp_path)) <= 4
    assert sum(state_of(run) == "unfinished" for run in Store(tmp_path / "w").search()) >= 10


@pytest.mark.slow
def test_a_full_disk_loses_no_run_and_keeps_the_result(tmp_path, small_disk, checkpoint):
    first = json.loads(converting(checkpoint, small_disk, tmp_path / "a.gguf").communicate()[0])["run_id"]
    for room in (0, 150_000):
        leave_room(small_disk, room)
        process = converting(checkpoint, small_disk, tmp_path / "b.gguf", "--no-replay")
        (line,) = process.communicate()[1].splitlines()
        assert process.returncode == 2
    (small_disk / "filler").unlink()
    assert [run.info.run_id for run in whole_runs(small_disk, tmp_path)] == [first]
    kept = line.split()[-1].strip("`")
    subprocess.run([LOGITPROOF, "import", kept], env=os.environ | {"LOGITPROOF_HOME": str(small_disk)}, check=True)
    shutil.rmtree(kept)
    assert len(whole_runs(small_disk, tmp_path)) == 2


def test_mlflow_lists_a_run_with_its_verdict_headline_and_inputs(tmp_path, home, checkpoint, converted, ids_file):
    wrong = rewrite_gguf(converted(), tmp_path / "m.gguf", {"llama.rope.freq_base": 1e4})
    api.verify(wrong, source=checkpoint, engine="none", prompts=ids_file, folder=tmp_path / "result")
    run = (store := Store(home)).run(store.log(tmp_path / "result"))
    assert (run.info.run_name, name_of(run)) == ("fail: verify m.gguf f32 none", "verify m.gguf f32 none")
    assert "file: fail" in run.data.tags["mlflow.note.content"]
    inputs = {each.tags[0].value: each.dataset for each in run.inputs.dataset_inputs}
    assert (inputs["model"].name, inputs["prompts"].name, len(inputs)) == ("m.gguf", "ids.jsonl", 3)
    assert run.data.tags["model_sha256"].startswith(inputs["model"].digest)


@pytest.mark.slow
def test_a_tracking_server_logs_replays_and_invalidates(tmp_path, monkeypatch, checkpoint):
    port = free_port()
    command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with subprocess.Popen(command, cwd=tmp_path, env=environment, start_new_session=True, **quiet) as server:
        try:
            while server.poll() is None:
                with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.2)
            monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port}")
            first, second = (
                json.loads(converting(checkpoint, tmp_path / name, tmp_path / f"{name}.gguf").communicate()[0])
                for name in ("here", "there")
            )
            assert second == first | {"replayed": True}
            assert (tmp_path / "there.gguf").read_bytes() == (tmp_path / "here.gguf").read_bytes()
            assert not (tmp_path / "here" / "mlruns").exists()
            subprocess.run([LOGITPROOF, "invalidate", first["run_id"], "--reason", "wrong"], check=True)
            assert state_of(Store(tmp_path).run(first["run_id"])) == "invalidated"
        finally:
            os.killpg(server.pid, signal.SIGKILL)


def test_two_runs_may_be_the_first_to_log_one_input_at_once(tmp_path, checkpoint):
    api.convert(checkpoint, tmp_path / "m.gguf", folder=tmp_path / "result")
    store, rivals = Store(tmp_path / "workspace"), [Store(tmp_path / "workspace")]

    def overtake(session, *_):
        if rivals and any(type(row).__name__ == "SqlDataset" for row in session.new):
            rivals.pop().log(tmp_path / "result")

    event.listen(Session, "before_flush", overtake)
    try:
        store.log(tmp_path / "result")
    finally:
        event.remove(Session, "before_flush", overtake)
    first, second = whole_runs(store.workspace, tmp_path)
    assert len(first.inputs.dataset_inputs) == len(second.inputs.dataset_inputs) > 0
