"""What a release stored opens whole, and the commands give its answers there."""

import json
import shlex
import shutil

import numpy as np
import pytest

from logitproof import api
from tests.releases.questions import RELEASES
from tests.releases.surface import answer, broken, logitproof
from tests.tiny import quick_only

ANSWERS = {release: release.recorded("answers")["answers"] for release in RELEASES}
ASKED = [(release, name) for release in RELEASES for name in ANSWERS[release]]
ONE_OF_EACH_COMMAND = {(each.reading | each.computing)[name].split()[0]: (each, name) for each, name in ASKED}
STORED = [(release, name) for release in RELEASES for name in release.stored]


@pytest.fixture
def run_ids(release):
    return release.recorded("answers")["run_ids"]


def stored(workspace, run_id):
    return workspace / "mlruns" / "artifacts" / "1" / run_id / "artifacts"


@pytest.mark.parametrize(("release", "name"), quick_only(ASKED, *ONE_OF_EACH_COMMAND.values()))
def test_a_command_keeps_its_exit_code_and_its_json(release, workspace, run_ids, name):
    code, report = answer((release.reading | release.computing)[name], **run_ids)
    assert broken(ANSWERS[release][name], {"exit_code": code, "json": report}) == [], report


@pytest.mark.parametrize(("release", "name"), STORED)
def test_a_stored_result_comes_back_with_all_that_it_held(workspace, run_ids, name):
    folder = stored(workspace, run_ids[name])
    code, report = answer(f"import {shlex.quote(str(folder))}")
    held = json.loads((folder / "result.json").read_bytes())
    del held["table"]
    if name == "withdrawn":
        assert "the wrong file" in report["summary"].pop()
    assert (code, report["run_id"], broken(held, report)) == (0, run_ids[name], [])
    assert held["headline"] in " ".join(logitproof("import", folder)[1].split())


@pytest.mark.slow
@pytest.mark.parametrize(("release", "name"), STORED)
def test_the_command_in_a_manifest_repeats_the_run_and_does_not_replay_it(workspace, run_ids, name):
    folder = stored(workspace, run_ids[name])
    command = json.loads((folder / "manifest.json").read_bytes())["command"]
    code, _, errors = logitproof(*shlex.split(command)[1:], "receipt=receipt.json")
    assert code == 0, errors
    receipt, held = (json.loads(path.read_bytes()) for path in (workspace / "receipt.json", folder / "result.json"))
    assert receipt["run_id"] != run_ids[name]
    assert receipt["verdict"] == held.get("verdict")
    assert held["metrics"].keys() <= receipt["metrics"].keys()


@pytest.mark.slow
def test_a_new_sweep_holds_every_value_of_the_stored_one(workspace, run_ids):
    new = answer("ablate model.gguf --components layer,attn --prompts prompts.txt")[1]["run_id"]
    ranks = answer("diff {ablate} {new}", new=new, **run_ids)[1]["ranks"]
    assert [(row["value_held"], row["rank_held"]) for row in ranks] == [(True, True)] * 4


@pytest.mark.slow
def test_withdrawing_a_stored_run_reaches_a_new_run_that_read_its_output(workspace, run_ids):
    new = answer("verify model.gguf --engine trace.safetensors")[1]["run_id"]
    answer("invalidate {trace} --reason 'a bad trace'", **run_ids)
    withdrawn = {run["run_id"] for run in answer("runs")[1]["runs"] if run["state"] == "invalidated"}
    assert withdrawn == {new, run_ids["trace"], run_ids["withdrawn"]}


def test_an_altered_stored_result_is_refused(workspace, run_ids):
    shutil.copy(workspace / "result" / "positions.safetensors", stored(workspace, run_ids["ablate"]))
    code, report = answer("explain {ablate} --prompt 0 --position 0", **run_ids)
    assert (code, "altered" in report["error"]) == (2, True)


def test_a_trace_holds_the_same_entries(workspace):
    api.trace("model.gguf", "new.npz", prompts="prompts.txt")
    with np.load("trace.npz") as old, np.load("new.npz") as new:
        for name in old:
            if old[name].dtype.kind == "f":
                np.testing.assert_allclose(new[name], old[name], rtol=1e-5, atol=1e-5, err_msg=name, strict=True)
            else:
                np.testing.assert_array_equal(new[name], old[name], err_msg=name, strict=True)


@pytest.mark.slow
def test_a_grid_runs_each_job(workspace):
    api.convert("source", "f32.gguf")
    model = ["model=local", "model.path=f32.gguf", "model.source=source", "check.prompts=prompts.txt"]
    code, _, errors = logitproof("run", "-m", *model, "backend=numpy,torch", "check=parity")
    assert code == 0, errors
    runs = answer("runs --check parity")[1]["runs"]
    assert [(run["verdict"], bool(run["parent"])) for run in runs] == [("pass", True)] * 2
